"""Caching attention states and results between passes, while the weights do not change."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sayso.model.packing.tree import common_length
from sayso.model.types import Ids, Output

_NO_SLOTS = np.arange(0)
_TENSOR_OVERHEAD = 200  # bytes
State = dict[int, dict[Any, Tensor]]  # what recurrent layers carry past a token, by layer and name


class Footprint(NamedTuple):
    """What a model keeps of a sequence."""

    token: int = 0  # numbers in the keys and values of a token
    source_token: int = 0  # the same for cross-attention
    state_bytes: int = 0


class KeyValues:
    """Attention keys and values, a slot for each token. Sequences with a common prefix share its slots."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[int, str], Tensor] = {}  # each is [capacity, heads, head size]
        self.states: dict[int, State] = {}  # by slot, at the ends of sequences
        self.latest = _NO_SLOTS  # of each node of the last tree
        self._slots: OrderedDict[tuple[Ids, Ids], np.ndarray] = OrderedDict()  # the oldest first
        self._sorted: list[tuple[Ids, Ids]] = []
        self._free = _NO_SLOTS
        self._capacity = 0

    @property
    def token_bytes(self) -> int:
        return sum(array[0].nbytes for array in self.arrays.values())

    @property
    def state_bytes(self) -> int:
        return _bytes(next(iter(self.states.values()), None))

    def find(self, source: Ids, tokens: Ids) -> np.ndarray:
        """The slots of the longest known prefix of `tokens`."""
        at = bisect_left(self._sorted, (source, tokens))
        near = (key for key in self._sorted[max(at - 1, 0) : at + 1] if key[0] == source)
        prefixes = (self._slots[key][: common_length(key[1], tokens)] for key in near)
        return max(prefixes, key=len, default=_NO_SLOTS)

    def with_state(self, slots: np.ndarray) -> np.ndarray:
        """The positions among these slots after which a state is stored."""
        return np.flatnonzero(np.isin(slots, list(self.states))) if self.states else _NO_SLOTS

    def find_whole(self, source: Ids) -> np.ndarray | None:
        """The slots of an encoder's input, or None. Only an equal input can reuse them."""
        return self._slots.get((source, ()))

    def keep(self, source: Ids, tokens: Ids, slots: np.ndarray) -> None:
        key = (source, tokens)
        if key not in self._slots:
            at = bisect_left(self._sorted, key)
            self._sorted.insert(at, key)
            shorter = self._sorted[at - 1]
            if at and shorter == (source, tokens[: len(shorter[1])]):
                del self._slots[shorter], self._sorted[at - 1]
        self._slots[key] = slots
        self._slots.move_to_end(key)

    def allocate(self, count: int) -> np.ndarray:
        if count > len(self._free):
            grown = max(self._capacity + count, self._capacity * 3 // 2)
            self._free = np.concatenate([self._free, np.arange(self._capacity, grown)])
            self._capacity = grown
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def write(self, name: tuple[int, str], slots: Tensor, states: Tensor) -> Tensor:
        """Store [tokens, heads, head size] in the named array, and return all of that array."""
        array = self.arrays.get(name, states[:0])
        if len(array) < self._capacity:
            # An array made under inference_mode could not be written outside it.
            with torch.inference_mode(False):
                grown = torch.empty(
                    self._capacity, *states.shape[1:], dtype=states.dtype, device=states.device
                )
            grown[: len(array)] = array
            array = self.arrays[name] = grown
        return array.index_copy_(0, slots.to(array.device), states[: len(slots)])

    def trim(self, budget: float) -> None:
        """Over the budget, keep only the latest sequences, as many as fill three quarters of it."""
        token_bytes, state_bytes = max(self.token_bytes, 8), self.state_bytes
        if (self._capacity - len(self._free)) * token_bytes + len(self.states) * state_bytes <= budget:
            return
        live, used = np.zeros(self._capacity, bool), 0
        states: dict[int, State] = {}
        for key, slots in reversed(list(self._slots.items())):
            # A next turn continues the last reply or, if its template rewrites that, the last prompt.
            ends = [slot for slot in slots[self.with_state(slots)[-2:]].tolist() if slot not in states]
            used += (len(slots) - int(live[slots].sum())) * token_bytes + len(ends) * state_bytes
            if used > 0.75 * budget:
                del self._slots[key]
            else:
                live[slots] = True
                states |= {slot: self.states[slot] for slot in ends}
        self.states = states
        self._sorted = [key for key in self._sorted if key in self._slots]
        self._free = np.flatnonzero(~live)


class Progress(NamedTuple):
    """The model's own cache after one step of sampling in rows."""

    rows: dict[tuple[Ids, Ids], int]
    mask: Tensor | None  # of the tokens so far, where rows are padded
    argument: str  # its name in the model's forward
    state: Any


class KVCache:
    """Results and attention states within `budget` bytes, and 16-bit weights within `weight_budget`."""

    def __init__(self, budget: float, weight_budget: float = 0) -> None:
        self.budget = budget
        self.weight_budget = weight_budget
        self.clear()

    def clear(self) -> None:
        self.decoder = KeyValues()
        self.sources = KeyValues()  # for cross-attention
        self.progress: Progress | None = None
        self._lowered: dict[Hashable, Tensor] = {}
        self._lowered_bytes = 0
        self._results: OrderedDict[Hashable, tuple[Output, int]] = OrderedDict()
        self._result_bytes = 0

    def lowered(self, owner: Hashable, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """A weight in 16 bits. Converting it takes longer than multiplying a few rows by it."""
        if owner in self._lowered:
            return self._lowered[owner]
        copy = weight.to(dtype)
        if self._lowered_bytes + copy.nbytes <= self.weight_budget:
            self._lowered[owner] = copy
            self._lowered_bytes += copy.nbytes
        return copy

    def result(self, key: Hashable) -> Output | None:
        if key not in self._results:
            return None
        self._results.move_to_end(key)
        return self._results[key][0]

    def keep_result(self, key: Hashable, output: Output) -> None:
        size = _bytes((key, *vars(output).values()))
        self._results[key] = (output, size)
        self._result_bytes += size
        while self._result_bytes > self.budget / 16:
            self._result_bytes -= self._results.popitem(last=False)[1][1]

    def trim(self) -> None:
        # The arrays grow by half at a time, so they may hold that much more than is in use.
        room = self.budget * 15 / 16 / 1.5
        stores = [store for store in (self.decoder, self.sources) if store.token_bytes or store.states]
        for store in stores:
            store.trim(room / len(stores))

    def footprint(self) -> Footprint:
        token, source = (sum(a[0].numel() for a in s.arrays.values()) for s in (self.decoder, self.sources))
        return Footprint(token, source, self.decoder.state_bytes)


def _bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes + _TENSOR_OVERHEAD
    if isinstance(value, dict):
        return _bytes(list(value.values()))
    if not isinstance(value, list | tuple) or not value:
        return 0
    return 8 * len(value) if isinstance(value[0], int) else sum(map(_bytes, value))
