"""Choosing the tiles of a row: few enough to keep calls cheap, small enough to skip what is masked."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from sayso.model.packing.attention import Tile
from sayso.model.packing.tree import Tree

_COPY_COST = 16  # gathering one key costs about as much as this many scores
_LONG_RUN = 384


def tree_tiles(tree: Tree, fresh: np.ndarray, places: np.ndarray, call_cost: int) -> list[Tile]:
    """Tiles in which each node sees its ancestors and itself.

    Args:
        fresh: the nodes in the row, ascending. The others are in a store already.
        places: for each node, where its key is.
        call_cost: what one more tile costs, in query-key scores.
    """
    last_runs = tree.last_runs()
    edges = np.searchsorted(fresh, tree.starts)
    runs = zip(np.diff(edges).tolist(), np.diff(tree.starts).tolist(), tree.shared, strict=True)
    tiles = []
    for first, last in pairwise(_merge(runs, call_cost)):
        for queries in _chop(fresh[edges[first] : edges[last]], tree.depth):
            # Depth-first order puts all ancestors of these nodes among them, or above the first.
            keys = np.concatenate([tree.ancestors(queries[0]), np.arange(queries[0], queries[-1] + 1)])
            visible = (keys <= queries[:, None]) & (tree.run[queries][:, None] <= last_runs[keys])
            tiles.append(Tile(places[keys], visible, tree.depth[queries], tree.depth[keys]))
    return tiles


def block_tiles(query_counts: Sequence[int], places: Sequence[np.ndarray], call_cost: int) -> list[Tile]:
    """Tiles in which each block of queries sees all of its own block of keys, which lie at `places`."""
    runs = ((count, len(keys), 0) for count, keys in zip(query_counts, places, strict=True))
    tiles = []
    for first, last in pairwise(_merge(runs, call_cost)):
        queries, keys = query_counts[first:last], [len(block) for block in places[first:last]]
        blocks = np.arange(last - first)
        visible = blocks.repeat(queries)[:, None] == blocks.repeat(keys)
        tiles.append(Tile(np.concatenate(places[first:last]), visible, positions(queries), positions(keys)))
    return tiles


def positions(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """0, 1, 2... for each of the sequences that lie end to end."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)


def power_of_two(size: int, least: int = 1) -> int:
    """The next power of two that holds `size`."""
    return max(1 << (size - 1).bit_length(), least)


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16... that holds `size`."""
    power = power_of_two(size)
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _merge(runs: Iterable[tuple[int, int, int]], call_cost: int) -> list[int]:
    """Where tiles start and end, given each run's queries, own keys and keys shared with the run before."""
    edges, queries, keys, waste = [0], 0, 0, 0
    for index, (new_queries, new_keys, shared) in enumerate(runs):
        waste += queries * new_keys + new_queries * max(keys - shared, 0)
        if not queries or waste > call_cost + _COPY_COST * shared:
            edges += [index] if queries else []
            queries, keys, waste = 0, shared, 0
        queries, keys = queries + new_queries, keys + new_keys
    return [*edges, index + 1]


def _chop(queries: np.ndarray, depth: np.ndarray) -> Iterator[np.ndarray]:
    """Cut a long run, whose early queries need no late keys. Deeper tiles copy more, so they grow."""
    while len(queries):
        size = max(_LONG_RUN, depth[queries[0]] // 2)
        size = len(queries) if len(queries) < 1.5 * size else size
        yield queries[:size]
        queries = queries[size:]
