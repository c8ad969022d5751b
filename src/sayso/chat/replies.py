"""From the ids that a chat model sampled to the assistant's message, with its reasoning and tool calls."""

import re
from collections.abc import Sequence
from functools import cached_property

from sayso.chat.calls import CallForm, Parsed, checked_call, parse_tagged_calls
from sayso.chat.conversation import Conversation
from sayso.chat.messages import Schema
from sayso.chat.template import (
    ANSWER,
    ASK,
    CALL,
    MARK,
    OTHER_MARK,
    THINKING_TAG,
    TOOL,
    ChatTemplate,
    open_tag,
)
from sayso.chat.tokens import Ids


class ReplyParser:
    """Parses by the tokenizer's response template. Without one, it finds calls if tools are offered."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.tokenizer = template.tokenizer
        # A message's content holds no special token but the tags of thinking and of calls.
        self.hidden = {
            at: token.content
            for at, token in template.speller.added.items()
            if token.special and not re.fullmatch(f"(?i){THINKING_TAG.pattern}|</?tool_call>", token.content)
        }

    def parse(self, tokens: Ids, text: str, prompt: str, tools: Sequence[Schema]) -> Parsed:
        """`tokens` lack the end token, and `text` is theirs without special tokens or a stop string."""
        speller = self.template.speller
        raw, shown = speller.spell(tokens), speller.spell(self.visible(tokens))
        if any(speller.added[token].special for token in self.visible(tokens) if token in speller.added):
            text = shown
        if self._lead and self._lead in raw:  # other channels came before that of the answer
            text = self._cleaned(raw.rpartition(self._lead)[2])
        plain = {"role": "assistant", "content": text}
        found = Parsed(plain)
        if getattr(self.tokenizer, "response_template", None):
            found = self._by_response_template(raw, prompt, tools) or found
        elif tools and self._call_form:
            found = self._call_form.parse(raw) or found
        if tools and not (found.broken_calls or "tool_calls" in found.message):
            tagged = parse_tagged_calls(shown, open_tag(prompt))
            found = tagged if tagged.broken_calls or "tool_calls" in tagged.message else found
        content = found.message.get("content", text)
        if not isinstance(content, str):
            return Parsed(plain, found.broken_calls)
        return Parsed(plain | found.message | {"content": self._cleaned(content)}, found.broken_calls)

    def reads_own_calls(self) -> bool:
        """Whether a call is recognised where the model writes it as the template does."""
        asked, text = self.template.demonstration(Conversation([ASK], [TOOL]), CALL)
        tokens = self.template.speller.split(asked, text)[1][:-1]
        return "tool_calls" in self.parse(tokens, text, asked, [TOOL]).message

    def visible(self, tokens: Ids) -> Ids:
        return tuple(token for token in tokens if token not in self.hidden)

    def _cleaned(self, text: str) -> str:
        return self._hidden_text.sub("", text) if self.hidden else text

    def _by_response_template(self, raw: str, prompt: str, tools: Sequence[Schema]) -> Parsed | None:
        try:
            message = self.tokenizer.parse_response(raw, prefix=prompt, tools=list(tools) or None)
            if calls := message.pop("tool_calls", None):
                message["tool_calls"] = list(map(checked_call, calls if isinstance(calls, list) else [calls]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            return Parsed({}, (str(error).partition("\n")[0],)) if tools else None
        return Parsed({"content": ""} | message)

    @cached_property
    def _hidden_text(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.hidden.values())))

    @cached_property
    def _lead(self) -> str:
        """The special tokens, if any, that the model must write before the content of its answer."""
        lead = self.template.demonstration(Conversation([ASK]), ANSWER)[1].partition(MARK)[0]
        return lead if self._cleaned(lead) != lead else ""

    @cached_property
    def _call_form(self) -> CallForm | None:
        """How the template writes a call, if that is a name and then JSON, but not between the usual tags."""
        text = self.template.demonstration(Conversation([ASK], [TOOL]), CALL)[1]
        for closer in self.template.ending.closers:
            text = text.removesuffix(closer)
        parts = re.fullmatch(rf'(.+){OTHER_MARK}(.*)\{{\s*"x":\s*"{MARK}"\s*\}}(.*)', text, re.DOTALL)
        if not parts or parse_tagged_calls(text).message.get("tool_calls"):
            return None
        return CallForm(THINKING_TAG.split(parts[1])[-1], parts[2], parts[3])
