"""Sampling continuations: a tree computes the prompts, and a `DecodeBatch` every token after the first."""

import logging
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from sayso.model import memory
from sayso.model.packing.cuda_graphs import can_replay
from sayso.model.packing.decoding import Capacity, DecodeBatch, Row
from sayso.model.packing.packed import Packed
from sayso.model.packing.paged_attention import PAGE
from sayso.model.packing.step_attention import ALIGNMENT
from sayso.model.packing.tree import Line, Tree
from sayso.model.samples import Sample, Writer
from sayso.model.scoring import chunk_rows
from sayso.model.types import Generation, Ids, Stepwise

log = logging.getLogger("sayso")
_PLANNED_TOKENS = 4096  # memory is set aside for replies up to this length, since few reach a higher limit
_FREE_PADDING = 512  # tokens that a prompt may be padded by, however short it is
Group = list[Sample]  # samples that are equal so far


class Generator:
    """Chooses which samples advance together, until every sample has ended."""

    def __init__(self, writer: Writer, budget: int, keeps: bool, sharded: bool) -> None:
        """`keeps` says that later calls use the cache. A `sharded` pass cannot be repeated or replayed."""
        self.writer = writer
        self.network, self.token_rules, self.cache = writer.network, writer.token_rules, writer.cache
        self.max_new_tokens = writer.sampling.max_new_tokens
        self.budget = budget
        self.keeps = keeps and self.token_rules.causal
        self.sharded = sharded
        self.device = writer.device
        self.most_rows = min(chunk_rows(self.network), budget)
        self._rows_in_use = 0

    def write(self, samples: Sequence[Sample]) -> list[Generation]:
        layout, failed_alone_at = self.network.layout, None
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
                written = sum(len(sample.tokens) for sample in samples)
                if self.sharded or written == failed_alone_at:
                    what = "sampling with a sharded model" if self.sharded else "one sample does not fit"
                    raise memory.does_not_fit(what) from error
            # A sample keeps its tokens, and goes on from them as from a prompt.
            failed_alone_at = written if self._rows_in_use <= 1 else None
            self.most_rows = max(self._rows_in_use // 2, 1)
            self.budget = max(min(self.budget, self.network.largest_pass or self.budget) // 2, 1)
            log.warning("Out of memory in sampling. Going on with %d samples at a time.", self.most_rows)
            self.cache.clear()
            memory.release()
        return [self.writer.result(sample) for sample in samples]

    def _waves(self, samples: Sequence[Sample]) -> list[list[Group]]:
        """The groups, longest first, cut where one batch would pad a prompt too much."""
        groups: dict[tuple[Ids, Ids], Group] = {}
        for sample in samples:
            groups.setdefault(sample.pair, []).append(sample)
        waves: list[list[Group]] = []
        longest, kind = 0, None
        for pair in sorted(groups, key=lambda pair: (-_length(pair), pair)):
            length = _length(pair)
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
        prompt, source = (ALIGNMENT * math.ceil(size / ALIGNMENT) for size in (prompt, source))
        new = PAGE * math.ceil(min(self.max_new_tokens, self.token_rules.window or math.inf) / PAGE)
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
        self.writer.advance(batch, [samples[row] for row in rows.values()], list(rows))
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
        held, prompts, before = 0, 0, ((), ())  # type: tuple[int, int, tuple[Ids, Ids]]
        for sample in sorted(samples, key=lambda sample: (_length(sample.pair), sample.pair)):
            length, is_new = _length(sample.pair), sample.pair != before
            needed = length + min(self.max_new_tokens, _PLANNED_TOKENS)
            held, prompts = held + needed, prompts + is_new
            # The model's own cache holds one pass.
            too_long = stepwise and is_new and prompts * length > self.budget
            uneven = stepwise == Stepwise.EQUAL_LENGTHS and length != _length(before)
            if not parts or len(parts[-1]) == self.most_rows or too_long or uneven or held > room:
                parts.append([])
                held, prompts = needed, 1
            parts[-1].append(sample)
            before = sample.pair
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
        self.writer.advance(tree, [sample for group in groups for sample in group], rows)
        return tree


def _length(pair: tuple[Ids, Ids]) -> int:
    return len(pair[0]) + len(pair[1])
