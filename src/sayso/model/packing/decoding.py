"""A batch of sequences that grow by a token at each step, with their keys and values in place.

A step depends only on one small tensor and a few bucketed sizes, so that a GPU can replay it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sayso.model.packing.attention import Plan
from sayso.model.packing.cuda_graphs import StepGraphs
from sayso.model.packing.kv_cache import KeyValues, KVCache, State
from sayso.model.packing.packed import Packed
from sayso.model.packing.paged_attention import PAGE, is_paged, read_paged
from sayso.model.packing.recurrent import Mix
from sayso.model.packing.step_attention import Arrays, Shape, StepAttention, StepInputs
from sayso.model.packing.tiling import bucket, positions, power_of_two
from sayso.model.packing.tree import Line, Tree

_FEWEST_REPLAYED = 32  # rows or prompts


class Capacity(NamedTuple):
    rows: int
    prompts: int
    width: int  # the most rows that continue one prompt
    prompt_tokens: int
    source_tokens: int
    new_tokens: int  # a multiple of PAGE


@dataclass(eq=False)
class Prompt:
    line: Line
    state: State | None  # after its last token, if the model has recurrent layers
    users: int = 0  # its rows that have not finished, in the batch or waiting


@dataclass(eq=False)
class Row:
    prompt: Prompt
    tokens: list[int]  # those after the prompt. The next step feeds the last.

    def __post_init__(self) -> None:
        self.prompt.users += 1


class DecodeBatch:
    """Prompts and rows each have a place. None marks one that is free, and is computed as padding."""

    def __init__(self, layout: Packed, capacity: Capacity, graphs: bool = False) -> None:
        self.layout = layout
        self.capacity = capacity
        self.prompts: list[Prompt | None] = []
        self.rows: list[Row | None] = []
        self.prompt_arrays: Arrays = {}
        self.source_arrays: Arrays = {}  # for cross-attention
        self.row_arrays: Arrays = {}
        self.row_states: State = {}
        self.length = 0  # the tokens that `row_arrays` hold for each row
        self._graphs = StepGraphs(layout) if graphs else None

    @property
    def free_rows(self) -> int:
        return self.capacity.rows - len(self.rows) + self.rows.count(None)

    @property
    def free_prompts(self) -> int:
        return self.capacity.prompts - len(self.prompts) + self.prompts.count(None)

    def add_prompts(self, tree: Tree, lines: Sequence[int], cache: KVCache) -> list[Prompt]:
        """Take these lines of the tree as prompts. The tree's pass must be the cache's latest."""
        slots = [cache.decoder.latest[tree.paths[index]] for index in lines]
        states = (cache.decoder.states.get(own[-1]) for own in slots)
        prompts = [Prompt(tree.lines[index], state) for index, state in zip(lines, states, strict=True)]
        places = self._tensor(_occupy(self.prompts, prompts))
        self._copy_in(self.prompt_arrays, places, cache.decoder, slots, self.capacity.prompt_tokens)
        if self.capacity.source_tokens:
            sources: list[Any] = [cache.sources.find_whole(prompt.line.source) for prompt in prompts]
            self._copy_in(self.source_arrays, places, cache.sources, sources, self.capacity.source_tokens)
        return prompts

    def _copy_in(
        self, arrays: Arrays, places: Tensor, store: KeyValues, slots: Sequence[np.ndarray], length: int
    ) -> None:
        index = self._tensor([np.resize(own, length) for own in slots])  # what is repeated will be masked
        for name, stored in store.arrays.items():
            if name not in arrays:
                arrays[name] = stored.new_zeros(
                    self.capacity.prompts, stored.shape[1], length, stored.shape[2]
                )
            arrays[name][places.to(stored.device)] = stored[index.to(stored.device)].transpose(1, 2)

    def add_rows(self, rows: Sequence[Row]) -> None:
        places = _occupy(self.rows, rows)
        if not (states := [row.prompt.state for row in rows if row.prompt.state]):
            return
        index = self._tensor(places)
        for mixer, layer in states[0].items():
            arrays = self.row_states.setdefault(mixer, {})
            for key, like in layer.items():
                if key not in arrays:
                    arrays[key] = like.new_zeros(self.capacity.rows, *like.shape[1:])
                arrays[key][index.to(like.device)] = torch.cat([state[mixer][key] for state in states])

    def remove(self, places: Iterable[int]) -> None:
        for place in places:
            row, self.rows[place] = self.rows[place], None
            assert row is not None
            row.prompt.users -= 1
        self.prompts = [prompt if prompt and prompt.users else None for prompt in self.prompts]

    def keep(self, places: Iterable[int], store: KeyValues, room: float) -> None:
        """Store what these rows have been fed, up to `room` bytes, for a later call that continues them."""
        found, token_bytes, state_bytes = [], store.token_bytes, store.state_bytes
        for place in places:
            row: Any = self.rows[place]
            line = row.prompt.line
            room -= len(row.tokens) * token_bytes + state_bytes
            if room >= 0 and len(known := store.find(line.source, line.tokens)) == len(line.tokens):
                found.append((place, line, tuple(row.tokens), known, store.allocate(len(row.tokens))))
        if not found:
            return
        counts = [len(own) for *_, own in found]
        rows = np.repeat([place for place, *_ in found], counts)
        index = self._tensor([rows, positions(counts), np.concatenate([own for *_, own in found])])
        for (layer, kind), array in self.row_arrays.items():
            row, token, slot = index.to(array.device)
            paged = kind == "keys" and is_paged(array)
            store.write((layer, kind), slot, read_paged(array, row, token) if paged else array[row, :, token])
        for place, line, tokens, known, own in found:
            if self.row_states:
                store.states[int(own[-1])] = {
                    mixer: {key: array[place : place + 1].clone() for key, array in layer.items()}
                    for mixer, layer in self.row_states.items()
                }
            store.keep(line.source, line.tokens + tokens, np.concatenate([known, own]))

    def close_gaps(self) -> None:
        """Move rows and prompts to the first places, where that makes a step smaller."""
        self._close(self.rows, [*self.row_arrays.values(), *self._state_arrays()])
        self._close(self.prompts, [*self.prompt_arrays.values(), *self.source_arrays.values()])

    def _close(self, places: list[Any], arrays: Sequence[Tensor]) -> None:
        size = self._bucket(len(places) - places.count(None))
        moved = [index for index in range(size, len(places)) if places[index] is not None]
        if moved:
            index = self._tensor([moved, _occupy(places, [places[at] for at in moved])])
            for array in arrays:
                source, target = index.to(array.device)
                array[target] = array[source]
        del places[size:]

    def _bucket(self, size: int) -> int:
        # A GPU takes as long for one row as for many, while recording a graph takes as long as many steps.
        return power_of_two(size, _FEWEST_REPLAYED) if self._graphs else bucket(size)

    def hidden(self, cache: KVCache | None) -> Tensor:
        """Feed each row's last token. The result has a hidden state for each place, and some for padding."""
        most = self.capacity
        longest = max(len(row.tokens) for row in self.rows if row)
        shape = Shape(
            min(self._bucket(len(self.rows)), most.rows),
            min(self._bucket(len(self.prompts)), most.prompts),
            min(power_of_two(longest, PAGE), most.new_tokens),
        )
        if shape.new_tokens > self.length:  # a last small growth would copy everything once more
            self._grow(shape.new_tokens if 2 * shape.new_tokens <= most.new_tokens else most.new_tokens)
        run, inputs = partial(self._run, shape, cache), self._inputs(shape)
        return self._graphs.step(shape, run, inputs, self._state_arrays()) if self._graphs else run(inputs)

    def _grow(self, length: int) -> None:
        if self._graphs:
            self._graphs.clear()  # they hold the old arrays' addresses
        for name, like in self.prompt_arrays.items():
            grown = like.new_zeros(self.capacity.rows, like.shape[1], length, like.shape[3])
            if self.length:
                grown[:, :, : self.length] = self.row_arrays[name]
            self.row_arrays[name] = grown
        self.length = length

    def _inputs(self, shape: Shape) -> Tensor:
        """The fields of `StepInputs`, end to end."""
        width, place_of = self.capacity.width, {prompt: place for place, prompt in enumerate(self.prompts)}
        columns = [(0, 1, 1, 0, 0, 0)] * shape.rows
        members, taken = [0] * (shape.prompts * width), [0] * shape.prompts
        for index, row in enumerate(self.rows):
            if row is not None:
                line, place = row.prompt.line, place_of[row.prompt]
                lengths = (len(line.tokens), len(line.source), len(row.tokens) - 1)
                columns[index] = (row.tokens[-1], *lengths, place, taken[place])
                members[place * width + taken[place]] = index
                taken[place] += 1
        return self._tensor(np.concatenate([np.array(columns).T.ravel(), members]))

    def _run(self, shape: Shape, cache: KVCache | None, inputs: Tensor) -> Tensor:
        columns = inputs[: 6 * shape.rows].view(6, -1)
        given = StepInputs(*columns, inputs[6 * shape.rows :])  # type: ignore[call-arg]
        within = StepAttention(shape, given, self.prompt_arrays, self.row_arrays)
        across = StepAttention(shape, given, self.source_arrays, None) if self.source_arrays else None
        reach = self.capacity.prompt_tokens + shape.new_tokens
        return self.layout.step(given.tokens, Plan(within, within.positions, reach, across), self._mix, cache)

    def _mix(self, mixer: int, mix: Mix, row: Tensor) -> Tensor:
        held = {key: array[: row.shape[1]] for key, array in self.row_states[mixer].items()}
        state = dict(held)
        output = mix(row.transpose(0, 1), state)
        for key, array in held.items():
            if state[key] is not array:
                array.copy_(state[key])
        return output.transpose(0, 1)

    def _state_arrays(self) -> list[Tensor]:
        return [array for layer in self.row_states.values() for array in layer.values()]

    def _tensor(self, numbers: Any) -> Tensor:
        return self.layout.runner.tensor(np.asarray(numbers, np.int64))


def _occupy(places: list[Any], items: Sequence[Any]) -> list[int]:
    """Put the items in the first free places, and return those."""
    free = [index for index, item in enumerate(places) if item is None][: len(items)]
    free += range(len(places), len(places) + len(items) - len(free))
    for index, item in zip(free, items, strict=True):
        places[index : index + 1] = [item]
    return free
