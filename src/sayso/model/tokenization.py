"""Turning contexts and candidates into token ids that fit the model."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sayso.errors import UsageError
from sayso.model.packing.model_parts import ModelParts
from sayso.model.types import Candidates, Encoded, Ids, Text

_REMEMBERED_TEXTS = 2048


class TokenRules:
    """How one model's text becomes ids: special tokens, trailing spaces, the window and truncation."""

    def __init__(
        self, model_parts: ModelParts, tokenizer: Any, special_tokens: bool, truncate: str | None
    ) -> None:
        self.tokenizer = tokenizer
        self.truncate = truncate
        self.window = model_parts.window
        self.causal = model_parts.encoder is None
        self._model_parts = model_parts
        self.end_tokens = _end_tokens(model_parts, tokenizer)
        before, after = _added_tokens(tokenizer) if special_tokens and tokenizer is not None else ((), ())
        self.before: Ids = before
        self.after: Ids = () if self.causal else after
        self.bos = getattr(tokenizer, "bos_token_id", None)
        if self.bos is None:
            self.bos = model_parts.setting("bos_token_id")
        self._tokenise = lru_cache(_REMEMBERED_TEXTS)(self._tokenise_afresh)

    @property
    def vocabulary_size(self) -> int:
        return self._model_parts.vocabulary_size

    def encode_batch(
        self, contexts: Sequence[Text], candidates: Candidates, add_eos: bool = False
    ) -> list[Encoded]:
        lists = per_context(contexts, candidates)
        return [self.encode(*pair, add_eos=add_eos) for pair in zip(contexts, lists, strict=True)]

    def encode(
        self, context: Text, candidates: Sequence[Text] = (), *, add_eos: bool = False, room: int = 0
    ) -> Encoded:
        """Ids for a context and its candidates, with at least `room` tokens left in the window."""
        if isinstance(candidates, str):
            raise UsageError(f"A context's candidates must be a list, not the string {candidates!r}.")
        spaces = self.trailing_spaces(context)
        end = self._eos() if add_eos else ()
        endings = tuple(self._ids(spaces + c if isinstance(c, str) else c) + end for c in candidates)
        if isinstance(context, str):
            ids = self.before + self._ids(context.removesuffix(spaces)) + self.after
        else:
            ids = self._ids(context)
        return self._fit(ids or self._start(), max([room, *map(len, endings)])), endings

    def trailing_spaces(self, context: Text) -> str:
        """The spaces that belong to what follows, since tokenizers join a space to the next word."""
        return context[len(context.rstrip(" ")) :] if self.causal and isinstance(context, str) else ""

    def decode(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        decode = self._need_tokenizer().decode
        return decode(list(ids), skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)

    def drops_space(self, last_context_token: int, first_token: int) -> bool:
        """Whether decoding a reply alone loses the space before its first token, as SentencePiece does."""
        apart = f"{self.decode([last_context_token])} {self.decode([first_token])}"
        return self.decode([last_context_token, first_token]) == apart

    def without_special_tokens(self, text: str) -> str:
        for token in self.tokenizer.added_tokens_decoder.values():
            text = text.replace(token.content, "") if token.special else text
        return text

    def _need_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UsageError("This model has no tokenizer. Give token ids, or pass tokenizer= to load.")
        return self.tokenizer

    def _tokenise_afresh(self, text: str) -> Ids:
        check_text(text)
        return self.checked(self._need_tokenizer()(text, add_special_tokens=False, verbose=False).input_ids)

    def _ids(self, text: Text) -> Ids:
        return self._tokenise(text) if isinstance(text, str) else self.checked(text)

    def checked(self, values: Any) -> Ids:
        try:
            ids = tuple(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
        except TypeError:
            raise UsageError(f"Expected a string or a list of token ids, not {values!r:.80}.") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise UsageError(f"Token id {wrong} is outside the model's {self.vocabulary_size} tokens.")
        return ids

    def _eos(self) -> Ids:
        if not self.end_tokens:
            raise UsageError("add_eos needs an end token, and this model declares none.")
        return self.end_tokens[:1]

    def _start(self) -> Ids:
        if self.bos is None:
            raise UsageError("A context is empty, and this model has no BOS token to start from.")
        return self.checked([self.bos])

    def _fit(self, context: Ids, following: int) -> Ids:
        if self.window is None:
            return context
        if following >= self.window:
            raise UsageError(f"A candidate of {following} tokens does not fit the window of {self.window}.")
        room = self.window - following if self.causal else self.window
        if len(context) <= room:
            return context
        if self.truncate is None:
            total = len(context) + following
            parts = f"{len(context)} of context and {following} to follow"
            size = f"{total} tokens ({parts})" if room < self.window else f"{len(context)} tokens"
            raise UsageError(
                f"An input of {size} is longer than the model's window of {self.window}. "
                "Shorten it. sayso.load and a recipe's model can also set truncate to 'left' or 'right'."
            )
        return self._truncated(context, room)

    def _truncated(self, context: Ids, room: int) -> Ids:
        """Drop text from one side, and keep that side's special tokens."""
        if self.truncate == "left":
            kept = self.before[: room - 1] if context[: len(self.before)] == self.before else ()
            return kept + context[len(kept) - room :]
        kept = self.after[: room - 1] if context[len(context) - len(self.after) :] == self.after else ()
        return context[: room - len(kept)] + kept


def check_text(text: str) -> None:
    """Refuse a string with a lone surrogate, which no tokenizer can read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 30, 0) : error.end + 30]
        raise UsageError(
            f"A text is not valid Unicode: {near!r} holds the lone surrogate {text[error.start]!r}. "
            "Decode its bytes with the right encoding, or with errors='replace'."
        ) from None


def check_contexts(contexts: Sequence[Text]) -> None:
    if isinstance(contexts, str):
        raise UsageError("contexts must be a list. Put a single context in brackets.")


def per_context(contexts: Sequence[Text], candidates: Candidates) -> Sequence[Sequence[Text]]:
    """One list of candidates for each context, also where all share one flat list of strings."""
    check_contexts(contexts)
    if isinstance(candidates, str):
        raise UsageError("candidates must be a list. Put a single candidate in brackets.")
    if all(isinstance(candidate, str) for candidate in candidates):
        return [candidates] * len(contexts)  # type: ignore[list-item]
    if len(candidates) != len(contexts):
        raise UsageError(f"There are {len(contexts)} contexts but {len(candidates)} lists of candidates.")
    return candidates


def _added_tokens(tokenizer: Any) -> tuple[Ids, Ids]:
    """The special tokens that the tokenizer puts before and after a text."""
    bare = tuple(tokenizer("a", add_special_tokens=False).input_ids)
    full = tuple(tokenizer("a").input_ids)
    start = next(i for i in range(len(full) + 1) if full[i : i + len(bare)] == bare)
    return full[:start], full[start + len(bare) :]


def _end_tokens(model_parts: ModelParts, tokenizer: Any) -> Ids:
    """Every end token that is declared anywhere, the tokenizer's first."""
    found: list[int] = []
    for home in (tokenizer, getattr(model_parts.base, "generation_config", None), model_parts.config):
        declared = getattr(home, "eos_token_id", None)
        found += [declared] if isinstance(declared, int) else declared or []
    return tuple(token for token in dict.fromkeys(found) if 0 <= token < model_parts.vocabulary_size)
