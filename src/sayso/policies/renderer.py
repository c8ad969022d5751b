"""From an episode so far to the token ids that a language model reads, and from a sample to its action."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jinja2 import TemplateError

from sayso.config.schema import Config, PromptConfig, template_of
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError
from sayso.model import Generation, LanguageModel
from sayso.types import Decision, History, Ids

# Stands for a reply while the chat template is asked what follows one.
PLACEHOLDER = "@@reply@@"


@dataclass(frozen=True)
class Context:
    """What the model reads at one step. The fields are those of a `Decision`."""

    prompt: str  # only the appended text where `continues`
    context: Ids
    options: tuple[Ids, ...]
    continues: bool = False


class Renderer:
    """Applies the run's prompt template and the model's chat template."""

    def __init__(self, lm: LanguageModel, config: Config) -> None:
        if lm.tokenizer is None:
            raise UsageError(f"{config.model.name} has no tokenizer. Save the model's own into its folder.")
        self.lm = lm
        self.settings = config.prompt
        self.reply_room = config.policy.max_new_tokens
        history = self.settings.history
        self.sliding = get_prompt(template_of(config), history if isinstance(history, int) else 1)
        self.whole = get_prompt(template_of(config), None)
        can_chat = bool(lm.tokenizer.chat_template) and not lm.is_encoder_decoder
        if self.settings.chat is True and not can_chat:
            raise UsageError(f"prompt.chat=true, but {config.model.name} has no chat template")
        self.chat = can_chat and self.settings.chat is not False
        self.continues_text = not (self.chat or lm.is_encoder_decoder)

    def render(self, history: History, candidates: Sequence[str] = ()) -> Context:
        """The context in which to score the candidates, or to write where there are none."""
        shown, steps = self.settings.history, history.steps
        if shown == "auto" and _first_view(history).actions is not None:
            shown = 1
        if isinstance(shown, int):
            return self._afresh(history, candidates, shown)
        if self.lm.is_encoder_decoder or not steps:
            return self._afresh(history, candidates, None)
        view = filter_observation(history.view, self.settings)
        grown = self._extend(steps[-1].decision, view, len(steps), candidates)
        room = max(map(len, grown.options), default=self.reply_room)
        if shown == "auto" and self.lm.window and len(grown.context) + room > self.lm.window:
            return self._afresh(History((), history.view), candidates, None)
        return grown

    def render_reply(self, history: History, reply: str, finished: bool) -> tuple[Context, bool]:
        """The context with a demonstrated reply as its one option, and whether that reply is whole."""
        if cut := self._cut_to_window(history, reply):
            return cut, False
        context = self.render(history, [reply])
        tokens = context.options[0] + ((self.end_token,) if finished and self.end_token is not None else ())
        if not tokens:
            raise UsageError(f"the demonstrated action {reply!r} has no tokens to learn")
        return replace(context, options=(tokens,)), finished

    def parse(self, context: Context, sample: Generation) -> str:
        """The action that a sample stands for."""
        if context.prompt.endswith(" "):  # the model writes that space, which is no part of the action
            return sample.text.removeprefix(" ")
        # SentencePiece drops a text's first space, and the reply would then join the prompt's last word.
        joins = self.continues_text and sample.text
        if joins and self.lm.token_rules.drops_space(sample.context[-1], sample.tokens[0]):
            return " " + sample.text
        return sample.text

    @cached_property
    def end_token(self) -> int | None:
        """What ends a demonstrated reply. A chat template may close turns with a token of its own."""
        after = self._after_reply(View("?", None, None, {}), 1) if self.chat else ""
        (ids,) = self._tokenize([after])
        return next((token for token in ids if token in self.lm.end_tokens), self.lm.tokenizer.eos_token_id)

    def _afresh(self, history: History, candidates: Sequence[str], shown: int | None) -> Context:
        """Render and tokenise the last `shown` views, or all of them."""
        first = _first_view(history)
        system = first.info.get("system_prompt", self.settings.system)
        views, actions = last_turns(history, shown, self.settings)
        if not (history.steps or views[0].observation or first.goal) and first.actions is None:
            text = ""  # a plain text of a data set, which no prompt precedes
        elif self.chat:
            # The template writes its own special tokens.
            return self._append((), self._chat(system, views, actions), candidates)
        else:
            text = (self.sliding if shown else self.whole).render(views, actions)
            text = f"{system}\n{text}" if system else text
        ids, options = self.lm.encode(text, list(candidates))
        return Context(text, tuple(ids), tuple(map(tuple, options)))

    def _extend(self, last: Decision, view: View, turn: int, candidates: Sequence[str]) -> Context:
        """Append ids to the very ones that were sampled. Tokenising the whole text could change those."""
        if self.chat:
            text = self._after_reply(view, turn)
            if last.tokens and last.tokens[-1] in self.lm.end_tokens:
                text = text.removeprefix(self.lm.tokenizer.decode(last.tokens[-1:]))
        else:
            text = self.whole.next_turn(view, turn)
        return self._append(last.context + last.tokens, text, candidates)

    def _append(self, before: Ids, text: str, candidates: Sequence[str]) -> Context:
        kept = text.rstrip(" ")  # a tokenizer joins a space to the next word
        ids, *options = self._tokenize([kept, *(text[len(kept) :] + candidate for candidate in candidates)])
        return Context(text, before + ids, tuple(options), continues=bool(before))

    def _cut_to_window(self, history: History, reply: str) -> Context | None:
        """With `model.truncate`, keep the start of a reply that is too long for any context to precede."""
        rules, window = self.lm.token_rules, self.lm.window
        if not (rules.truncate and window):
            return None
        context = self.render(history)
        (tokens,) = self._tokenize([rules.trailing_spaces(context.prompt) + reply])
        if len(tokens) + 1 < window:  # with its end token
            return None
        return replace(context, options=(tokens[: max(window - len(context.context), window // 2)],))

    def _after_reply(self, view: View, turn: int) -> str:
        """What the chat template writes from the end of one reply to the start of the next."""
        return self._chat(None, [view, view], [PLACEHOLDER], turn - 1).partition(PLACEHOLDER)[2]

    def _chat(self, system: str | None, views: list[View], actions: list[str], first_index: int = 0) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        for turn, view in enumerate(views):
            if turn:
                messages.append({"role": "assistant", "content": actions[turn - 1]})
            content = self.whole.message(view, first=turn == 0, index=first_index + turn)
            messages.append({"role": "user", "content": content})
        try:
            return self.lm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UsageError(
                f"the model's chat template refuses the prompt: {error}. See prompt.chat."
            ) from error

    def _tokenize(self, texts: list[str]) -> list[Ids]:
        return list(
            map(tuple, self.lm.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])
        )


def last_turns(history: History, shown: int | None, settings: PromptConfig) -> tuple[list[View], list[str]]:
    """The last `shown` views as a prompt shows them, or all, and the actions between them."""
    steps = history.steps[max(len(history.steps) + 1 - shown, 0) :] if shown else history.steps
    views = [filter_observation(view, settings) for view in (*(step.view for step in steps), history.view)]
    return views, [step.decision.action for step in steps]


def filter_observation(view: View, settings: PromptConfig) -> View:
    """Apply `prompt.omit` and `prompt.goal_first` to the observation."""
    text = view.observation
    if settings.omit:
        phrases = "|".join(map(re.escape, sorted(settings.omit, key=len, reverse=True)))
        text = re.sub(rf"(?<!\w)(?:{phrases})(?!\w) ?", "", text).strip()
    if settings.goal_first and view.goal:
        wanted = _words(view.goal)
        text = ", ".join(sorted(text.split(", "), key=lambda clause: -len(wanted & _words(clause))))
    return view if text == view.observation else replace(view, observation=text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _first_view(history: History) -> View:
    return history.steps[0].view if history.steps else history.view
