"""Samples while they are written: drawing each one's next token, and telling when it has ended."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sayso.errors import SaysoError, UsageError
from sayso.model.packing.decoding import DecodeBatch
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network, per_row
from sayso.model.packing.tree import Tree
from sayso.model.sampling import (
    check_temperature,
    check_whole,
    draw,
    log_softmax_with_temperature,
    penalise,
    race_times,
    top_k_top_p,
)
from sayso.model.tokenization import TokenRules
from sayso.model.types import Generation, Ids, Reason

Adjust = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Sampling:
    """The distribution to sample, and when to stop."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    stop: tuple[str, ...]
    end_tokens: Ids
    adjust: Adjust | None
    heads: tuple[str, ...]
    repetition_penalty: float

    def __post_init__(self) -> None:
        check_temperature(self.temperature)
        check_whole(
            max_new_tokens=self.max_new_tokens, min_new_tokens=self.min_new_tokens, top_k=self.top_k or 0
        )
        if self.max_new_tokens < 1:
            raise UsageError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if not 0 <= self.min_new_tokens <= self.max_new_tokens:
            raise UsageError(f"min_new_tokens must be from 0 to max_new_tokens, not {self.min_new_tokens}.")
        if self.top_k is not None and self.top_k < 0:
            raise UsageError(f"top_k must be positive, or 0 for all tokens, not {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not (self.repetition_penalty or 0) > 0:
            raise UsageError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        if not all(isinstance(string, str) and string for string in self.stop):
            raise UsageError(f"stop takes strings that are not empty, not {self.stop!r}.")


Drawn = tuple[Sequence[int], Sequence[float]]  # tokens, and their log-probabilities
Sampler = Callable[[list[Ids], list[int], Sampling], list[Drawn]]  # draws a reply for each prompt and seed


@dataclass(eq=False)
class Sample:
    """A continuation while it is written."""

    context: Ids
    spaces: str  # those that the context's text ended with
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    heads: list[list[Tensor]] = field(default_factory=list)  # by token, then by head
    reason: Reason | None = None
    digest: int = 0  # a hash of the context and the tokens, from the first token on
    times: np.ndarray | None = None  # drawn for the next token, and kept if its pass must be repeated
    seen: Tensor | None = None  # [V] bool, for the repetition penalty

    @property
    def pair(self) -> tuple[Ids, Ids]:
        return self.context, tuple(self.tokens)


class Writer:
    """Runs the passes that it is given, and adds a token to their samples."""

    def __init__(self, network: Network, token_rules: TokenRules, sampling: Sampling, cache: KVCache) -> None:
        self.network = network
        self.token_rules = token_rules
        self.sampling = sampling
        self.cache = cache
        self.device = network.runner.device
        self._ends = self._tensor(sampling.end_tokens)

    def advance(self, work: Tree | DecodeBatch, samples: Sequence[Sample], rows: list[int]) -> None:
        """Run a pass, and give each sample a token from its row. If this fails, no sample has changed."""
        drawn, heads = self.network(work, partial(self._draw, samples, rows), self.cache)
        tokens, bits = drawn.cpu().numpy()
        logprobs = bits.view(np.float32)
        if not np.isfinite(logprobs).all():
            raise SaysoError("No token can be sampled: the logits are NaN, or all of them are -inf.")
        by_head = [values.unbind() for values in heads]
        for index, (sample, token, logprob) in enumerate(
            zip(samples, tokens.tolist(), logprobs.tolist(), strict=True)
        ):
            sample.digest = hash((sample.digest if sample.tokens else sample.context, token))
            sample.tokens.append(token)
            sample.logprobs.append(logprob)
            sample.heads.append([values[index] for values in by_head])
            sample.times, sample.reason = None, self._reason(sample)
            if sample.reason:
                sample.seen = None

    def adopt(self, sample: Sample, drawn: Drawn) -> Generation:
        """The result for tokens that a `Sampler` drew, up to where this writer would have ended."""
        for token, logprob in zip(self.token_rules.checked(drawn[0]), drawn[1], strict=True):
            if sample.reason is None:
                sample.tokens.append(token)
                sample.logprobs.append(logprob)
                sample.reason = self._reason(sample)
        sample.reason = sample.reason or "length"
        return self.result(sample)

    def _draw(
        self, samples: Sequence[Sample], rows: list[int], hidden: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The tokens above the bits of their log-probabilities, to fetch at once, and the heads."""
        settings = self.sampling
        if settings.adjust is not None:  # it is shown no padding, and equal samples once
            keys = [
                sample.digest if sample.tokens else row for sample, row in zip(samples, rows, strict=True)
            ]
            distinct = dict(zip(keys, rows, strict=True))
            hidden = hidden[self._tensor(list(distinct.values()))]
            numbers = {key: number for number, key in enumerate(distinct)}
            rows = [numbers[key] for key in keys]
        index = self._tensor(rows)
        heads = [self.network.head(name, hidden)[index] for name in settings.heads]
        logits = self.network.runner.logits(hidden, self.cache)
        if settings.repetition_penalty != 1:
            seen = torch.zeros_like(logits, dtype=torch.bool)
            seen[index] = self._seen(samples, logits.shape[1])
            logits = penalise(logits, seen, settings.repetition_penalty)
        if settings.adjust is not None:
            logits = per_row(settings.adjust(logits, hidden), len(hidden), "adjust")
        early = [
            row
            for row, sample in zip(rows, samples, strict=True)
            if len(sample.tokens) < settings.min_new_tokens
        ]
        if early and settings.end_tokens:
            # Not in place, since the hook may have returned a tensor that it keeps.
            logits = logits.index_put(
                (self._tensor(early)[:, None], self._ends), logits.new_full((), -torch.inf)
            )
        logprobs = log_softmax_with_temperature(logits, settings.temperature)
        logprobs = top_k_top_p(logprobs, settings.top_k, settings.top_p)
        times = []
        for sample in samples:
            if sample.times is None:
                sample.times = race_times(sample.stream, logprobs.shape[1])
            times.append(sample.times)
        tokens = draw(logprobs, index, times)
        return torch.stack([tokens.int(), logprobs[index, tokens].float().view(torch.int32)]), heads

    def _seen(self, samples: Sequence[Sample], size: int) -> Tensor:
        """[samples, V]: whether the decoder has been fed each token."""
        new = [self.network.line(*s.pair).tokens if s.seen is None else s.tokens[-1:] for s in samples]
        marks = [(row, token) for row, tokens in enumerate(new) for token in set(tokens) if token < size]
        nothing = torch.zeros(size, dtype=torch.bool, device=self.device)
        seen = torch.stack([nothing if sample.seen is None else sample.seen for sample in samples])
        seen.index_put_(self._tensor(marks).view(-1, 2).unbind(1), seen.new_ones(()))
        for sample, row in zip(samples, seen.unbind(), strict=True):
            sample.seen = row
        return seen

    def _tensor(self, numbers: Sequence[object]) -> Tensor:
        return self.network.runner.tensor(np.array(numbers, np.int64))

    def _reason(self, sample: Sample) -> Reason | None:
        if sample.tokens[-1] in self.sampling.end_tokens:
            return "end"
        if self.sampling.stop and self._has_stopped(sample):
            return "stop"
        if len(sample.tokens) == self.sampling.max_new_tokens:
            return "length"
        length = len(sample.tokens) + (len(sample.context) if self.token_rules.causal else 1)
        return "window" if length == self.token_rules.window else None

    def _has_stopped(self, sample: Sample) -> bool:
        """Whether the text holds a stop string. A new one is near the end, so the rest is seldom decoded."""
        count = enough = max(map(len, self.sampling.stop)) + 8
        # The last token may be long, so it does not count towards the characters that must precede it.
        while count < len(sample.tokens) and len(self._text(sample.tokens[-count:-1], "")) < enough - 4:
            count *= 2
        if self._stop_at(self._text(sample.tokens[-count:], "")) is None:
            return False
        return self._stop_at(self._text(sample.tokens, sample.spaces)) is not None

    def _text(self, tokens: Sequence[int], spaces: str) -> str:
        if self.token_rules.tokenizer is None:
            return ""
        # Special tokens are spelled out, since a stop string may be one.
        return self.token_rules.decode(tokens, special_tokens=bool(self.sampling.stop)).removeprefix(spaces)

    def _stop_at(self, text: str) -> int | None:
        return min((text.index(string) for string in self.sampling.stop if string in text), default=None)

    def result(self, sample: Sample) -> Generation:
        assert sample.reason is not None
        text = self._text(sample.tokens[: -1 if sample.reason == "end" else None], sample.spaces)
        if self.sampling.stop:
            text = self.token_rules.without_special_tokens(text[: self._stop_at(text)])
        heads = dict(zip(self.sampling.heads, map(torch.stack, zip(*sample.heads, strict=True)), strict=True))
        logprobs = torch.tensor(sample.logprobs, device=self.device)
        return Generation(text, list(sample.tokens), logprobs, sample.reason, sample.context, heads)
