"""Token sequences merged into a prefix tree, so that each distinct token is one node."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from sayso.model.types import Ids


class Line(NamedTuple):
    """One sequence that the decoder is fed."""

    source: Ids  # the encoder's input; lines share tokens only if they share this
    tokens: Ids
    first: int  # hidden states are read from this position on


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest prefix that both have."""
    size = min(len(a), len(b))
    if a[:size] == b[:size]:
        return size
    return bisect_left(range(1, size), True, key=lambda end: a[:end] != b[:end])


class Tree:
    """Nodes are numbered depth first, so a node's ancestors come before it and its subtree right after.

    Taken in sorted order, each line adds a run of nodes: those that no earlier line has.
    """

    def __init__(self, lines: Sequence[Line]) -> None:
        self.lines = lines
        self.order = sorted(range(len(lines)), key=lines.__getitem__)  # run -> line
        self.paths: list[np.ndarray] = [np.arange(0)] * len(lines)  # line -> its nodes
        self.shared: list[int] = []  # run -> the depth at which it starts
        self.starts = [0]  # run -> its first node, and lastly the number of nodes
        self._add_runs()
        sizes = np.diff(self.starts)
        runs = (lines[i].tokens[shared:] for i, shared in zip(self.order, self.shared, strict=True))
        self.tokens = np.fromiter(chain.from_iterable(runs), np.int64, self.starts[-1])
        self.run = np.repeat(np.arange(len(lines)), sizes)
        self.depth = np.arange(len(self.tokens)) + np.repeat(
            np.subtract(self.shared, self.starts[:-1]), sizes
        )
        wanted = [path[line.first :] for path, line in zip(self.paths, lines, strict=True)]
        # The distinct nodes that are read, and which of them each position of each line reads.
        self.read, self.rows = np.unique(np.concatenate(wanted), return_inverse=True)

    def _add_runs(self) -> None:
        previous, path = Line((), (), 0), np.arange(0)
        for index in self.order:
            line = self.lines[index]
            shared = common_length(previous.tokens, line.tokens) if previous.source == line.source else 0
            end = self.starts[-1] + len(line.tokens) - shared
            path = np.concatenate([path[:shared], np.arange(self.starts[-1], end)])
            self.paths[index], previous = path, line
            self.shared.append(shared)
            self.starts.append(end)

    def ancestors(self, node: int) -> np.ndarray:
        return self.paths[self.order[self.run[node]]][: self.depth[node]]

    def parents(self) -> np.ndarray:
        """Each node's parent, or -1."""
        parents = np.arange(len(self.tokens)) - 1
        for index, shared in zip(self.order, self.shared, strict=True):
            if shared < len(path := self.paths[index]):
                parents[path[shared]] = path[shared - 1] if shared else -1
        return parents

    def last_runs(self) -> np.ndarray:
        """For each node, the last run below it."""
        last = np.empty_like(self.run)
        for run, index in enumerate(self.order):
            last[self.paths[index]] = run
        return last

    def leaves(self) -> list[int]:
        """The lines that no other line continues or repeats."""
        following = [*self.shared[1:], 0]
        return [i for i, kept in zip(self.order, following, strict=True) if kept < len(self.paths[i])]
