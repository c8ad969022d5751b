"""The fast layouts: all distinct tokens in one row, the decoder's as a tree and an encoder's end to end."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sayso.model.packing import attention
from sayso.model.packing.attention import PLAN, Pattern, Plan
from sayso.model.packing.hf_forward import Patch, Runner, patched
from sayso.model.packing.kernels import take
from sayso.model.packing.kv_cache import KeyValues, KVCache
from sayso.model.packing.tiling import block_tiles, positions, tree_tiles
from sayso.model.packing.tree import Tree
from sayso.model.types import Ids

_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn|cross_?att")
# In the last block, what these compute at a position matters only where that position is read.
_FEEDS_NO_KEY = re.compile(r"mlp|attn\.c_proj|self_attn\.(q_proj|o_proj|out_proj|dense)")


class Stack:
    """Gives an encoder or a decoder the true position of each token in the row."""

    def __init__(self, runner: Runner, module: nn.Module) -> None:
        self.runner = runner
        self.takes_positions = "position_ids" in inspect.signature(module.forward).parameters
        self.table = None if self.takes_positions else getattr(module, "embed_positions", None)
        self.biased: list[Any] = [
            m for m in module.modules() if getattr(m, "has_relative_attention_bias", False)
        ]

    def inputs(self, tokens: np.ndarray, depths: np.ndarray, prefix: str = "") -> dict[str, Any]:
        ids = self.runner.tensor(tokens[None])
        # Without a mask, transformers would guess from the positions where sequences start.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        if self.takes_positions:
            inputs["position_ids"] = self.runner.tensor(depths[None])
        return {prefix + name: value for name, value in inputs.items()}

    @contextmanager
    def planned(
        self, plan: Plan, depths: np.ndarray, changes: Callable[[], list[Patch]] = list
    ) -> Iterator[None]:
        configs = self.runner.model_parts.configs
        # set_attn_implementation declines some classes that work, and walks the whole model each time.
        patches: list[Patch] = [
            (config, "_attn_implementation_internal", attention.NAME) for config in configs
        ]
        for module in self.biased:
            bias = partial(_bias_by_distance, module.compute_bias, int(depths.max()))
            patches.append((module, "compute_bias", bias))
        if self.table is not None:
            at_depths = partial(_at_positions, self.table.forward, self.runner.tensor(depths))
            patches.append((self.table, "forward", at_depths))
        token = PLAN.set(plan)
        try:
            with patched(patches + changes()):
                yield
        finally:
            PLAN.reset(token)


class Encoding(NamedTuple):
    """What the decoder's row needs from the encoder."""

    output: Any  # for the sources that were not stored
    across: Pattern
    slots: dict[Ids, np.ndarray]  # where each source's keys are


class Packed:
    """Runs a tree as one row, without padding, computing each distinct token once."""

    stepwise = False

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        model_parts = runner.model_parts
        self.name = "tree" if model_parts.encoder is None else "shared_encoder"
        self.encoder, self.decoder = (Stack(runner, model_parts.stacks[index]) for index in (0, -1))
        named = model_parts.decoder.named_modules()
        self.cross_modules = frozenset(module for name, module in named if _CROSS_ATTENTION.search(name))
        last = [pair for block in model_parts.blocks[-1:] for pair in block.named_modules()]
        self.last_layers = [module for name, module in last if _FEEDS_NO_KEY.fullmatch(name)]

    @property
    def call_cost(self) -> int:
        """The query-key scores that take as long as one more call of the attention kernel."""
        work = 2**22 if self.runner.device.type == "cpu" else 2**29
        return work // getattr(self.runner.model_parts.config, "hidden_size", 1024)

    def hidden(self, tree: Tree, cache: KVCache | None, recompute: bool) -> Tensor:
        """The hidden states of the tree's read nodes."""
        store = None if cache is None else cache.decoder
        fresh, places = _place(tree, store)
        depths, read = tree.depth[fresh], np.searchsorted(fresh, tree.read)
        within = Pattern(tree_tiles(tree, fresh, places, self.call_cost), recompute, store, places[fresh])
        if self.name == "tree":
            encoding, plan = None, Plan(within)
            inputs = self.decoder.inputs(tree.tokens[fresh], depths)
        else:
            encoding = self._encoding(_sources(tree, fresh), cache, recompute)
            plan = Plan(within, encoding.across, self.cross_modules)
            inputs = self.decoder.inputs(tree.tokens[fresh], depths, "decoder_")
            inputs["encoder_outputs"] = encoding.output
        setting = partial(
            self.decoder.planned, plan, depths, partial(self._prune_last_block, read, len(fresh))
        )
        with self.runner.running(setting, recompute, cache):
            states = self.runner.decode(**inputs)[0]
        if not within.calls:
            raise NotImplementedError("it does not use transformers' attention interface")
        if cache is not None:
            _keep(cache, tree, places, encoding)
        return take(states.squeeze(0), read)

    def _prune_last_block(self, read: np.ndarray, length: int) -> list[Patch]:
        """Patches that run the last block's position-wise layers only where a position is read."""
        layers: list[Any] = self.last_layers if 2 * len(read) < length else []
        return [(layer, "forward", partial(_only_at, read, layer.forward)) for layer in layers]

    def _encoding(self, sources: dict[Ids, int], cache: KVCache | None, recompute: bool) -> Encoding:
        store = None if cache is None else cache.sources
        slots: dict[Ids, Any] = {source: store and store.find_whole(source) for source in sources}
        new = [source for source in sources if slots[source] is None]
        edges = np.cumsum([0, *map(len, new)])
        written = np.arange(edges[-1]) if store is None else store.allocate(edges[-1])
        slots |= zip(new, np.split(written, edges[1:-1]), strict=False)
        output = self._encode(new, cache, recompute) if new else self.runner.blank_encoding()
        tiles = block_tiles(list(sources.values()), list(slots.values()), self.call_cost)
        return Encoding(output, Pattern(tiles, recompute, store, written), slots)

    def _encode(self, sources: Sequence[Ids], cache: KVCache | None, recompute: bool) -> Any:
        lengths = [len(source) for source in sources]
        blocks = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        plan, depths = (
            Plan(Pattern(block_tiles(lengths, blocks, self.call_cost), recompute)),
            positions(lengths),
        )
        with self.runner.running(partial(self.encoder.planned, plan, depths), recompute, cache):
            return self.runner.model_parts.stacks[0](**self.encoder.inputs(np.concatenate(sources), depths))


def _place(tree: Tree, store: KeyValues | None) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that must be computed, and where every node's key is: in the row, or in the store."""
    if store is None:
        return (np.arange(len(tree.tokens)),) * 2
    slots = np.full(len(tree.tokens), -1)
    for line, path in zip(tree.lines, tree.paths, strict=True):
        known = store.find(line.source, line.tokens[: line.first])
        slots[path[: len(known)]] = known
    slots[tree.read] = -1
    fresh = np.flatnonzero(slots < 0)
    slots[fresh] = store.allocate(len(fresh))
    return fresh, slots


def _keep(cache: KVCache, tree: Tree, places: np.ndarray, encoding: Encoding | None) -> None:
    """Cache the contexts' keys and values. Candidates are left out, since few passes continue one."""
    for line, path in zip(tree.lines, tree.paths, strict=True):
        cache.decoder.keep(line.source, line.tokens[: line.first + 1], places[path[: line.first + 1]])
    for source, slots in encoding.slots.items() if encoding else ():
        cache.sources.keep(source, (), slots)


def _sources(tree: Tree, fresh: np.ndarray) -> dict[Ids, int]:
    """The encoder's distinct inputs in the order of the row, and how many of its nodes each has."""
    roots = np.flatnonzero(tree.depth == 0)
    counts = np.diff(np.searchsorted(fresh, [*roots, len(tree.tokens)])).tolist()
    return {tree.lines[tree.order[run]].source: n for run, n in zip(tree.run[roots], counts, strict=True)}


def _only_at(read: np.ndarray, forward: Callable[..., Any], states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a position-wise layer on the positions that are read, and give zeros elsewhere."""
    if args or kwargs or states.dim() != 3:
        return forward(states, *args, **kwargs)
    index = torch.from_numpy(read).to(states.device)
    result = forward(states.index_select(1, index))
    first, *rest = result if isinstance(result, tuple) else (result,)
    full = first.new_zeros(1, states.shape[1], first.shape[2]).index_copy(1, index.to(first.device), first)
    return (full, *rest) if isinstance(result, tuple) else full


def _bias_by_distance(compute_bias: Callable[..., Tensor], reach: int, *_: Any, **__: Any) -> Tensor:
    """T5's bias for one query that stands in the middle of its keys."""
    return compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)


def _at_positions(forward: Callable[..., Tensor], depths: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **{**kwargs, "position_ids": depths})
