"""Messages and tool schemas in transformers' form, read from the shapes in which people keep them."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sayso.errors import UsageError

Message = dict[str, Any]  # role, content, and whatever else the template reads
Schema = dict[str, Any]  # a tool's name, description and parameters
TextOrMessages = str | Sequence[Message]

REASONING = ("reasoning_content", "thinking", "reasoning")  # transformers takes all three names
SYSTEM_ROLES = ("system", "developer")

_USUAL_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_LISTS = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "history",
    "tools",
)  # pandas makes arrays of them


def read_messages(value: Any) -> list[Message]:
    """A checked copy of a list of messages, or of one. ShareGPT's `from` and `value` are read too."""
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(each, Mapping) for each in value):
        raise UsageError(
            f"messages must be a list of objects with a role and a content, not {reprlib.repr(value)}."
        )
    messages = []
    for number, each in enumerate(value, 1):
        try:
            messages.append(_read_message(each))
        except UsageError as error:
            raise UsageError(f"message {number}: {error}") from None
    return messages


def _read_message(given: Mapping[str, Any]) -> Message:
    message = {str(key): as_json(value) for key, value in given.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        speaker, text = message.pop("from"), message.pop("value", None)
        said = (
            {"content": "", "tool_calls": text}
            if speaker.casefold() == "function_call"
            else {"content": text}
        )
        message = {"role": _SHAREGPT_ROLES.get(speaker.casefold(), speaker), **said, **message}
    if not (isinstance(role := message.get("role"), str) and role.strip()):
        raise UsageError(f"it has no role. Its keys are {', '.join(map(repr, given))}.")
    if (usual := role.strip().casefold()) in _USUAL_ROLES:  # any other role is the template's to read
        message["role"] = usual
    if calls := message.pop("tool_calls", None):
        calls = _parsed(calls)
        message["tool_calls"] = [read_call(each) for each in (calls if isinstance(calls, list) else [calls])]
    message["content"] = _read_content(message)
    return message


def _read_content(message: Message) -> str | list[dict[str, Any]]:
    content = message.get("content")
    if content is None and message.keys() & {"tool_calls", *REASONING}:
        return ""
    if content is None:
        raise UsageError(f"it has no content. Its keys are {', '.join(map(repr, message))}.")
    if isinstance(content, str) or (content and isinstance(content, list) and all(map(_is_text, content))):
        return content
    if message["role"] == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise UsageError(f"its content must be text, or parts of the type 'text', not {reprlib.repr(content)}.")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def read_call(call: Any) -> dict[str, Any]:
    """A tool call in transformers' form. The arguments may be a JSON string, as OpenAI writes them."""
    wrapped = isinstance(call, dict) and "function" in call
    function = call["function"] if wrapped else call
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UsageError(f'a tool call needs a "name" and "arguments", and this is {reprlib.repr(call)}.')
    arguments = _parsed(function.get("arguments", function.get("parameters")) or {})
    if not isinstance(arguments, dict):
        raise UsageError(f"a tool call's arguments must be a JSON object, not {reprlib.repr(arguments)}.")
    rest = {key: value for key, value in call.items() if value is not None and (wrapped or key == "id")}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any) -> list[Schema]:
    """The JSON schemas of a list of tools, each of which is a schema or a function."""
    tools = _parsed(value or [])
    if not isinstance(tools, list | tuple):
        raise UsageError(f"tools must be a list of JSON schemas, not {reprlib.repr(value)}.")
    schemas = [_schema_of(tool) if callable(tool) else as_json(_parsed(tool)) for tool in tools]
    for number, schema in enumerate(schemas, 1):
        function = function_of(schema) if isinstance(schema, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UsageError(f'tool {number} is no JSON schema with a "name": it is {reprlib.repr(schema)}.')
    return schemas


def _schema_of(function: Callable[..., Any]) -> Schema:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises several kinds of its own
        raise UsageError(
            f"the tool {getattr(function, '__name__', function)!r} has no schema: {str(error).rstrip('.!')}. "
            "A tool is a function with type hints, and a docstring with each argument under `Args:`."
        ) from error


def function_of(schema: Schema) -> dict[str, Any]:
    """The part of a schema that has the tool's name. Some data sets store that part alone."""
    return schema.get("function", schema)


def read_options(value: Any) -> dict[str, Any]:
    """A row's `chat_template_kwargs`. A null, with which Parquet fills a gap, sets nothing."""
    if not isinstance(options := _parsed(value or {}), Mapping):
        raise UsageError(f"chat_template_kwargs must be an object, not {reprlib.repr(value)}.")
    return {key: each for key, each in options.items() if each is not None}


def from_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row with its conversation in `messages`, or in `prompt` and `completion`. Its other columns stay.

    It reads ShareGPT's `conversations`, and Alpaca's `instruction`, `input`, `output` and `history`.
    A `system` column becomes the first message.
    """
    row = {
        key: as_json(cell) if key in _LISTS and hasattr(cell, "tolist") else cell for key, cell in row.items()
    }
    if row.get("conversations") and not row.get("messages"):
        row["messages"] = row.pop("conversations")
    if row.get("instruction") and not any(row.get(key) for key in ("messages", "prompt")):
        row["prompt"] = _alpaca_prompt(row)
        if row.get("output") or row.get("response"):
            row["completion"] = row.get("output") or row["response"]
    key = "messages" if row.get("messages") else "prompt"
    if key == "messages" or isinstance(row.get(key), list | tuple):
        row[key] = read_messages(_parsed(row[key]))
    if row.get("system") and row.get(key):
        (system,), rest = read_messages({"role": "system", "content": row["system"]}), as_messages(row[key])
        row[key] = rest if rest[0] == system else [system, *rest]
    if "tools" in row:
        row["tools"] = read_tools(row["tools"])
    return row


def _alpaca_prompt(row: Mapping[str, Any]) -> list[Message]:
    history = _parsed(row.get("history") or [])
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise UsageError(f"history must be a list of [instruction, output], not {reprlib.repr(history)}.")
    asked = (row.get(key) for key in ("instruction", "input", "context"))
    texts = [text for pair in history for text in pair]
    texts.append("\n\n".join(str(part) for part in asked if part not in (None, "")))
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def _parsed(value: Any) -> Any:
    """What a string of JSON stands for. Any other value is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_json(value: Any) -> Any:
    """A copy made of JSON's types. Arrays become lists, and other objects their text."""

    def plain(each: Any) -> Any:
        if isinstance(each, Mapping):
            return dict(each)
        return each.tolist() if hasattr(each, "tolist") and not isinstance(each, type) else str(each)

    return value if type(value) is str else json.loads(json.dumps(value, default=plain, skipkeys=True))


def as_messages(value: TextOrMessages, role: str = "user") -> list[Message]:
    """Messages as they are, or a text as one message of this role."""
    return [{"role": role, "content": str(value)}] if isinstance(value, str) else list(value)


def content_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def text_of(value: TextOrMessages) -> str:
    """A text as it is, or the contents of messages with a newline between them."""
    return value if isinstance(value, str) else "\n".join(map(content_of, value))


def squeezed(text: str) -> str:
    """A text without its whitespace, which templates add and trim."""
    return "".join(text.split())


def without_system(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message["role"] not in SYSTEM_ROLES]


def is_begun(messages: Sequence[Message]) -> bool:
    """Whether the last message is the start of a reply, which the model continues."""
    return bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def joined(prompt: Sequence[Message], reply: Sequence[Message]) -> list[Message]:
    """A prompt and the messages that answer it. A begun reply and its continuation become one message."""
    if not (is_begun(prompt) and reply and reply[0]["role"] == "assistant"):
        return [*prompt, *reply]
    whole = prompt[-1] | reply[0] | {"content": content_of(prompt[-1]) + content_of(reply[0])}
    return [*prompt[:-1], whole, *reply[1:]]
