"""Sampling continuations. Each step is a pass over a tree in which only the leaves are new."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sayso.errors import SaysoError, UsageError
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network, per_row
from sayso.model.packing.tree import Line, Tree
from sayso.model.sampling import (
    check_temperature,
    check_whole,
    draw,
    log_softmax_with_temperature,
    penalise,
    top_k_top_p,
)
from sayso.model.scoring import CHUNK_LOGITS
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


@dataclass
class Sample:
    """A continuation while it is written."""

    context: Ids
    spaces: str  # those that the context's text ended with
    stream: np.random.Generator
    tokens: Ids = ()
    logprobs: list[float] = field(default_factory=list)
    heads: list[list[Tensor]] = field(default_factory=list)  # by token, then by head
    reason: Reason | None = None


class Generator:
    """Samples a token at a time until every sample has ended."""

    def __init__(
        self, network: Network, token_rules: TokenRules, sampling: Sampling, budget: int, cache: KVCache
    ) -> None:
        self.network = network
        self.token_rules = token_rules
        self.sampling = sampling
        self.budget = budget
        self.cache = cache

    def write(self, samples: Sequence[Sample]) -> list[Generation]:
        for group in self._groups(samples):
            live = group
            while live:
                for part in self._parts(live):
                    self._step(part)
                live = [sample for sample in live if sample.reason is None]
            self.cache.trim()
        return [self._result(sample) for sample in samples]

    def _groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Group the samples that advance together: as many as fit the cache and one chunk of logits."""
        config = self.network.model_parts.config
        token_bytes = 8 * getattr(config, "hidden_size", 1024) * max(len(self.network.model_parts.blocks), 1)
        on_cpu = self.network.runner.device.type == "cpu"
        room = max(self.cache.budget / token_bytes, self.budget * (4 if on_cpu else 16))
        most = min(max(CHUNK_LOGITS // self.token_rules.vocabulary_size, 1), self.budget)
        stepwise = self.network.layout.stepwise
        groups: list[list[Sample]] = []
        used, previous = 0, ()  # type: tuple[int, Ids]
        for sample in sorted(samples, key=lambda sample: (stepwise and len(sample.context), sample.context)):
            new = len(sample.context) * (sample.context != previous)
            # The model's own cache holds one pass, and takes no padding.
            apart = stepwise and (len(sample.context) != len(previous) or used + new > self.budget)
            if not groups or len(groups[-1]) == most or (new and (apart or used > room)):
                groups.append([])
                used = 0
            groups[-1].append(sample)
            used, previous = used + new + self.sampling.max_new_tokens * (not stepwise), sample.context
        return groups

    def _parts(self, live: list[Sample]) -> list[list[Sample]]:
        """The passes of one step. With a cache, only the first step has whole contexts to compute."""
        layout, pairs = self.network.layout, [(sample.context, sample.tokens) for sample in live]
        cached = bool(live[0].tokens) and layout.name != "rows"
        if layout.stepwise or (cached and len({self.network.is_long(*pair) for pair in pairs}) == 1):
            return [live]
        return [[live[index] for index in part] for part in self.network.passes(pairs, self.budget)]

    def _step(self, samples: list[Sample]) -> None:
        lines = [self.network.line(sample.context, sample.tokens) for sample in samples]
        tree = Tree([Line(line.source, line.tokens, len(line.tokens) - 1) for line in lines])
        seen = {row: line.tokens for row, line in zip(tree.rows.tolist(), lines, strict=True)}
        logprobs, heads = self.network(tree, partial(self._read, len(samples[0].tokens), seen), self.cache)
        tokens = draw(logprobs, tree.rows, [sample.stream for sample in samples])
        chosen = logprobs[torch.from_numpy(tree.rows).to(tokens.device), tokens]
        if not chosen.isfinite().all():
            raise SaysoError("No token can be sampled: the logits are NaN, or all of them are -inf.")
        for sample, row, token, logprob in zip(
            samples, tree.rows, tokens.tolist(), chosen.tolist(), strict=True
        ):
            sample.tokens += (token,)
            sample.logprobs.append(logprob)
            sample.heads.append([values[row] for values in heads])
            sample.reason = self._reason(sample)

    def _read(self, written: int, seen: dict[int, Ids], hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The log-probabilities to sample from, and the heads' outputs."""
        settings = self.sampling
        heads = [self.network.head(name, hidden) for name in settings.heads]
        logits = self.network.runner.logits(hidden)
        if settings.repetition_penalty != 1:
            penalise(logits, seen, settings.repetition_penalty)
        if settings.adjust is not None:
            logits = per_row(settings.adjust(logits, hidden), len(hidden), "adjust")
        if written < settings.min_new_tokens:
            logits = logits.clone()  # the hook may have returned a tensor that it keeps
            logits[:, list(settings.end_tokens)] = -torch.inf
        return top_k_top_p(
            log_softmax_with_temperature(logits, settings.temperature), settings.top_k, settings.top_p
        ), heads

    def _reason(self, sample: Sample) -> Reason | None:
        if sample.tokens[-1] in self.sampling.end_tokens:
            return "end"
        if self.sampling.stop and self._stop_at(self._text(sample.tokens, sample.spaces)) is not None:
            return "stop"
        if len(sample.tokens) == self.sampling.max_new_tokens:
            return "length"
        length = len(sample.tokens) + (len(sample.context) if self.token_rules.causal else 1)
        return "window" if length == self.token_rules.window else None

    def _text(self, tokens: Ids, spaces: str) -> str:
        if self.token_rules.tokenizer is None:
            return ""
        # Special tokens are spelled out, since a stop string may be one.
        return self.token_rules.decode(tokens, special_tokens=bool(self.sampling.stop)).removeprefix(spaces)

    def _stop_at(self, text: str) -> int | None:
        return min((text.index(string) for string in self.sampling.stop if string in text), default=None)

    def _result(self, sample: Sample) -> Generation:
        assert sample.reason is not None
        text = self._text(sample.tokens[: -1 if sample.reason == "end" else None], sample.spaces)
        if self.sampling.stop:
            text = self.token_rules.without_special_tokens(text[: self._stop_at(text)])
        heads = dict(zip(self.sampling.heads, map(torch.stack, zip(*sample.heads, strict=True)), strict=True))
        logprobs = torch.tensor(sample.logprobs, device=self.network.runner.device)
        return Generation(text, list(sample.tokens), logprobs, sample.reason, sample.context, heads)
