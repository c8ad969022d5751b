"""An episode so far, as the token ids that a language model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError

from sayso.config.schema import Config, template_of
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError
from sayso.model import LanguageModel
from sayso.policies.abridging import abridged
from sayso.types import Decision, History, Ids

# Stands for a reply while the chat template is asked what follows one.
PLACEHOLDER = "@@reply@@"


@dataclass(frozen=True)
class Context:
    text: str  # only the appended text where `continues`
    ids: Ids
    options: tuple[Ids, ...]
    continues: bool = False


class Renderer:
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

    @cached_property
    def end_token(self) -> int | None:
        """What ends a demonstrated reply. A chat template may close turns with a token of its own."""
        after = self._after_reply(View("?", None, None, {}), 1) if self.chat else ""
        ids = self.lm.tokenizer(after, add_special_tokens=False)["input_ids"]
        return next((token for token in ids if token in self.lm.end_tokens), self.lm.tokenizer.eos_token_id)

    def build(self, situation: History, candidates: Sequence[str]) -> Context:
        views = [step.view for step in situation.steps] + [situation.view]
        views = [abridged(view, self.settings) for view in views]
        actions = [step.decision.action for step in situation.steps]
        history = self.settings.history
        if isinstance(history, int) or (history == "auto" and views[0].actions is not None):
            return self._afresh(views, actions, candidates, history if isinstance(history, int) else 1)
        if self.lm.is_encoder_decoder or not actions:
            return self._afresh(views, actions, candidates, None)
        grown = self._extend(situation.steps[-1].decision, views[-1], len(actions), candidates)
        room = max(map(len, grown.options), default=self.reply_room)
        if history == "auto" and self.lm.window and len(grown.ids) + room > self.lm.window:
            return self._afresh(views[-1:], [], candidates, None)
        return grown

    def _afresh(
        self, views: list[View], actions: list[str], candidates: Sequence[str], shown: int | None
    ) -> Context:
        system = views[0].info.get("system_prompt", self.settings.system)
        if not actions and not views[0].observation and not views[0].goal and views[0].actions is None:
            text = ""  # a plain text of a data set, which no prompt precedes
        elif self.chat:
            start = max(len(views) - shown, 0) if shown else 0
            text = self._chat(system, views[start:], actions[start:])
            # The template writes its own special tokens.
            return self._append((), text, candidates)
        else:
            text = (f"{system}\n" if system else "") + (self.sliding if shown else self.whole).render(
                views, actions
            )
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
        kept = text.rstrip(" ")
        texts = [kept, *(text[len(kept) :] + candidate for candidate in candidates)]
        ids, *options = self.lm.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return Context(text, before + tuple(ids), tuple(map(tuple, options)), continues=bool(before))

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
