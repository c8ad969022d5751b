"""A tokenizer's chat template. What it does is found by asking it, so that no model family is named here."""

import datetime
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sayso.chat.calls import calls_as_text, describe_tools, results_as_text
from sayso.chat.conversation import SAMPLED, Conversation
from sayso.chat.messages import Message, as_messages, content_of, squeezed
from sayso.chat.tokens import Ids, Speller, shared_length
from sayso.errors import UsageError

# These stand for texts while the template is asked where it puts them. Escaping and case leave them alone.
MARK, OTHER_MARK, _SEAM = "7319046285", "8420157396", "9531268407"
THINKING_TAG = re.compile(r"[<\[◁][\w|:/]*(?:think|thought|reason)[\w|:]*[>\]▷]", re.IGNORECASE)
_NO_THINKING = re.compile(r"(?:/|end|no)[\w|:]*(?:think|thought|reason)", re.IGNORECASE)  # closed, or off

ASK: Message = {"role": "user", "content": "?"}
ANSWER: Message = {"role": "assistant", "content": MARK}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "id": "call00000", "function": {"name": OTHER_MARK, "arguments": {"x": MARK}}}
    ],
}
_RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "?"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "?"}},
    "required": ["x"],
}
TOOL = {"type": "function", "function": {"name": "tool_0", "description": "?", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class Ending:
    """How a template closes the assistant's turn."""

    token: int | None  # ends a reply without calls
    stops: Ids  # all that end a reply
    closers: tuple[str, ...]  # the texts of those, and of the token that closes an earlier turn
    tail: str  # follows the last turn's end token, or its content where there is no such token
    bridge: str  # from the content of a reply to that of the user's next message


class ChatTemplate:
    """Renders conversations as `apply_chat_template` does, on a fixed date.

    Where the template has no form for tools, their calls or their results, they are written as text.
    `end_tokens` are those that the model declares.
    """

    def __init__(
        self, tokenizer: Any, date: str, options: Mapping[str, Any] | None = None, end_tokens: Ids = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.speller = Speller(tokenizer)
        self.options = options or {}
        self._declared = end_tokens
        self._clock = _stopped_clock(datetime.date.fromisoformat(date))

    # Rendering

    def whole(self, conversation: Conversation) -> str:
        """The text of a finished conversation."""
        return self._apply(self._adapted(conversation))

    def prompt(self, conversation: Conversation) -> str:
        """The text after which the model writes."""
        if not conversation.messages:  # transformers refuses these, but a dialogue may open with a greeting
            return self.whole(conversation.answered(ANSWER)).partition(MARK)[0]
        ending = "continue_final_message" if conversation.begun else "add_generation_prompt"
        return self._apply(self._adapted(conversation), **{ending: True})

    def choice_prompt(self, conversation: Conversation) -> str:
        """The text after which candidates are scored: where the answer starts, outside any thinking."""
        conversation = replace(conversation, options={**conversation.options, "enable_thinking": False})
        text = self.prompt(conversation)
        if conversation.begun:
            return text
        before, answer = self.demonstration(conversation, ANSWER)
        if not _NO_THINKING.search(text.removeprefix(before)):
            text = before + answer.partition(MARK)[0]  # as the template writes a reply that only answers
        return f"{text}{tag[0]}/{tag[1:]}\n\n" if (tag := open_tag(text)) else text

    def demonstration(self, conversation: Conversation, reply: Message) -> tuple[str, str]:
        """The text that precedes a reply, and the reply's own text up to its end token."""
        cue = asked = self.prompt(conversation)
        turn, content = self._closed(conversation.answered(reply)), content_of(reply)
        is_thought = THINKING_TAG.search(content) and "tool_calls" not in reply
        if is_thought and squeezed(content) not in squeezed(turn):
            # A template that hides even the last turn's thinking is meant for reading alone.
            if opener := open_tag(asked):
                content = content.lstrip().removeprefix(opener).lstrip()
            return asked, content + self.end_text
        if conversation.messages and not turn.startswith(asked):
            # The reply has changed earlier turns, or how its own begins. Compare only what follows them.
            *earlier, last = conversation.messages
            marked = conversation.with_messages([*earlier, last | {"content": content_of(last) + _SEAM}])
            cue = self.prompt(marked).rpartition(_SEAM)[2]
            turn = self._closed(marked.answered(reply)).rpartition(_SEAM)[2]
        shared = shared_length(cue, turn)
        if shared < len(cue):  # `<think>` and `<tool_call>` share no part
            shared = len(re.sub(r"[<\[][^<>\[\]\s]*$", "", cue[:shared]))
        return asked.removesuffix(cue[shared:]), turn[shared:]

    def reply_ends(self, conversation: Conversation, text: str) -> dict[int, int]:
        """Where in `text`, the conversation's prompt, each reply of the policy ends, by its message's index.

        That is before its end token. A reply that cannot be found is left out.
        """
        messages = list(conversation.messages)
        replies = [at for at, message in enumerate(messages) if SAMPLED in message]
        for at in (at + 1 for at in replies if at + 1 < len(messages)):
            content = content_of(messages[at])
            spaces = len(content) - len(content.lstrip())
            messages[at] = messages[at] | {"content": content[:spaces] + MARK + content[spaces:]}
        stretches = self.prompt(conversation.with_messages(messages)).split(MARK)
        plain_bridge = (
            "" if self._marks(self.ending.bridge) else self.ending.bridge
        )  # it has no token to find
        ends, start = {}, 0
        for at, stretch in zip(replies, stretches, strict=False):
            end = max((stretch.rfind(closer) for closer in self.ending.closers), default=-1)
            if plain_bridge and stretch.endswith(plain_bridge):
                end = len(stretch) - len(plain_bridge)
            if not text.startswith(stretch[: max(end, 0)], start):
                break
            if end >= 0:
                ends[at] = start + end
            start += len(stretch)
        return ends

    def accepts(self, conversation: Conversation) -> bool:
        try:
            self.whole(conversation)
        except UsageError:
            return False
        return True

    def is_rendered(self, text: str) -> bool:
        """Whether a text is in this format already: it opens as a conversation does, and closes a turn."""
        openers, closer = self._signature
        return bool(closer) and closer in text and text.lstrip().startswith(openers)

    def with_one_bos(self, rendered: str) -> str:
        """A rendered text with a single BOS, which it gains if the template writes one."""
        bos = self.tokenizer.bos_token or ""
        has_one = rendered.startswith(bos) or self._probe(ASK).startswith(bos)
        return bos + self._without_bos(rendered) if has_one else rendered

    def shortened_ids(self, ids: Ids, most: int, side: str) -> Ids:
        """A rendered text's ids, cut in its longest stretch between the format's tokens. Role names stay."""
        runs = [tuple(run) for _, run in itertools.groupby(ids, self.speller.added.__contains__)]
        at = max(range(len(runs)), key=lambda at: len(runs[at]))
        margin, extra = len(self.speller.encode(self.ending.bridge)) + 2, len(ids) - most
        if len(runs[at]) < extra + 2 * margin:
            raise UsageError(
                f"A rendered text is {extra} tokens too long. Give it as messages, which can be cut."
            )
        start = sum(map(len, runs[:at])) + (margin if side == "left" else len(runs[at]) - margin - extra)
        return ids[:start] + ids[start + extra :]

    def _without_bos(self, text: str) -> str:
        while (bos := self.tokenizer.bos_token) and text.startswith(bos):
            text = text.removeprefix(bos)
        return text

    def _closed(self, conversation: Conversation) -> str:
        """A conversation's text up to the end token of its last reply."""
        text = self.whole(conversation).removesuffix(self.ending.tail)
        if text.endswith(self.ending.closers):
            return text
        # Such a turn ends with the token that opens the next, which differs where a tool answers.
        if "tool_calls" in conversation.messages[-1]:
            call, answered = (self._probe(ASK, CALL, *more, tools=[TOOL]) for more in ([], [_RESULT]))
            if opener := [each for each in self._first_mark(answered[len(call) :]) if each in self._declared]:
                return text + self._text_of(opener[0])
        return text + self.end_text

    def _adapted(self, conversation: Conversation) -> Conversation:
        """The conversation, with whatever the template would ignore or refuse written as text."""
        messages, tools = list(conversation.messages), conversation.tools
        if any(not isinstance(message["content"], str) for message in messages) and not self._reads_parts:
            messages = [message | {"content": content_of(message)} for message in messages]
        if any("tool_calls" in message for message in messages) and not self.writes_calls:
            messages = calls_as_text(messages)
        if any(message["role"] == "tool" for message in messages) and not self._reads_results:
            messages = results_as_text(messages)
        if tools and not self._reads_tools:
            messages, tools = self._with_instruction(messages, describe_tools(tools)), ()
        return replace(conversation, messages=messages, tools=tools)

    def _with_instruction(self, messages: list[Message], text: str) -> list[Message]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{content_of(first)}\n\n{text}"}, *rest]
        if self._reads_system:
            return as_messages(text, "system") + messages
        return [first | {"content": f"{text}\n\n{content_of(first)}"}, *rest]

    def _apply(self, conversation: Conversation, **ending: bool) -> str:
        messages = [{key: each for key, each in m.items() if key != SAMPLED} for m in conversation.messages]
        tools = list(conversation.tools) or None
        try:
            source = self.tokenizer.get_chat_template(None, tools)
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._clock + source if "strftime_now" in source else source,
                tokenize=False,
                **{**self.options, **conversation.options, **ending},
            )
        except Exception as error:  # a template is a program, and fails in any way
            reason = str(error).partition("\n")[0][:300].rstrip(".")
            raise UsageError(
                f"the model's chat template refuses the conversation: {reason}. See prompt.chat."
            ) from error

    # What the template does

    def _probe(self, *messages: Message, tools: Sequence[Any] = ()) -> str:
        """The template's own text for a few messages. It is empty if they are refused."""
        try:
            return self._apply(Conversation(messages, tools))
        except UsageError:
            return ""

    @cached_property
    def _reads_tools(self) -> bool:
        return "tool_0" in self._probe(ASK, tools=[TOOL])

    @cached_property
    def writes_calls(self) -> bool:
        return OTHER_MARK in self._probe(ASK, CALL, tools=[TOOL])

    @cached_property
    def _reads_results(self) -> bool:
        call = CALL if self.writes_calls else ASK | {"role": "assistant"}
        return MARK * 2 in self._probe(ASK, call, _RESULT | {"content": MARK * 2}, tools=[TOOL])

    @cached_property
    def _reads_system(self) -> bool:
        return MARK in self._probe({"role": "system", "content": MARK}, ASK)

    @cached_property
    def _reads_parts(self) -> bool:
        """Whether the template takes a content that is a list of parts, for every role."""
        plain = [*as_messages("!", "system") * self._reads_system, ASK, ANSWER]
        in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in plain]
        return self._probe(*in_parts) == self._probe(*plain)

    @cached_property
    def _signature(self) -> tuple[tuple[str, ...], str]:
        """The texts with which conversations start, and the one that closes a user's turn."""

        def start_of(text: str) -> str:
            return "".join(map(self._text_of, self._first_mark(text))) or text.strip()

        text = self._probe(ASK | {"content": OTHER_MARK}, ANSWER)
        with_system = self._probe({"role": "system", "content": OTHER_MARK}, ASK) or text
        openings = [each.partition(OTHER_MARK)[0] for each in (text, with_system)]
        # A few characters tell, and a date may follow them.
        openers = {start_of(form)[:6] for each in openings for form in (each, self._without_bos(each))}
        closer = start_of(text.partition(OTHER_MARK)[2].partition(MARK)[0])
        return tuple(openers - {""}) or ("",), closer

    @cached_property
    def ending(self) -> Ending:
        last = self._probe(ASK, ANSWER).partition(MARK)[2]
        bridge = self._probe(ASK, ANSWER, ASK | {"content": OTHER_MARK}).partition(MARK)[2]
        bridge = bridge.partition(OTHER_MARK)[0]
        own, between = self._marks(last), self._marks(bridge)
        final = [token for token in own[-1:] if last.rstrip().endswith(self._text_of(token))]
        # The first of these rules that finds a token decides.
        found = (
            [token for token in own if token in between and token in self._declared]
            or [token for token in final if token in between and token != self.tokenizer.bos_token_id]
            or self._first_mark(last)
            or [token for token in between + own if token in self._declared]
        )
        token = found[0] if found else self.tokenizer.eos_token_id
        end_text = "" if token is None else self._text_of(token)
        tail = last.partition(end_text)[2] if end_text and end_text in last else last
        stops = [*self._declared, *found[:1]]
        if self.writes_calls and end_text in last:  # gpt-oss, for one, ends a call with a token of its own
            call = self._probe(ASK, CALL, tools=[TOOL]).removesuffix(tail)
            stops += [each for each in self._marks(call)[-1:] if call.endswith(self._text_of(each))]
        closers = map(self._text_of, stops + self._first_mark(bridge))
        return Ending(token, tuple(dict.fromkeys(stops)), tuple(dict.fromkeys(closers)), tail, bridge)

    @property
    def end_text(self) -> str:
        return "" if self.ending.token is None else self._text_of(self.ending.token)

    def _marks(self, text: str) -> list[int]:
        """The tokens of a text that were added to the vocabulary, as those of a format are."""
        unknown = self.tokenizer.unk_token_id
        found = [token for token in self.speller.encode(text) if token in self.speller.added]
        return [token for token in found if token != unknown or self._text_of(token) in text]

    def _first_mark(self, text: str) -> list[int]:
        return [token for token in self._marks(text)[:1] if text.lstrip().startswith(self._text_of(token))]

    def _text_of(self, token: int) -> str:
        return self.speller.decode([token])


def open_tag(text: str) -> str:
    """The tag with which a text ends, if that opens a thinking block."""
    end = text.rstrip()[-40:]
    tag = next((tag for tag in THINKING_TAG.findall(end) if end.endswith(tag)), "")
    return "" if _NO_THINKING.search(tag) else tag


def _stopped_clock(date: datetime.date) -> str:
    """Jinja that hides transformers' `strftime_now` behind one that always gives this date."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"]
    values = {code: date.strftime(code.replace("-", "")) for code in codes}
    values |= {code: value.lstrip(" 0") or "0" for code, value in values.items() if "-" in code}
    filters = "".join(f"|replace({code!r},{value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
