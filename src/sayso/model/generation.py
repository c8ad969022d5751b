"""Sampling continuations: a tree computes the prompts, and a `DecodeBatch` every token after the first."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sayso.errors import SaysoError, UsageError
from sayso.model import memory
from sayso.model.packing.cuda_graphs import can_replay
from sayso.model.packing.decoding import Capacity, DecodeBatch, Row
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network, per_row
from sayso.model.packing.packed import Packed
from sayso.model.packing.tree import Line, Tree
from sayso.model.sampling import (
    check_temperature,
    check_whole,
    draw,
    log_softmax_with_temperature,
    penalise,
    race_times,
    top_k_top_p,
)
from sayso.model.scoring import chunk_rows
from sayso.model.tokenization import TokenRules
from sayso.model.types import Generation, Ids, Reason

log = logging.getLogger("sayso")
Adjust = Callable[[Tensor, Tensor], Tensor]
_PLANNED_TOKENS = 4096  # memory is set aside for replies up to this length, since few reach a higher limit
_FREE_PADDING = 512  # tokens that a prompt may be padded by, however short it is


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


Group = list[Sample]  # samples that are equal so far


class Generator:
    """Samples a token at a time until every sample has ended."""

    def __init__(
        self,
        network: Network,
        token_rules: TokenRules,
        sampling: Sampling,
        budget: int,
        cache: KVCache,
        keeps: bool,
        sharded: bool,
    ) -> None:
        """`keeps` says that later calls use the cache. A `sharded` pass cannot be repeated or replayed."""
        self.network = network
        self.token_rules = token_rules
        self.sampling = sampling
        self.budget = budget
        self.cache = cache
        self.keeps = keeps and token_rules.causal
        self.sharded = sharded
        self.device = network.runner.device
        self.most_rows = min(chunk_rows(network), budget)
        self._rows_in_use = 0
        self._ends = torch.tensor(sampling.end_tokens, dtype=torch.long, device=self.device)

    def write(self, samples: Sequence[Sample]) -> list[Generation]:
        layout, alone = self.network.layout, False
        while live := [sample for sample in samples if sample.reason is None]:
            self.network.largest_pass = self._rows_in_use = 0
            try:
                if isinstance(layout, Packed) and layout.stepwise:
                    for groups in self._waves(live):
                        self._decode(layout, groups)
                else:
                    for part in self._parts(live):
                        self._step_by_trees(part)
                continue
            except Exception as error:
                if not memory.ran_out(error):
                    raise
                if alone or self.sharded:
                    what = "one sample does not fit" if alone else "sampling with a sharded model"
                    raise memory.does_not_fit(self.device, what) from error
            # A sample keeps its tokens, and goes on from them as from a prompt.
            alone = self._rows_in_use <= 1
            self.most_rows = max(self._rows_in_use // 2, 1)
            self.budget = max(min(self.budget, self.network.largest_pass or self.budget) // 2, 1)
            log.warning("Out of memory in sampling. Going on with %d samples at a time.", self.most_rows)
            self.cache.clear()
            memory.release()
        return [self._result(sample) for sample in samples]

    def adopt(self, sample: Sample, drawn: Drawn) -> Generation:
        """The result for tokens that a `Sampler` drew, up to where this generator would have ended."""
        for token, logprob in zip(self.token_rules.checked(drawn[0]), drawn[1], strict=True):
            if sample.reason is None:
                sample.tokens.append(token)
                sample.logprobs.append(logprob)
                sample.reason = self._reason(sample)
        sample.reason = sample.reason or "length"
        return self._result(sample)

    # Scheduling

    def _waves(self, samples: Sequence[Sample]) -> list[list[Group]]:
        """The groups, longest first, cut where one batch would pad a prompt too much."""
        groups: dict[tuple[Ids, Ids], Group] = {}
        for sample in samples:
            groups.setdefault(sample.pair, []).append(sample)
        waves: list[list[Group]] = []
        longest, kind = 0, None
        for pair in sorted(groups, key=lambda pair: (-sum(map(len, pair)), pair)):
            length = sum(map(len, pair))
            if self.network.is_long(*pair) != kind or longest > 3 * length + _FREE_PADDING:
                waves.append([])
                longest, kind = length, self.network.is_long(*pair)
            waves[-1].append(groups[pair])
        return waves

    def _capacity(self, groups: Sequence[Group]) -> Capacity:
        """The size of a batch for these groups, in half of the free memory."""
        lines = [self._line(group[0]) for group in groups]
        prompt = max(len(line.tokens) for line in lines)
        source = 0 if self.token_rules.causal else max(len(line.source) for line in lines)
        new = min(self.sampling.max_new_tokens, self.token_rules.window or math.inf)
        prompt, source, new = (8 * math.ceil(size / 8) for size in (prompt, source, new))
        count, footprint = sum(map(len, groups)), self.network.footprint
        width = math.ceil(count / len(groups))
        spare = 2 if width > 1 else 1  # a group's last sample holds its prompt's place while others start
        size = 2 if self.network.runner.precision == "bfloat16" else 4
        row_bytes = size * footprint.token * min(new, _PLANNED_TOKENS) + footprint.state_bytes
        prompt_bytes = (
            size * (footprint.token * prompt + footprint.source_token * source) + footprint.state_bytes
        )
        fit = memory.available(self.device) / 2 / max(row_bytes + spare * prompt_bytes / width, 1)
        rows = max(min(count, self.most_rows, int(fit)), 1)
        width = min(width, rows)
        pieces = sum(math.ceil(len(group) / width) for group in groups)
        return Capacity(rows, min(pieces, spare * math.ceil(rows / width)), width, prompt, source, new)

    def _decode(self, layout: Packed, groups: Sequence[Group]) -> None:
        """Write these groups in one batch, in which a waiting sample takes the place of a finished one."""
        capacity = self._capacity(groups)
        self._rows_in_use, width = capacity.rows, capacity.width
        batch = DecodeBatch(layout, capacity, not self.sharded and can_replay(layout))
        waiting = deque(group[at : at + width] for group in groups for at in range(0, len(group), width))
        samples: dict[Row, Sample] = {}
        ready: deque[Row] = deque()  # they have their first token
        while waiting or samples:
            free = batch.free_rows - len(ready)
            # A pass for prompts stops all rows, so it waits until it can fill several places.
            if waiting and batch.free_prompts and free > capacity.rows // 8:
                starting: list[Group] = []
                while waiting and free > 0 and len(starting) < batch.free_prompts:
                    starting.append(waiting.popleft())
                    free -= len(starting[-1])
                started = self._prefill(batch, starting)
                samples |= started
                ready += started
            else:
                batch.add_rows([ready.popleft() for _ in range(min(len(ready), batch.free_rows))])
                self._step(batch, samples)

    def _prefill(self, batch: DecodeBatch, groups: Sequence[Group]) -> dict[Row, Sample]:
        """Draw each sample's first token, and make rows of those that go on."""
        rows: dict[Row, Sample] = {}
        for part in self.network.passes([group[0].pair for group in groups], self.budget):
            members = [groups[index] for index in part]
            tree = self._tree_pass(members)
            staying = [[sample for sample in group if self._stays(sample)] for group in members]
            if lines := [index for index, group in enumerate(staying) if group]:
                for prompt, index in zip(batch.add_prompts(tree, lines, self.cache), lines, strict=True):
                    rows |= {Row(prompt, sample.tokens[-1:]): sample for sample in staying[index]}
            self.cache.trim()
        return rows

    def _step(self, batch: DecodeBatch, samples: dict[Row, Sample]) -> None:
        """Add a token to every row, and take out those that end."""
        batch.close_gaps()
        rows = {place: row for place, row in enumerate(batch.rows) if row}
        self._advance(batch, [samples[row] for row in rows.values()], list(rows))
        leaving = []
        for place, row in rows.items():
            if self._stays(samples[row]):
                row.tokens.append(samples[row].tokens[-1])
            else:
                leaving.append(place)
                del samples[row]
        if leaving and self.keeps:
            batch.keep(leaving, self.cache.decoder, self.cache.budget / 2)
            self.cache.trim()
        batch.remove(leaving)

    def _stays(self, sample: Sample) -> bool:
        """Whether a sample goes on in its batch. One that LongRoPE now rescales must be computed afresh."""
        rescaled = len(sample.context) + len(sample.tokens) == self.network.model_parts.short_length + 1
        return sample.reason is None and not rescaled

    def _parts(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """Without a `DecodeBatch`, the samples that advance together: as many as fit in memory."""
        room = memory.available(self.device) / 2 / max(4 * self.network.footprint.token, 1)
        stepwise = self.network.layout.stepwise
        parts: list[list[Sample]] = []
        held, fed, before, length_before = 0, 0, None, 0
        for length, pair, index in sorted((sum(map(len, s.pair)), s.pair, i) for i, s in enumerate(samples)):
            held += length + min(self.sampling.max_new_tokens, _PLANNED_TOKENS)
            fed += length * (pair != before)
            # The model's own cache holds one pass, and takes no padding.
            apart = stepwise and pair != before and (length != length_before or fed > self.budget)
            if not parts or len(parts[-1]) == self.most_rows or apart or held > room:
                parts.append([])
                held, fed = length + min(self.sampling.max_new_tokens, _PLANNED_TOKENS), length
            parts[-1].append(samples[index])
            before, length_before = pair, length
        return parts

    def _step_by_trees(self, samples: Sequence[Sample]) -> None:
        """The fallback: each step is a pass over whole sequences, of which the cache may hold the most."""
        self._rows_in_use = len(samples)
        while live := [sample for sample in samples if sample.reason is None]:
            parts = [list(range(len(live)))]
            if not self.network.layout.stepwise:
                parts = self.network.passes([sample.pair for sample in live], self.budget)
            for part in parts:
                self._tree_pass([[live[index]] for index in part])
        self.cache.trim()

    def _line(self, sample: Sample) -> Line:
        line = self.network.line(*sample.pair)
        return line._replace(first=len(line.tokens) - 1)

    def _tree_pass(self, groups: Sequence[Group]) -> Tree:
        tree = Tree([self._line(group[0]) for group in groups])
        rows = np.repeat(tree.rows, [len(group) for group in groups]).tolist()
        self._advance(tree, [sample for group in groups for sample in group], rows)
        return tree

    # Drawing a token

    def _advance(self, work: Tree | DecodeBatch, samples: Sequence[Sample], rows: list[int]) -> None:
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
        logits = self.network.runner.logits(hidden)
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
        new = [self._line(s).tokens if s.seen is None else s.tokens[-1:] for s in samples]
        marks = [(row, token) for row, tokens in enumerate(new) for token in set(tokens) if token < size]
        nothing = torch.zeros(size, dtype=torch.bool, device=self.device)
        seen = torch.stack([nothing if sample.seen is None else sample.seen for sample in samples])
        seen.index_put_(self._tensor(marks).view(-1, 2).unbind(1), seen.new_ones(()))
        for sample, row in zip(samples, seen.unbind(), strict=True):
            sample.seen = row
        return seen

    def _tensor(self, numbers: Sequence[object]) -> Tensor:
        return self.network.runner.tensor(np.array(numbers, np.int64))

    # Ending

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

    def _result(self, sample: Sample) -> Generation:
        assert sample.reason is not None
        text = self._text(sample.tokens[: -1 if sample.reason == "end" else None], sample.spaces)
        if self.sampling.stop:
            text = self.token_rules.without_special_tokens(text[: self._stop_at(text)])
        heads = dict(zip(self.sampling.heads, map(torch.stack, zip(*sample.heads, strict=True)), strict=True))
        logprobs = torch.tensor(sample.logprobs, device=self.device)
        return Generation(text, list(sample.tokens), logprobs, sample.reason, sample.context, heads)
