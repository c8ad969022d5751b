"""Attention over many sequences that lie in one row, as an implementation that transformers can call.

The row is cut into tiles. A tile's queries meet only the keys that some of them may see, so masked
blocks cost nothing, and the model's own mask rule and position bias are applied to true positions.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from sayso.model.packing.kv_cache import KeyValues

NAME = "sayso"


class Tile(NamedTuple):
    """Q consecutive queries and the K keys that they need."""

    keys: np.ndarray  # [K] places in the row, or slots of a store
    visible: np.ndarray  # [Q, K] whether the key belongs to the query's sequence
    query_positions: np.ndarray  # [Q]
    key_positions: np.ndarray  # [K]


@dataclass(frozen=True)
class Rule:
    """Stands in for a mask: which positions see which, in a window or chunk, say."""

    allows: Callable[..., Tensor]

    def between(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        zero = query_positions.new_zeros(1, 1)
        return self.allows(zero, zero, query_positions, key_positions)


class Scoring(NamedTuple):
    """How a layer turns products of queries and keys into weights."""

    rule: Rule | None
    bias: Tensor | None  # by distance: [1, heads, 1, 2M - 1], centred on zero
    scale: float
    cap: float | None
    sinks: Tensor | None


class Attends(Protocol):
    """Runs one kind of attention in every layer of a pass: a `Pattern`, or a step of decoding."""

    calls: int  # so far, which numbers the layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[1, heads, row, size] to [1, row, heads, size]."""


class Pattern:
    """How one kind of attention (an encoder's, a decoder's, or across) runs in every layer of a pass."""

    def __init__(
        self,
        tiles: list[Tile],
        recompute: bool,
        store: KeyValues | None = None,
        slots: np.ndarray | None = None,
    ) -> None:
        """With a store, the row's keys and values are written to `slots`, and tiles name slots."""
        self.tiles = tiles
        self.store = store
        keys = np.concatenate([tile.keys for tile in tiles])
        self._indices = [torch.from_numpy(keys), torch.from_numpy(keys[:0] if slots is None else slots)]
        self.in_order = store is None and np.array_equal(keys, np.arange(len(keys)))
        self.query_counts = [len(tile.visible) for tile in tiles]
        self.key_counts = [len(tile.keys) for tile in tiles]
        self.calls = 0
        # A recomputed block must do just what it did at first, so it cannot reuse another block's biases.
        self.share_biases = not recompute
        self._masks: dict[Hashable, list[Tensor | None]] = {}
        self._biased: tuple[Tensor | None, list[Tensor | None]] = (None, [])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        tiles = zip(
            query.split(self.query_counts, dim=2),
            self.split_keys(key, "keys"),
            self.split_keys(value, "values"),
            self.masks(scoring.rule, scoring.bias, query),
            strict=True,
        )
        outputs = [_attend(q, k, v, mask, *scoring[2:]).transpose(1, 2) for q, k, v, mask in tiles]
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()

    def split_keys(self, states: Tensor, name: str) -> list[Tensor]:
        """[1, heads, row, size] to [1, heads, K, size] for each tile."""
        # They stay on the device, since each upload would wait for all the layers before it.
        keys, slots = self._indices = [index.to(states.device) for index in self._indices]
        flat = states.squeeze(0).transpose(0, 1)
        if self.store is not None:
            flat = self.store.write((self.calls, name), slots, flat)
        if not self.in_order:
            flat = flat.index_select(0, keys)
        return [part.transpose(0, 1).unsqueeze(0) for part in flat.split(self.key_counts)]

    def masks(self, rule: Rule | None, by_distance: Tensor | None, like: Tensor) -> list[Tensor | None]:
        """What each tile adds to its scores."""
        key = (rule, like.device, like.dtype)
        if key not in self._masks:
            self._masks[key] = [_mask(tile, rule, like) for tile in self.tiles]
        masks = self._masks[key]
        if by_distance is None:
            return masks
        if self._biased[0] is not by_distance or not self.share_biases:
            table = by_distance.flatten(0, 2).to(like)
            self._biased = by_distance, [_bias(t, table, m) for t, m in zip(self.tiles, masks, strict=True)]
        return self._biased[1]


class Plan(NamedTuple):
    """The patterns of the stack that is running."""

    within: Attends
    positions: Tensor  # [row]
    reach: int  # no position is higher
    across: Attends | None = None
    cross_modules: frozenset[nn.Module] = frozenset()
    tuned_modules: frozenset[nn.Module] = frozenset()  # their queries are scaled by position


PLAN: ContextVar[Plan] = ContextVar("plan")


def _mask(tile: Tile, rule: Rule | None, like: Tensor) -> Tensor | None:
    visible = torch.from_numpy(tile.visible)
    if rule is not None:
        queries, keys = (torch.from_numpy(p).to(like.device) for p in tile[2:])
        visible = visible.to(like.device) & rule.between(queries[:, None], keys[None, :])
    if visible.is_cpu and visible.all():  # asking a GPU would wait for it
        return None
    return torch.where(visible.to(like.device), like.new_zeros(()), -torch.inf)[None, None]


def _bias(tile: Tile, table: Tensor, mask: Tensor | None) -> Tensor:
    distances = tile.key_positions[None, :] - tile.query_positions[:, None] + table.shape[1] // 2
    distances = distances.clip(0, table.shape[1] - 1)  # only keys that are masked lie further off
    bias = table.index_select(1, torch.from_numpy(distances.ravel()).to(table.device))
    bias = bias.view(1, -1, *distances.shape)
    return bias if mask is None else bias + mask


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    groups = query.shape[1] // key.shape[1]
    fused = cap is None and sinks is None and not (mask is not None and mask.requires_grad)
    # CUDA's memory-efficient kernel takes a mask, but not grouped queries.
    if groups > 1 and not (fused and query.is_cpu):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if fused:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=groups > 1)
    if not query.is_cpu:
        # Computed again in the backward pass, since a softmax for every tile and layer would fill the GPU.
        inputs = (query, key, value, mask, scale, cap, sinks)
        return checkpoint(_unfused, *inputs, use_reentrant=False, preserve_rng_state=False)
    # In bfloat16, a CPU would compile a kernel for each tile's shape.
    with torch.autocast("cpu", enabled=False):
        return _unfused(query.float(), key.float(), value.float(), mask, scale, cap, sinks).to(value.dtype)


def _unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scores = (query if scale == 1 else query * scale) @ key.transpose(2, 3)
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    if mask is not None:
        scores = scores + mask
    if sinks is None:
        return scores.softmax(-1).to(value.dtype) @ value
    sinks = sinks.view(1, -1, 1, 1).expand(-1, -1, scores.shape[2], -1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(value.dtype) @ value


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    plan = PLAN.get()
    pattern, rule = plan.within, attention_mask
    if plan.across is not None and module in plan.cross_modules:
        pattern, rule, position_bias = plan.across, None, None
    if not isinstance(rule, Rule | None):
        raise NotImplementedError("it builds its own attention mask")
    pattern.calls += 1
    if module in plan.tuned_modules:
        query = query * _temperatures(module, plan.positions.to(query.device))[:, None]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(rule, position_bias, scale, softcap, s_aux)
    return pattern.attend(query.to(value.dtype), key.to(value.dtype), value, scoring), None


def _temperatures(module: Any, positions: Tensor) -> Tensor:
    """Llama 4's factors for the queries of layers without RoPE."""
    return 1 + module.attn_scale * ((positions + 1) // module.floor_scale).float().log1p()


def _rule(mask_function: Callable[..., Tensor], **_: Any) -> Rule:
    return Rule(mask_function)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _rule)
