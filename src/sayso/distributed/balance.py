"""Dividing a batch among ranks, so that the busiest computes as few tokens as possible."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from sayso.model.parallel import Cost
from sayso.model.types import Encoded, Ids

REMEMBERED = 4096  # contexts


class CacheAffinity:
    """Remembers which rank has cached which context."""

    def __init__(self, continues: bool) -> None:
        self._continues = continues  # whether a context is of use to longer ones that start with it
        self._ranks: dict[Ids, int] = {}
        self._sorted: list[Ids] = []

    def clear(self) -> None:
        self._ranks, self._sorted = {}, []

    def find(self, context: Ids) -> tuple[int, int] | None:
        """The rank that holds this context or its beginning, and how many of its tokens."""
        at = bisect_right(self._sorted, context)
        known = self._sorted[at - 1] if at else None
        if known is None or known != (context[: len(known)] if self._continues else context):
            return None
        return self._ranks[known], len(known)

    def remember(self, batch: Sequence[Encoded], shares: Sequence[Sequence[int]]) -> None:
        for rank, share in enumerate(shares):
            for index in share:
                self._ranks.pop(batch[index][0], None)
                self._ranks[batch[index][0]] = rank
        self._ranks = dict(list(self._ranks.items())[-REMEMBERED:])
        self._sorted = sorted(self._ranks)


def divide(
    batch: Sequence[Encoded], ranks: int, cost: Cost, each: int = 0, affinity: CacheAffinity | None = None
) -> list[list[int]]:
    """Each rank's positions in the batch. All ranks compute the same answer, so none is sent.

    Args:
        each: tokens that every context costs besides, such as those that will be generated.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads, rest = [0] * ranks, []
    for index in sorted(range(len(batch)), key=batch.__getitem__):
        cached = affinity.find(batch[index][0]) if affinity else None
        # A context stays with its cache, until computing it afresh elsewhere would be done sooner.
        if cached and loads[cached[0]] - min(loads) <= cached[1]:
            shares[cached[0]].append(index)
            loads[cached[0]] += cost([batch[index]]) - cached[1] + each
        else:
            rest.append(index)
    for share, run in zip(shares, _runs([batch[index] for index in rest], loads, cost, each), strict=True):
        share += rest[run]
    if affinity:
        affinity.remember(batch, shares)
    return [sorted(share) for share in shares]


def _runs(ordered: Sequence[Encoded], loads: Sequence[int], cost: Cost, each: int) -> list[slice]:
    """Give each rank a contiguous slice. In sorted order, contexts that share tokens are neighbours."""
    alone = [cost([item]) for item in ordered]
    added = [0] + [cost(ordered[at - 1 : at + 1]) - alone[at - 1] for at in range(1, len(ordered))]

    def fill(limit: int) -> list[slice]:
        runs, at = [], 0
        for load in loads:
            start = at
            while at < len(ordered) and (load := load + each + (added if at > start else alone)[at]) <= limit:
                at += 1
            runs.append(slice(start, at))
        return runs

    most = max(loads) + sum(alone) + sum(map(abs, added)) + each * len(ordered)
    return fill(bisect_left(range(most), True, key=lambda limit: fill(limit)[-1].stop == len(ordered)))
