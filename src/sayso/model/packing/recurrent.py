"""Convolution, linear-attention and state-space layers over a prefix tree.

Such a layer, a mixer, carries a state from token to token, so no mask can keep a row's sequences apart.
The tree is cut into segments without branches, and each starts from a copy of its parent's last state.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sayso.model.packing.kv_cache import State
from sayso.model.packing.patching import patched
from sayso.model.packing.tiling import bucket, power_of_two

LayerState = dict[tuple[str, int], Tensor]  # by kind and number; each is [rows, ...]
Mix = Callable[[Tensor, LayerState], Tensor]  # runs [rows, tokens, size] on from a state, and updates that


def find_mixers(stack: nn.Module) -> list[nn.Module]:
    """The innermost modules that take a cache and hold a convolution."""
    inner = [mixer for child in stack.children() for mixer in find_mixers(child)]
    if inner or not any(isinstance(module, nn.Conv1d) for module in stack.modules()):
        return inner
    return [stack] if "cache" in inspect.signature(stack.forward).parameters else []


def mixer_forward(
    run: Callable[[Mix, Tensor], Tensor], mixer: Any, forward: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Stands in for a mixer's forward, and lets `run` choose its rows and their states."""
    (row,) = args or (kwargs.pop("hidden_states"),)
    kwargs = {name: None if name.endswith("mask") else value for name, value in kwargs.items()}

    def mix(inputs: Tensor, state: LayerState) -> Tensor:
        # Mamba2 pads every segment to a whole chunk, though any chunk size gives the same result.
        enough = power_of_two(inputs.shape[1], 16)
        with patched([(mixer, "chunk_size", enough)] if getattr(mixer, "chunk_size", 0) > enough else []):
            return forward(inputs, **kwargs | {"cache": _MixerCache(state)})

    return run(mix, row)


class _MixerCache:
    """What a mixer asks of transformers' cache. It replaces states, so that gradients flow through them."""

    def __init__(self, state: LayerState) -> None:
        self.state = state

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self.state)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        before = self.get_conv_state(layer_idx, state_idx)
        if before is None:
            before = inputs.new_zeros(*inputs.shape[:-1], max(conv_kernel_size - inputs.shape[-1], 0))
        whole = torch.cat([before, inputs], -1)
        self.state["conv", state_idx] = whole[..., -conv_kernel_size:]
        return whole

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.state["recurrent", state_idx] = state
        return state

    def increase_count(self, *_: Any) -> None:
        pass

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


class _Segment(NamedTuple):
    places: list[int]  # in the row
    start: int | State | None  # the place whose state it continues, a stored state, or nothing
    level: float  # segments of one level wait for no other of that level; leaves come last


class Segments:
    """Runs each mixer over a row that holds a tree, with segments of one length as one batch."""

    def __init__(
        self, parents: np.ndarray, stored: Mapping[int, State], keep: Collection[int], device: torch.device
    ) -> None:
        """Plan the batches.

        Args:
            parents: for each place in the row, its parent's place, or -1 if that is not in the row.
            stored: the states that some places without a parent continue.
            keep: the places after which the state is wanted, in `self.kept`.
        """
        self.kept: dict[int, State] = {place: {} for place in keep}
        # The kernels that advance a state by a single token have no backward pass.
        shortest = 2 if torch.is_grad_enabled() else 1
        batches = defaultdict(list)
        for segment in _cut(parents, stored, keep, shortest):
            # A leaf's last state is not needed, so it can be padded.
            length = bucket(len(segment.places)) if segment.level == math.inf else len(segment.places)
            batches[segment.level, segment.start is None, max(length, shortest)].append(segment)
        self._batches = [batches[key] for key in sorted(batches)]
        self._sizes: list[int] = []
        fed: list[int] = []
        for batch in self._batches:
            length = max(shortest, *(len(segment.places) for segment in batch))
            self._sizes.append(len(batch) * length)
            for segment in batch:
                fed += segment.places + segment.places[-1:] * (length - len(segment.places))
        self._fed = torch.tensor(fed, device=device)
        self._back = torch.from_numpy(np.unique(fed, return_index=True)[1]).to(device)

    def run(self, mixer: int, mix: Mix, row: Tensor) -> Tensor:
        after: dict[int, LayerState] = {}
        outputs = []
        parts = row[0].index_select(0, self._fed.to(row.device)).split(self._sizes)
        for batch, inputs in zip(self._batches, parts, strict=True):
            starts = [segment.start for segment in batch if segment.start is not None]
            before = [after[start] if isinstance(start, int) else start[mixer] for start in starts]
            state = {key: torch.cat([each[key] for each in before]) for key in (before[0] if before else ())}
            outputs.append(mix(inputs.unflatten(0, (len(batch), -1)), state).flatten(0, 1))
            if batch[0].level < math.inf:
                rows = {key: values.split(1) for key, values in state.items()}
                for index, segment in enumerate(batch):
                    after[segment.places[-1]] = {key: values[index] for key, values in rows.items()}
        for place, kept in self.kept.items():
            kept[mixer] = {key: values.clone() for key, values in after[place].items()}
        return torch.cat(outputs).index_select(0, self._back.to(row.device))[None]


def _cut(
    parents: np.ndarray, stored: Mapping[int, State], keep: Collection[int], shortest: int
) -> list[_Segment]:
    """The row's segments. One that is shorter than `shortest` runs as the start of each of its children."""
    children = np.bincount(parents[parents >= 0], minlength=len(parents))
    ends = children != 1
    ends[:-1] |= parents[1:] != np.arange(len(parents) - 1)
    ends[list(keep)] = True
    segments, first = [], 0
    continued: dict[int, _Segment] = {}  # by place, what its children start with
    for last in np.flatnonzero(ends).tolist():
        head = continued.get(int(parents[first])) or _Segment([], stored.get(first), 0)
        segment = head._replace(places=[*head.places, *range(first, last + 1)])
        if not children[last] and last not in keep:
            segments.append(segment._replace(level=math.inf))
        elif len(segment.places) < shortest:
            continued[last] = segment
        else:
            segments.append(segment)
            continued[last] = _Segment([], last, segment.level + 1)
        first = last + 1
    return segments
