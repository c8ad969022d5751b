"""From an episode so far to the token ids that a language model reads, and from a sample to its action.

`Renderer` writes plain text. `ChatRenderer`, in chat_renderer.py, builds on it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sayso.chat.judging import judged_ids
from sayso.chat.messages import REASONING, SYSTEM_ROLES, Message, Schema, TextOrMessages, text_of
from sayso.chat.template import ChatTemplate
from sayso.chat.tokens import Speller
from sayso.config.schema import Config, PromptConfig, template_of
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError
from sayso.model import Generation, LanguageModel
from sayso.types import History, Ids


@dataclass(frozen=True)
class Context:
    """What the model reads at one step. The fields are those of a `Decision`."""

    prompt: str  # only the appended text where `continues`
    context: Ids
    options: tuple[Ids, ...]
    continues: bool = False
    since: int = 0


class Renderer:
    """Applies the run's prompt template, for a model that reads no chat template."""

    template: ChatTemplate | None = None

    def __init__(self, lm: LanguageModel, config: Config) -> None:
        self.lm = lm
        self.speller = Speller(lm.tokenizer)
        self.settings = config.prompt
        self.reply_room = config.policy.max_new_tokens
        history = self.settings.history
        self.sliding = get_prompt(template_of(config), history if isinstance(history, int) else 1)
        self.whole = get_prompt(template_of(config), None)
        self.continues_text = not lm.is_encoder_decoder
        self.end_token: int | None = lm.tokenizer.eos_token_id  # of a demonstrated reply
        self.stop_tokens = lm.end_tokens  # of a sampled one

    def render(self, history: History, candidates: Sequence[str] = (), *, is_data: bool = False) -> Context:
        """The context in which to score the candidates, or to write where there are none.

        With `prompt.history=auto`, a history that outgrows the window starts afresh, unless it `is_data`.
        """
        check_plain(history.view.messages or (), history.view.tools)
        shown, steps = self.shown(history), history.steps
        if shown or self.lm.is_encoder_decoder or not steps:
            return self._afresh(history, candidates, shown)
        last, view = steps[-1].decision, filter_observation(_as_text(history.view), self.settings)
        # Append to the very ids that were sampled. Tokenising the whole text could change those.
        text = self.whole.next_turn(view, len(steps))
        kept = text.rstrip(" ")  # a tokenizer joins a space to the next word
        ids = last.context + last.tokens + self.speller.encode_after(self.speller.spell(last.tokens), kept)
        options = tuple(self.speller.encode(text[len(kept) :] + candidate) for candidate in candidates)
        grown = Context(text, ids, options, continues=True)
        if self.settings.history == "auto" and not is_data and self.outgrows_window(grown):
            return self._afresh(History((), history.view), candidates, None)
        return grown

    def render_reply(self, history: History, reply: str, finished: bool) -> tuple[Context, bool]:
        """The context with a demonstrated reply as its one option, and whether that reply is whole."""
        if message := getattr(reply, "message", None):
            check_plain([message | {"role": "user"}], ())
        context = self.render(history, is_data=history.view.messages is not None)
        return self.followed_by(history, context, reply, finished)

    def followed_by(
        self, history: History, context: Context, reply: str, finished: bool
    ) -> tuple[Context, bool]:
        """As `render_reply`, for a text that directly follows the context's, with one BOS and one end."""
        text, ending = self.without_end(reply)
        if not context.prompt and not self.lm.is_encoder_decoder:  # the context is a BOS already
            text = _without_start(text, self.speller.decode(context.context))
        before = "" if self.lm.is_encoder_decoder else context.prompt.rstrip(" ")
        tokens = self.speller.encode_after(before, self.lm.token_rules.trailing_spaces(context.prompt) + text)
        window = self.lm.window
        if (
            self.lm.token_rules.truncate and window and len(tokens) + 1 >= window
        ):  # no context could precede it
            return replace(
                context, options=(tokens[: max(window - len(context.context), window // 2)],)
            ), False
        ending = ending or ((self.end_token,) if finished and self.end_token is not None else ())
        tokens += ending
        if not tokens:
            raise UsageError(f"the demonstrated action {reply!r} has no tokens to learn")
        if window and len(context.context) + len(tokens) > window:
            # This makes room for the reply, or refuses it.
            context = self.render(
                history, [text + self.speller.decode(ending)], is_data=history.view.messages is not None
            )
        return replace(context, options=(tokens,)), finished

    def render_whole(
        self,
        prompt: TextOrMessages,
        reply: TextOrMessages,
        tools: Sequence[Schema] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Ids:
        """A prompt and its reply as a reward model reads them."""
        window = self.lm.window if self.lm.token_rules.truncate else None
        return judged_ids(self.lm.tokenizer, self.template, prompt, reply, tools, options, window)

    def parse(self, history: History, context: Context, sample: Generation) -> dict[str, Any]:
        """The action that a sample stands for, as fields of a `Decision`."""
        return {"action": self.action(context, sample, adjoins=self.continues_text)}

    def action(self, context: Context, sample: Generation, adjoins: bool) -> str:
        if context.prompt.endswith(" "):  # the model writes that space, which is no part of the action
            return sample.text.removeprefix(" ")
        # SentencePiece drops a text's first space, and the reply would then join the prompt's last word.
        if adjoins and sample.text and self.lm.token_rules.drops_space(sample.context[-1], sample.tokens[0]):
            return " " + sample.text
        return sample.text

    def shown(self, history: History) -> int | None:
        """How many views the context shows, or None for all."""
        shown = self.settings.history
        if shown == "auto" and first_view(history).actions is not None:
            return 1
        return shown if isinstance(shown, int) else None

    def outgrows_window(self, context: Context) -> bool:
        """Whether the candidates, or else the longest reply, would not fit after the context."""
        room = max(map(len, context.options), default=self.reply_room)
        return bool(self.lm.window and len(context.context) + room > self.lm.window)

    def without_end(self, text: str) -> tuple[str, Ids]:
        """A demonstrated text without the end token that it brings along, and that token."""
        for token in self.stop_tokens:
            if (end := self.speller.decode([token])).strip() and text.rstrip().endswith(end):
                return self.without_end(text.rstrip().removesuffix(end))[0], (token,)
        return str(text), ()

    def _afresh(self, history: History, candidates: Sequence[str], shown: int | None) -> Context:
        """Render and tokenise the last `shown` views, or all of them."""
        text = ""
        if not is_plain_text(history):
            first = first_view(history)
            own = [message for message in first.messages or () if message["role"] in SYSTEM_ROLES]
            system = text_of(own) or first.info.get("system_prompt", self.settings.system)
            text = (self.sliding if shown else self.whole).render(*last_turns(history, shown, self.settings))
            text = f"{system}\n{text}" if system else text
        bare = _without_start(text, self.speller.decode(self.lm.token_rules.before))  # `encode` adds that
        ids, options = self.lm.encode(bare, list(candidates))
        return Context(text, tuple(ids), tuple(map(tuple, options)))


def is_plain_text(history: History) -> bool:
    """Whether this is the empty prompt before a plain text of a data set."""
    view = history.view
    return not (history.steps or view.observation or view.goal) and view.actions is view.messages is None


def check_plain(messages: Sequence[Message], tools: Sequence[Schema]) -> None:
    """Refuse what plain text has no form for."""
    needs = ["tools"] * bool(tools)
    for message in messages:
        if message["role"] not in ("user", *SYSTEM_ROLES):
            needs.append(f"a prompt with a message of the role {message['role']!r}")
        needs += [repr(key) for key in ("tool_calls", *REASONING) if message.get(key)]
    if needs:
        raise UsageError(
            f"{needs[0]} can only be shown in a chat template. Use a model that has one, and prompt.chat."
        )


def _without_start(text: str, start: str) -> str:
    while start and text.startswith(start):
        text = text.removeprefix(start)
    return text


def last_turns(history: History, shown: int | None, settings: PromptConfig) -> tuple[list[View], list[str]]:
    """The last `shown` views as a prompt shows them, or all, and the actions between them."""
    steps = history.steps[max(len(history.steps) + 1 - shown, 0) :] if shown else history.steps
    first, seen = first_view(history), [*(step.view for step in steps), history.view]
    views = [filter_observation(view if view is first else _as_text(view), settings) for view in seen]
    return views, [step.decision.action for step in steps]


def _as_text(view: View) -> View:
    """A later view, in which a system message is text like any other."""
    return view if view.messages is None else replace(view, observation=text_of(view.messages))


def filter_observation(view: View, settings: PromptConfig) -> View:
    """Apply `prompt.omit` and `prompt.goal_first` to the observation."""
    text = without_phrases(view.observation, settings.omit)
    if settings.goal_first and view.goal:
        wanted = _words(view.goal)
        text = ", ".join(sorted(text.split(", "), key=lambda clause: -len(wanted & _words(clause))))
    return view if text == view.observation else replace(view, observation=text)


def without_phrases(text: str, phrases: Sequence[str]) -> str:
    if not phrases:
        return text
    pattern = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{pattern})(?!\w) ?", "", text).strip()


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def first_view(history: History) -> View:
    return history.steps[0].view if history.steps else history.view
