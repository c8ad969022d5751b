"""The ways to lay a tree of tokens out for the model. Each gives the hidden states that are read."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sayso.model import attention
from sayso.model.attention import PLAN, Pattern, Plan
from sayso.model.cache import Cache, KeyValues
from sayso.model.patches import Patch, patched
from sayso.model.records import Ids
from sayso.model.runner import Runner
from sayso.model.tiling import block_tiles, positions, tree_tiles
from sayso.model.tree import Tree

_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn|cross_?att")
# In the last block, what these compute at a position matters only where that position is read.
_FEEDS_NO_KEY = re.compile(r"mlp|attn\.c_proj|self_attn\.(q_proj|o_proj|out_proj|dense)")


class Rows:
    """A row for each sequence, padded on the right. It asks nothing of the model."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.name = "rows"

    def hidden(self, tree: Tree, cache: Cache | None, recompute: bool) -> Tensor:
        leaves = tree.leaves()
        ids, mask = self._padded([tree.lines[i].tokens for i in leaves])
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.runner.anatomy.encoder is not None:
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs["input_ids"], inputs["attention_mask"] = self._padded(
                [tree.lines[i].source for i in leaves]
            )
        with self.runner.running(partial(patched, ()), recompute):
            states = self.runner.decode(**inputs)
        places = np.empty_like(tree.tokens)
        for row, index in enumerate(leaves):
            places[tree.paths[index]] = row * ids.shape[1] + np.arange(len(tree.paths[index]))
        # Prompt tuning puts its own positions in front.
        return take(states[:, -ids.shape[1] :].flatten(0, 1), places[tree.read])

    def _padded(self, rows: Sequence[Ids]) -> tuple[Tensor, Tensor]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return self.runner.tensor(ids), self.runner.tensor(mask).long()


class Packed:
    """All distinct tokens in one row without padding: the decoder's as a tree, an encoder's end to end."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.anatomy = anatomy = runner.anatomy
        self.name = "tree" if anatomy.encoder is None else "shared_encoder"
        named = anatomy.decoder.named_modules()
        self.cross_modules = frozenset(module for name, module in named if _CROSS_ATTENTION.search(name))
        last = [pair for block in anatomy.blocks[-1:] for pair in block.named_modules()]
        self.last_layers = [module for name, module in last if _FEEDS_NO_KEY.fullmatch(name)]
        self.takes_positions = {stack: _takes_positions(stack) for stack in anatomy.stacks}
        self.biased = {
            stack: [m for m in stack.modules() if getattr(m, "has_relative_attention_bias", False)]
            for stack in anatomy.stacks
        }

    @property
    def call_cost(self) -> int:
        """The query-key scores that take as long as one more call of the attention kernel."""
        work = 2**22 if self.runner.device.type == "cpu" else 2**29
        return work // getattr(self.anatomy.config, "hidden_size", 1024)

    def hidden(self, tree: Tree, cache: Cache | None, recompute: bool) -> Tensor:
        fresh = places = np.arange(len(tree.tokens))
        store = None if cache is None else cache.decoder
        if store is not None:
            fresh, places = _place_in_store(tree, store)
        plan = Plan(Pattern(tree_tiles(tree, fresh, places, self.call_cost), store, places[fresh]))
        inputs = self._inputs(self.anatomy.decoder, tree.tokens[fresh], tree.depth[fresh])
        if self.anatomy.encoder is not None:
            sources = _sources(tree, fresh)
            encoded, places_of_sources = self._encode(list(sources), cache, recompute)
            plan = self._with_cross_attention(plan, sources, places_of_sources, cache)
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs["encoder_outputs"] = encoded
        read = np.searchsorted(fresh, tree.read)
        with self._running(self.anatomy.decoder, plan, tree.depth[fresh], recompute, read):
            states = self.runner.decode(**inputs)
        if not plan.within.calls:
            raise NotImplementedError("the model does not use transformers' attention interface")
        if cache is not None:
            for line, path in zip(tree.lines, tree.paths, strict=True):
                cache.decoder.keep(line.source, line.tokens[: line.first + 1], places[path[: line.first + 1]])
            if plan.across is not None:
                for source, slots in zip(sources, places_of_sources[0], strict=True):
                    cache.sources.keep(source, (), slots)
        return take(states.squeeze(0), read)

    def _encode(
        self, sources: list[Ids], cache: Cache | None, recompute: bool
    ) -> tuple[Any, tuple[list[np.ndarray], np.ndarray]]:
        """Encode the sources whose keys are not stored. Also give all sources' places, and the new places."""
        known = [cache and cache.sources.find_whole(source) for source in sources]
        new = [source for source, slots in zip(sources, known, strict=True) if slots is None]
        if not new:
            return self.runner.blank_encoding(), (known, np.arange(0))  # type: ignore[return-value]
        lengths = [len(source) for source in new]
        edges, row = np.cumsum(lengths)[:-1], np.arange(sum(lengths))
        plan = Plan(Pattern(block_tiles(lengths, np.split(row, edges), self.call_cost)))
        inputs = self._inputs(self.anatomy.encoder, np.concatenate(new), positions(lengths))
        with self._running(self.anatomy.encoder, plan, positions(lengths), recompute):
            encoded = self.anatomy.encoder(**inputs)
        written = row if cache is None else cache.sources.allocate(len(row))
        added = iter(np.split(written, edges))
        return encoded, ([next(added) if slots is None else slots for slots in known], written)

    def _with_cross_attention(
        self,
        plan: Plan,
        sources: dict[Ids, int],
        places: tuple[list[np.ndarray], np.ndarray],
        cache: Cache | None,
    ) -> Plan:
        tiles = block_tiles(list(sources.values()), places[0], self.call_cost)
        return Plan(plan.within, Pattern(tiles, cache and cache.sources, places[1]), self.cross_modules)

    def _inputs(self, stack: nn.Module, tokens: np.ndarray, depths: np.ndarray) -> dict[str, Any]:
        ids = self.runner.tensor(tokens[None])
        # Without a mask, transformers would guess from the positions where sequences start.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
        if self.takes_positions[stack]:
            inputs["position_ids"] = self.runner.tensor(depths[None])
        return inputs

    def _running(
        self,
        stack: nn.Module,
        plan: Plan,
        depths: np.ndarray,
        recompute: bool,
        read: np.ndarray | None = None,
    ) -> Any:
        # A recomputed block must do just what it did at first, so it cannot lean on another's work.
        plan.within.share_biases = not recompute
        patches = [
            (config, "_attn_implementation_internal", attention.NAME) for config in self.anatomy.configs
        ]
        patches += self._position_patches(stack, plan, depths)
        sparse = read is not None and len(read) < len(depths) // 2
        skipping = self.last_layers if sparse else []
        return self.runner.running(partial(_planned, plan, patches, skipping, read), recompute)

    def _position_patches(self, stack: nn.Module, plan: Plan, depths: np.ndarray) -> list[Patch]:
        """Make a model that counts along the row use true positions."""
        patches: list[Patch] = []
        for module in self.biased[stack]:
            reach = max(int(tile.key_positions.max()) for tile in plan.within.tiles)
            patches.append((module, "compute_bias", partial(_bias_by_distance, module.compute_bias, reach)))
        table = getattr(stack, "embed_positions", None)
        if isinstance(table, nn.Module) and not self.takes_positions[stack]:
            patches.append(
                (table, "forward", partial(_at_positions, table.forward, self.runner.tensor(depths)))
            )
        return patches


@contextmanager
def _planned(plan: Plan, patches: list[Patch], skipping: list[nn.Module], read: Any) -> Iterator[None]:
    token = PLAN.set(plan)
    try:
        with patched([*patches, *((m, "forward", partial(_only_at, read, m.forward)) for m in skipping)]):
            yield
    finally:
        PLAN.reset(token)


def _only_at(read: np.ndarray, forward: Callable[..., Any], states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a position-wise layer on the positions that are read, and give zeros elsewhere."""
    if args or kwargs or states.dim() != 3:
        return forward(states, *args, **kwargs)
    index = torch.from_numpy(read).to(states.device)
    result = forward(states.index_select(1, index))
    first, *rest = result if isinstance(result, tuple) else (result,)
    spread = first.new_zeros(1, states.shape[1], first.shape[2]).index_copy(1, index.to(first.device), first)
    return (spread, *rest) if isinstance(result, tuple) else spread


def take(values: Tensor, index: np.ndarray) -> Tensor:
    """`values[index]`, with a gradient that is summed in a fixed order."""
    return values.index_select(0, torch.from_numpy(index).to(values.device))


def _takes_positions(stack: nn.Module) -> bool:
    return "position_ids" in inspect.signature(stack.forward).parameters


def _bias_by_distance(compute_bias: Callable[..., Tensor], reach: int, *_: Any, **__: Any) -> Tensor:
    """T5's bias for one query that stands in the middle of its keys."""
    return compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)


def _at_positions(forward: Callable[..., Tensor], depths: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(*args, **{**kwargs, "position_ids": depths})


def _place_in_store(tree: Tree, store: KeyValues) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that must be computed, and every node's slot."""
    slots = np.full(len(tree.tokens), -1)
    for line, path in zip(tree.lines, tree.paths, strict=True):
        known = store.find(line.source, line.tokens[: line.first])
        slots[path[: len(known)]] = known
    slots[tree.read] = -1
    fresh = np.flatnonzero(slots < 0)
    slots[fresh] = store.allocate(len(fresh))
    return fresh, slots


def _sources(tree: Tree, fresh: np.ndarray) -> dict[Ids, int]:
    """The encoder's distinct inputs in the order of the row, and how many of its nodes each has."""
    roots = np.flatnonzero(tree.depth == 0)
    counts = np.diff(np.searchsorted(fresh, [*roots, len(tree.tokens)])).tolist()
    return {tree.lines[tree.order[run]].source: n for run, n in zip(tree.run[roots], counts, strict=True)}
