"""Finding the conversations that a model cannot be shown whole. This needs its tokenizer, not its weights."""

import datetime
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sayso.chat.conversation import Conversation
from sayso.chat.messages import Message, Schema, as_messages, content_of, is_begun
from sayso.chat.replies import ReplyParser
from sayso.chat.template import ANSWER, MARK, ChatTemplate
from sayso.config.schema import LANGUAGE_KINDS, Config
from sayso.envs.contract import Problem, view_of
from sayso.errors import UsageError, blame
from sayso.model import hub
from sayso.policies.chat_renderer import uses_chat
from sayso.policies.renderer import check_plain
from sayso.rollouts.transcripts import Transcript
from sayso.runs.folder import starting_run
from sayso.runs.identity import first_model

logger = logging.getLogger("sayso")

# Fields that have a check of their own, or that a template may ignore without loss.
_KNOWN = {"role", "content", "tool_calls", "tool_call_id", "weight"}


def check_conversations(
    config: Config,
    rows: Sequence[Transcript] = (),
    problems: Sequence[Problem] = (),
    tools: Sequence[Schema] = (),
) -> None:
    """Refuse a row or a prompt that the chat template refuses, or of which it would drop a whole message.

    A warning names each other part that the model will not read or learn, with the first row that has it.
    """
    if config.policy.kind not in LANGUAGE_KINDS:
        return
    has_messages = any(map(_has_messages, rows)) or any(not isinstance(each.text, str) for each in problems)
    template = _chat_template(config) if has_messages or tools else None
    if template is None:
        check_plain((), tools)
    elif tools and not ReplyParser(template).reads_own_calls():
        logger.warning(
            "%s writes tool calls in a form that cannot be read, so they will not be carried out. "
            "Give its tokenizer a response_template.",
            config.model.name,
        )
    reader, counts, first = _Reader(template), Counter[str](), dict[str, str]()
    for name, conversation, unused in _conversations(rows, problems, tools, template is not None):
        with blame(name):
            for part in {*unused, *reader.unread(conversation)}:
                counts[part] += 1
                first.setdefault(part, name)
    for part in sorted(counts):
        logger.warning("Left out: %s. Rows: %d, as in %s.", part, counts[part], first[part])


def _chat_template(config: Config) -> ChatTemplate | None:
    """The template that the run's policy will use, if any."""
    model, trusted = first_model(config, starting_run(config)), config.model.trust_remote_code
    source = hub.at_revision(model.name, model.revision)
    is_encoder_decoder = hub.check_source(source, trust_remote_code=trusted).is_encoder_decoder
    homes = filter(None, (model.adapter, source, hub.adapter_base(source)))
    tokenizer = hub.read_tokenizer(next(filter(hub.has_tokenizer, homes), source), trusted)
    if not uses_chat(config, tokenizer, is_encoder_decoder):
        return None
    return ChatTemplate(tokenizer, datetime.date.today().isoformat(), config.prompt.chat_kwargs)


def _has_messages(row: Transcript) -> bool:
    return any(turn.view.messages is not None or turn.view.tools for turn in row.turns)


def _conversations(
    rows: Iterable[Transcript], problems: Iterable[Problem], tools: Sequence[Schema], is_chat: bool
) -> Iterator[tuple[str, Conversation, Sequence[str]]]:
    for name, prompt, _ in problems:
        if (messages := view_of(prompt).messages) is not None:
            yield name, Conversation(messages, tools, begun=is_begun(messages)), ()
    for row in rows:
        options = row.turns[0].view.info.get("chat_kwargs", {})
        whole = Conversation([], row.turns[-1].view.tools, options)
        for turn in row.turns if _has_messages(row) else ():
            heard = as_messages(turn.view.prompt)
            reply = getattr(turn.action, "message", None) or as_messages(turn.action, "assistant")[0]
            asked = Conversation([*whole.messages, *heard], whole.tools, options, is_begun(heard))
            # Plain text shows a reply as it shows the user's words.
            whole = asked.answered(reply if is_chat else reply | {"role": "user"})
        yield row.name, whole, row.unused


class _Reader:
    """Asks the template whether it reads a field, once for each kind of message that has the field."""

    def __init__(self, template: ChatTemplate | None) -> None:
        self.template = template
        self.reads: dict[tuple[Any, ...], bool] = {}

    def unread(self, conversation: Conversation) -> Iterator[str]:
        messages = conversation.messages
        if self.template is None:
            check_plain(messages, conversation.tools)
        elif messages:
            self.template.whole(conversation)
        for at, message in enumerate(messages):
            role, has_calls = message["role"], "tool_calls" in message
            for part, changed in _changes(message):
                kind = (role, part, has_calls, at == 0)
                if kind not in self.reads:
                    self.reads[kind] = self._notices(conversation, at, changed)
                if self.reads[kind]:
                    continue
                if part == "'content'":
                    raise UsageError(
                        f"the model's chat template would leave out message {at + 1}, of the role {role!r}."
                    )
                yield f"{part} in {role!r} messages, which the model's format does not show"

    def _notices(self, conversation: Conversation, at: int, changed: Message) -> bool:
        """Whether the text changes with a message, up to the reply that is the first to follow from it."""
        messages = list(conversation.messages)
        if self.template is None:
            return changed["content"] != messages[at]["content"]
        replies = [end for end in range(at, len(messages)) if messages[end]["role"] == "assistant"]
        messages = messages[: replies[0] + 1] if replies else [*messages, ANSWER]
        try:
            texts = {
                self.template.demonstration(replace(conversation, messages=each[:-1], begun=False), each[-1])
                for each in (messages, [*messages[:at], changed, *messages[at + 1 :]])
            }
        except UsageError:  # the template needs the part
            return True
        return len(texts) > 1


def _changes(message: Message) -> Iterator[tuple[str, Message]]:
    """The name of each part of a message, and the message with that part changed."""
    calls = message.get("tool_calls", [])
    if message["content"]:
        name = "'content' beside 'tool_calls'" if calls else "'content'"
        yield name, message | {"content": content_of(message) + MARK}
    if calls[1:]:
        yield "the tool calls after the first", message | {"tool_calls": calls[:1]}
    if calls and (function := calls[0]["function"])["arguments"]:
        bare = calls[0] | {"function": function | {"arguments": {}}}
        yield "the arguments of tool calls", message | {"tool_calls": [bare, *calls[1:]]}
    for key in message.keys() - _KNOWN - {"name" if message["role"] == "tool" else ""}:
        if message[key]:
            yield repr(key), {name: value for name, value in message.items() if name != key}
