"""Tool calls as text: finding them in a reply, and writing them for a template that has no form for them."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sayso.chat.messages import Message, Schema, content_of, function_of, read_call, text_of

_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


@dataclass(frozen=True)
class Parsed:
    """A reply as an assistant's message, and what is wrong with each call that could not be read."""

    message: Message
    broken_calls: tuple[str, ...] = ()


def parse_tagged_calls(text: str, opened: str = "") -> Parsed:
    """Read JSON objects between `<tool_call>` and `</tool_call>`. A broken call stays in the content.

    To think about a call is not to make it. `opened` is the tag of a thinking block that the prompt began.
    """
    calls, broken = [], []
    start = thought.end() - len(opened) if (thought := _THOUGHT.match(opened + text)) else 0

    def take(found: re.Match[str]) -> str:
        try:
            if not found[2]:
                raise ValueError("</tool_call> is missing")
            calls.append(checked_call(json.loads(found[1])))
        except (ValueError, RecursionError) as error:
            broken.append(str(error))
            return found[0]
        return ""

    rest = text[:start] + _TAGGED.sub(take, text[start:])
    said = {"content": rest.strip(), "tool_calls": calls} if calls else {"content": text}
    return Parsed({"role": "assistant", **said}, tuple(broken))


def checked_call(value: Any) -> dict[str, Any]:
    """A call that a model wrote. NaN or half a character raises a ValueError, since no log could hold it."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return read_call(value)


@dataclass(frozen=True)
class CallForm:
    """How a chat template writes a call: the texts before its name, before its arguments and after them."""

    before: str
    between: str
    after: str

    def parse(self, text: str) -> Parsed | None:
        """The calls of this form in a reply, or None if it has none."""
        before, between, after = (r"\s*".join(map(re.escape, part.split())) for part in vars(self).values())
        start, end = re.compile(rf"{before}\s*([\w.-]{{1,100}})\s*{between}\s*"), re.compile(rf"\s*{after}")
        calls, content, at = [], "", 0
        while found := start.search(text, at):
            content += text[at : found.start()]
            try:
                arguments, at = json.JSONDecoder().raw_decode(text, found.end())
                calls.append(checked_call({"name": found[1], "arguments": arguments}))
            except (ValueError, RecursionError) as error:
                return Parsed({"role": "assistant", "content": text}, (str(error),))
            at = closed.end() if (closed := end.match(text, at)) else at
        message = {"role": "assistant", "content": (content + text[at:]).strip(), "tool_calls": calls}
        return Parsed(message) if calls else None


def describe_tools(tools: Sequence[Schema]) -> str:
    """What the system message says about tools where the template says nothing."""
    functions = [{key: each for key, each in function_of(tool).items() if key != "return"} for tool in tools]
    return "\n".join(
        [
            "You can call these tools:",
            *(json.dumps(function, ensure_ascii=False, separators=(",", ":")) for function in functions),
            "To call one, write:",
            _tagged("tool_call", '{"name": ..., "arguments": {...}}'),
        ]
    )


def calls_as_text(messages: Iterable[Message]) -> list[Message]:
    """The messages with their tool calls written into their contents."""

    def written(message: Message) -> Message:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
        lines = [content_of(message), *(_tagged("tool_call", call) for call in calls)]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, lines))}

    return [written(message) if "tool_calls" in message else message for message in messages]


def results_as_text(messages: Iterable[Message]) -> list[Message]:
    """The messages with each run of tool results, and any user's message after it, as one of the user's."""
    found: list[Message] = []
    for is_heard, group in itertools.groupby(messages, lambda message: message["role"] in ("tool", "user")):
        run = list(group)
        if is_heard and any(message["role"] == "tool" for message in run):
            shown = [
                each | {"content": _tagged("tool_response", content_of(each))}
                if each["role"] == "tool"
                else each
                for each in run
            ]
            run = [{"role": "user", "content": text_of(shown)}]
        found += run
    return found


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
