"""An episode as a conversation in the model's chat template.

The text is always the template's. The ids that the policy sampled are used for as much of each reply as
the template keeps, since tokenising that text again could give other ids.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sayso.chat.calls import calls_as_text, results_as_text
from sayso.chat.conversation import SAMPLED, Conversation
from sayso.chat.messages import REASONING, Message, as_messages, content_of, is_begun, squeezed
from sayso.chat.replies import ReplyParser
from sayso.chat.template import ASK, ChatTemplate
from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.model import Generation, LanguageModel
from sayso.policies.dialogue import Dialogue, is_tool_result
from sayso.policies.renderer import Context, Renderer, first_view, is_plain_text
from sayso.types import Decision, History, Ids


def make_renderer(lm: LanguageModel, config: Config, date: str) -> Renderer:
    """The renderer that `prompt.chat` asks for. `date` is the day that a chat template prints."""
    if lm.tokenizer is None:
        raise UsageError(f"{config.model.name} has no tokenizer. Save the model's own into its folder.")
    chats = uses_chat(config, lm.tokenizer, lm.is_encoder_decoder)
    source = str(lm.tokenizer.chat_template) if chats else ""
    # To switch off what a template does not have is no mistake.
    if unread := [
        key for key, on in config.prompt.chat_kwargs.items() if on is not False and key not in source
    ]:
        logging.getLogger("sayso").warning(
            "prompt.chat_kwargs.%s is read by no chat template here.", unread[0]
        )
    return ChatRenderer(lm, config, date) if chats else Renderer(lm, config)


def uses_chat(config: Config, tokenizer: Any, is_encoder_decoder: bool) -> bool:
    can_chat = bool(tokenizer.chat_template) and not is_encoder_decoder
    if config.prompt.chat is True and not can_chat:
        raise UsageError(f"prompt.chat=true, but {config.model.name} has no chat template")
    return can_chat and config.prompt.chat is not False


class ChatRenderer(Renderer):
    template: ChatTemplate

    def __init__(self, lm: LanguageModel, config: Config, date: str) -> None:
        super().__init__(lm, config)
        self.template = ChatTemplate(lm.tokenizer, date, config.prompt.chat_kwargs, lm.end_tokens)
        self.parser = ReplyParser(self.template)
        self.continues_text = False
        self.end_token, self.stop_tokens = self.template.ending.token, self.template.ending.stops
        self.dialogue = Dialogue(config, self._said)

    def render(self, history: History, candidates: Sequence[str] = (), *, is_data: bool = False) -> Context:
        if is_plain_text(history):
            return super().render(history, candidates)
        if self._is_rendered(history.view):
            return self._from_text(history, candidates)

        def of(conversation: Conversation, text: str, extends: bool) -> Context:
            extended = self._extended(history, conversation, text) if extends else None
            return self._with_options(extended or self._spliced(history, conversation, text), candidates)

        return self._fitted(history, of, is_data)

    def render_reply(self, history: History, reply: str, finished: bool) -> tuple[Context, bool]:
        if is_plain_text(history) and self.template.is_rendered(reply):
            text = self.template.with_one_bos(reply)
            start = self.speller.decode(first := self.speller.encode(text)[:1])
            return self.followed_by(history, Context(start, first, ()), text.removeprefix(start), finished)
        if is_plain_text(history) or any(map(self._is_rendered, (history.view, first_view(history)))):
            return super().render_reply(history, reply, finished)
        message = self._without_end(getattr(reply, "message", None) or as_messages(reply, "assistant")[0])

        def of(conversation: Conversation, text: str, extends: bool) -> Context:
            before, answer = self.template.demonstration(conversation, message)
            context, tokens = self.speller.split(before, answer if finished else self.without_end(answer)[0])
            if not tokens:
                raise UsageError(f"the demonstrated action {reply!r} has no tokens to learn")
            return replace(self._continuing(history, before, context), options=(tokens,))

        context, window = self._fitted(history, of, history.view.messages is not None), self.lm.window
        if window and self.lm.token_rules.truncate and self.outgrows_window(context):
            return replace(context, options=(context.options[0][: window - len(context.context)],)), False
        return context, finished

    def parse(self, history: History, context: Context, sample: Generation) -> dict[str, Any]:
        view = history.view
        begun = is_begun(view.messages or ())
        action = self.action(context, sample, adjoins=begun or self._is_rendered(view))
        tokens = tuple(sample.tokens[: -1 if sample.reason == "end" else None])
        parsed = self.parser.parse(tokens, action, context.prompt, view.tools)
        message: Message | None = parsed.message
        if begun:  # a response template reads the begun part too, which the conversation has already
            message = {"role": "assistant", "content": action}
            if calls := parsed.message.get("tool_calls"):
                start = content_of((view.messages or ())[-1]).strip()
                message |= {"content": parsed.message["content"].removeprefix(start), "tool_calls": calls}
        if message == {"role": "assistant", "content": action}:
            message = None
        return {"action": action, "message": message, "broken_calls": parsed.broken_calls}

    # The conversation and its text

    def _prompt(self, history: History, since: int) -> tuple[Conversation, str]:
        """The conversation from step `since` on, and its text."""
        conversation = self.dialogue.conversation(history, since)
        try:
            return conversation, self._text(history, conversation)
        except UsageError:
            conversation = self._with_refused_calls_as_text(conversation)
            return conversation, self._text(history, conversation)

    def _text(self, history: History, conversation: Conversation) -> str:
        writes = history.view.actions is None
        return self.template.prompt(conversation) if writes else self.template.choice_prompt(conversation)

    def _said(self, reply: Decision) -> Message:
        if reply.is_sampled:
            return reply.as_message | {SAMPLED: self._split_end(reply)[0]}
        return self._without_end(reply.as_message) | {SAMPLED: ()}

    def _without_end(self, message: Message) -> Message:
        is_text = isinstance(message["content"], str)
        return message | {"content": self.without_end(message["content"])[0]} if is_text else message

    def _with_refused_calls_as_text(self, conversation: Conversation) -> Conversation:
        """A model may write what its template refuses, such as a broken call. That must not end the run."""
        messages, at = list(conversation.messages), 0
        while at < len(messages):
            results = list(itertools.takewhile(lambda each: each["role"] == "tool", messages[at + 1 :]))
            turn = [messages[at], *results]
            if turn[0].get(SAMPLED) and not self.template.accepts(conversation.with_messages([ASK, *turn])):
                messages[at : at + len(turn)] = results_as_text(calls_as_text(turn))
            at += 1
        return conversation.with_messages(messages)

    def _fitted(
        self, history: History, of: Callable[[Conversation, str, bool], Context], is_data: bool
    ) -> Context:
        """The context that `of` makes of the conversation, or of as much of it as the settings let fit."""
        steps, shown, side = history.steps, self.shown(history), self.lm.token_rules.truncate
        since = max(len(steps) + 1 - shown, 0) if shown else steps[-1].decision.since if steps else 0
        conversation, text = self._prompt(history, since)
        context = of(conversation, text, bool(steps) and steps[-1].decision.since == since < len(steps))
        if self.settings.history == "auto" and not is_data and steps and self.outgrows_window(context):
            since = len(steps)
            conversation, text = self._prompt(history, since)
            context = of(conversation, text, False)
            side = side or ("right" if is_tool_result(history.view) else None)  # the model asked for too much
        if side and len(context.context) > (most := self._longest_context(history, context)):

            def shorter(each: Conversation) -> Context:
                return of(each, self._text(history, each), False)

            context = shorter(conversation.shortened(lambda each: len(shorter(each).context) <= most, side))
        return replace(context, since=since)

    def _longest_context(self, history: History, context: Context) -> int:
        """What truncation leaves. A written reply gets up to half of the window, as in `lm.generate`."""
        window, room = self.lm.window or sys.maxsize, max(map(len, context.options), default=self.reply_room)
        return window - (room if history.view.actions else min(room, window // 2))

    # From its text to ids

    def _extended(self, history: History, conversation: Conversation, text: str) -> Context | None:
        """The last context, its reply and what follows, or None if the template has rewritten either."""
        last = history.steps[-1]
        is_verbatim = last.decision.since == 0 and self._is_rendered(first_view(history))
        if not (is_verbatim or last.decision.is_sampled):
            return None
        tokens, end = self._split_end(last.decision)
        before = self._prompt(History(history.steps[:-1], last.view), last.decision.since)[1].rstrip(" ")
        written = before + self.speller.spell(tokens)
        at = len(written)
        if not text.startswith(written):
            index = max((at for at, each in enumerate(conversation.messages) if SAMPLED in each), default=-1)
            at = self.template.reply_ends(conversation, text).get(index, 0)
            is_kept = text.startswith(before) and self._says_the_same(text[len(before) : at], last.decision)
            if not (at and (is_kept or is_verbatim)):
                return None
        rest, ids = text[at:], last.decision.context + tokens
        if end and rest.lstrip().startswith(closer := self.speller.decode(end)):
            rest, ids, end = rest.lstrip().removeprefix(closer), ids + end, ()
        ids += self.speller.encode_after(text[: len(text) - len(rest)], rest.rstrip(" "))
        if end:  # the template closes the turn with another token than the one that was sampled
            return Context(self.speller.decode(ids) + rest[len(rest.rstrip(" ")) :], ids, ())
        return Context(rest, ids, (), continues=True)

    def _says_the_same(self, rendered: str, reply: Decision) -> bool:
        """Whether the template has only tidied a reply: its whitespace, or the way it spells a call."""
        message, rendered = reply.as_message, squeezed(rendered)
        if "tool_calls" in message:
            return all(squeezed(str(message.get(key, ""))) in rendered for key in ("content", *REASONING))
        tokens, _ = self._split_end(reply)
        forms = (reply.action, *map(self.speller.spell, (tokens, self.parser.visible(tokens))))
        return rendered in map(squeezed, forms)

    def _spliced(self, history: History, conversation: Conversation, text: str) -> Context:
        """The ids of the whole text, with the sampled ones for what is left of each reply."""
        ids: Ids = ()
        done, messages = 0, conversation.messages
        has_samples = any(message.get(SAMPLED) for message in messages)
        for index, end in self.template.reply_ends(conversation, text).items() if has_samples else ():
            kept, start, stop = self.speller.find_end(
                self.parser.visible(messages[index][SAMPLED]), text[done:end]
            )
            if kept:
                ids += self.speller.encode_after(text[:done], text[done : done + start]) + kept
                done += stop
        ids += self.speller.encode_after(text[:done], text[done:].rstrip(" "))
        return self._continuing(history, text, ids)

    def _continuing(self, history: History, text: str, ids: Ids) -> Context:
        """A context whose prompt is only the new text, if its ids extend those of the last step."""
        if history.steps and (last := history.steps[-1].decision).options and not self.shown(history):
            earlier = last.context + last.tokens
            if ids[: len(earlier)] == earlier:
                spaces = text[len(text.rstrip(" ")) :]
                return Context(self.speller.spell(ids[len(earlier) :]) + spaces, ids, (), continues=True)
        return Context(text, ids or tuple(self.lm.encode("")[0]), ())

    def _from_text(self, history: History, candidates: Sequence[str]) -> Context:
        """The context for an observation that is rendered already."""
        text = self.template.with_one_bos(history.view.observation)
        context = self._with_options(Context(text, self.speller.encode(text.rstrip(" ")), ()), candidates)
        most, side = self._longest_context(history, context), self.lm.token_rules.truncate
        if not side or len(context.context) <= most:
            return context
        ids = self.template.shortened_ids(context.context, most, side)
        return replace(context, prompt=self.speller.decode(ids) + text[len(text.rstrip(" ")) :], context=ids)

    def _with_options(self, context: Context, candidates: Sequence[str]) -> Context:
        before = context.prompt.rstrip(" ")
        spaces = context.prompt[len(before) :]
        return replace(
            context, options=tuple(self.speller.encode_after(before, spaces + c) for c in candidates)
        )

    def _is_rendered(self, view: View) -> bool:
        return view.messages is None and self.template.is_rendered(view.observation)

    def _split_end(self, reply: Decision) -> tuple[Ids, Ids]:
        """A reply's ids, and apart from them its end token if it has one."""
        tokens = reply.tokens
        return (tokens[:-1], tokens[-1:]) if tokens and tokens[-1] in self.stop_tokens else (tokens, ())
