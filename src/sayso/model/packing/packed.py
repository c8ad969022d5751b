"""The fast layouts: all distinct tokens in one row, the decoder's as a tree and an encoder's end to end."""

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
from sayso.model.packing.hf_forward import Runner
from sayso.model.packing.kernels import take
from sayso.model.packing.kv_cache import KeyValues, KVCache, State
from sayso.model.packing.model_parts import takes_positions
from sayso.model.packing.patching import Patch, patched
from sayso.model.packing.recurrent import Segments, find_mixers, mixer_forward
from sayso.model.packing.tiling import block_tiles, positions, tree_tiles
from sayso.model.packing.tree import Tree
from sayso.model.types import Ids, Stepwise

_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn|cross_?att")
# In the last block, what these compute at a position matters only where that position is read.
_FEEDS_NO_KEY = re.compile(r"mlp|attn\.c_proj|self_attn\.(q_proj|o_proj|out_proj|dense)")


class Stack:
    """Gives an encoder or a decoder the true position of each token in the row."""

    def __init__(self, runner: Runner, module: nn.Module) -> None:
        self.runner = runner
        self.takes_positions = takes_positions(module)
        self.table = None if self.takes_positions else getattr(module, "embed_positions", None)
        self.biased: list[Any] = [
            m for m in module.modules() if getattr(m, "has_relative_attention_bias", False)
        ]

    def inputs(self, tokens: Tensor, depths: Tensor, prefix: str = "") -> dict[str, Any]:
        # Without a mask, transformers would guess from the positions where sequences start.
        inputs = {
            "input_ids": tokens[None],
            "attention_mask": torch.ones_like(tokens[None], dtype=torch.bool),
        }
        if self.takes_positions:
            inputs["position_ids"] = depths[None]
        return {prefix + name: value for name, value in inputs.items()}

    @contextmanager
    def planned(self, plan: Plan, changes: Callable[[], list[Patch]] = list) -> Iterator[None]:
        configs = self.runner.model_parts.configs
        # set_attn_implementation declines some classes that work, and walks the whole model each time.
        patches: list[Patch] = [
            (config, "_attn_implementation_internal", attention.NAME) for config in configs
        ]
        for module in self.biased:
            bias = partial(_bias_by_distance, module.compute_bias, plan.reach)
            patches.append((module, "compute_bias", bias))
        if self.table is not None:
            at_depths = partial(_at_positions, self.table.forward, plan.positions)
            patches.append((self.table, "forward", at_depths))
        # The module itself would count positions along the row.
        patches += [(module, "attn_temperature_tuning", False) for module in plan.tuned_modules]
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

    def __init__(self, runner: Runner, stepwise: Stepwise) -> None:
        """`stepwise` says whether a `DecodeBatch` can carry sequences from token to token."""
        self.runner = runner
        self.stepwise = stepwise
        model_parts = runner.model_parts
        self.name = "tree" if model_parts.encoder is None else "shared_encoder"
        self.encoder, self.decoder = (Stack(runner, model_parts.stacks[index]) for index in (0, -1))
        named = model_parts.decoder.named_modules()
        self.cross_modules = frozenset(module for name, module in named if _CROSS_ATTENTION.search(name))
        self.tuned_modules = frozenset(
            module
            for module in model_parts.decoder.modules()
            if getattr(module, "attn_temperature_tuning", False) and not module.use_rope
        )
        self.mixers = [mixer for block in model_parts.blocks for mixer in find_mixers(block)]
        last = [
            pair
            for block in model_parts.blocks[-1:]
            if not find_mixers(block)
            for pair in block.named_modules()
        ]
        self.last_layers = [module for name, module in last if _FEEDS_NO_KEY.fullmatch(name)]

    @property
    def call_cost(self) -> int:
        """The query-key scores that take as long as one more call of the attention kernel."""
        work = 2**22 if self.runner.device.type == "cpu" else 2**29
        return work // getattr(self.runner.model_parts.config, "hidden_size", 1024)

    def hidden(self, tree: Tree, cache: KVCache | None, recompute: bool) -> Tensor:
        """The hidden states of the tree's read nodes."""
        store = None if cache is None else cache.decoder
        fresh, places, stored = _place(tree, store, bool(self.mixers))
        depths, read = tree.depth[fresh], np.searchsorted(fresh, tree.read)
        within = Pattern(tree_tiles(tree, fresh, places, self.call_cost), recompute, store, places[fresh])
        encoding = None if self.name == "tree" else self._encoding(_sources(tree, fresh), cache, recompute)
        segments = self._segments(tree, fresh, stored, store is not None) if self.mixers else None

        def changes() -> list[Patch]:
            return self._prune_last_block(read, len(fresh)) + (self._mixing(segments.run) if segments else [])

        tokens, at = self.runner.tensor(np.stack([tree.tokens[fresh], depths]))
        plan = Plan(within, at, int(depths.max()), encoding.across if encoding else None)
        states = self._decode(tokens, plan, encoding and encoding.output, changes, cache, recompute)
        if not within.calls and not self.mixers:
            raise NotImplementedError("it does not use transformers' attention interface")
        if cache is not None:
            _keep(cache, tree, places, encoding)
            if segments:
                cache.decoder.states |= {int(places[fresh[at]]): kept for at, kept in segments.kept.items()}
        return take(states, read)

    def step(self, tokens: Tensor, plan: Plan, mix: Callable[..., Tensor], cache: KVCache | None) -> Tensor:
        """The hidden states of a row with one token of each sequence, whose pasts `plan` and `mix` hold."""
        encoded = self.runner.blank_encoding()
        return self._decode(tokens, plan, encoded, partial(self._mixing, mix), cache, False)

    def _decode(
        self,
        tokens: Tensor,
        plan: Plan,
        encoded: Any,
        changes: Callable[[], list[Patch]],
        cache: KVCache | None,
        recompute: bool,
    ) -> Tensor:
        plan = plan._replace(cross_modules=self.cross_modules, tuned_modules=self.tuned_modules)
        if self.name == "tree":
            inputs = self.decoder.inputs(tokens, plan.positions)
        else:
            inputs = self.decoder.inputs(tokens, plan.positions, "decoder_") | {"encoder_outputs": encoded}
        with self.runner.running(partial(self.decoder.planned, plan, changes), recompute, cache):
            return self.runner.decode(**inputs)[0].squeeze(0)

    def _mixing(self, run: Callable[..., Tensor]) -> list[Patch]:
        return [
            (mixer, "forward", partial(mixer_forward, partial(run, number), mixer, mixer.forward))
            for number, mixer in enumerate(self.mixers)
        ]

    def _segments(self, tree: Tree, fresh: np.ndarray, stored: dict[int, State], caches: bool) -> Segments:
        in_row = np.full(len(tree.tokens) + 1, -1)  # the last entry stands for a root's parent
        in_row[fresh] = np.arange(len(fresh))
        ends = {int(in_row[path[line.first]]) for line, path in zip(tree.lines, tree.paths, strict=True)}
        starts = {int(in_row[node]): state for node, state in stored.items()}
        return Segments(in_row[tree.parents()[fresh]], starts, ends if caches else (), self.runner.device)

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
        tokens, at = self.runner.tensor(np.stack([np.concatenate(sources), positions(lengths)]))
        plan = Plan(Pattern(block_tiles(lengths, blocks, self.call_cost), recompute), at, max(lengths) - 1)
        with self.runner.running(partial(self.encoder.planned, plan), recompute, cache):
            return self.runner.model_parts.stacks[0](**self.encoder.inputs(tokens, at))


def _place(
    tree: Tree, store: KeyValues | None, recurrent: bool
) -> tuple[np.ndarray, np.ndarray, dict[int, State]]:
    """The nodes to compute, each node's place in the row or the store, and the states to go on from."""
    if store is None:
        return np.arange(len(tree.tokens)), np.arange(len(tree.tokens)), {}
    slots, needed, stored = np.full(len(tree.tokens), -1), [tree.read], {}
    for line, path in zip(tree.lines, tree.paths, strict=True):
        known = store.find(line.source, line.tokens[: line.first])
        if recurrent:  # it can go on only from where a state was kept
            known = known[: store.with_state(known).max(initial=-1) + 1]
            needed.append(path[len(known) :])
            if len(known):
                stored[int(path[len(known)])] = store.states[known[-1]]
        slots[path[: len(known)]] = known
    slots[np.concatenate(needed)] = -1
    fresh = np.flatnonzero(slots < 0)
    slots[fresh] = store.allocate(len(fresh))
    return fresh, slots, stored


def _keep(cache: KVCache, tree: Tree, places: np.ndarray, encoding: Encoding | None) -> None:
    """Cache the contexts' keys and values. Candidates are left out, since few passes continue one."""
    cache.decoder.latest = places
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
