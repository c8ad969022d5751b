"""Cutting a batch into parts of a bounded number of distinct tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sayso.model.packing.tree import common_length
from sayso.model.types import Encoded, Ids


class Job(NamedTuple):
    """What a context and its candidates cost."""

    place: int
    context: Ids
    own: int  # the tokens that the candidates add
    longest: int  # the longest sequence


def token_cost(batch: Sequence[Encoded], layout: str) -> int:
    """About how many tokens the model computes for a batch."""
    return _cost(_jobs(batch, layout), (), layout)


def cut(batch: Sequence[Encoded], layout: str, budget: int) -> list[list[int]]:
    """Positions in the batch, in parts of at most `budget` tokens.

    Contexts on one path stay together. Where they pass the budget they run alone, and are cut
    only once they hold a budget's worth of tokens beside their longest sequence.
    """
    parts: list[list[int]] = []
    room, previous = 0, ()  # type: tuple[int, Ids]
    for family in _families(_jobs(batch, layout), layout):
        limit = budget + max(job.longest for job in family)
        if (cost := _cost(family, previous, layout)) <= room:
            parts[-1] += [job.place for job in family]
            room -= cost
        else:
            pieces = list(_pieces(family, layout, limit))
            parts += [[job.place for job in piece] for piece in pieces]
            room = budget - _cost(pieces[-1], (), layout)
        previous = family[-1].context
    return parts


def cut_groups(groups: Sequence[Sequence[Encoded]], layout: str, budget: int) -> list[list[int]]:
    """Positions of groups, in parts of at most `budget` tokens. A group that is larger is a part alone."""
    parts: list[list[int]] = []
    room, previous, previous_cost = 0, (), 0  # type: tuple[int, Sequence[Encoded], int]
    for index in sorted(range(len(groups)), key=lambda i: min(groups[i])):
        cost = token_cost(groups[index], layout)
        added = token_cost([*previous, *groups[index]], layout) - previous_cost
        if parts and added <= room:
            parts[-1].append(index)
            room -= added
        else:
            parts.append([index])
            room = budget - cost
        previous, previous_cost = groups[index], cost
    return parts


def cut_padded(pairs: Sequence[tuple[Ids, Ids]], part: Sequence[int], limit: int) -> list[list[int]]:
    """Cut a part's rows into pieces of at most `limit` padded tokens, so that a long row pads few others."""
    pieces: list[list[int]] = [[]]
    rows: set[tuple[Ids, Ids]] = set()
    for length, index in sorted((sum(map(len, pairs[index])), index) for index in part):
        rows.add(pairs[index])
        if len(rows) > 1 and len(rows) * length > limit:
            pieces.append([])
            rows = {pairs[index]}
        pieces[-1].append(index)
    return pieces


def _jobs(batch: Sequence[Encoded], layout: str) -> list[Job]:
    """The batch's jobs, sorted so that neighbours share tokens or, in rows, have a similar length."""
    jobs = []
    before: Encoded = ((), ((),))
    for index in sorted(range(len(batch)), key=lambda i: (layout != "tree" and len(batch[i][0]), batch[i])):
        context, candidates = batch[index]
        longest = len(context) + max(map(len, candidates), default=0)
        if layout == "rows":
            own = longest * max(len(candidates), 1) * (batch[index] != before)
        else:
            own = _distinct_tokens(candidates, before[1] if before[0] == context else ())
        jobs.append(Job(index, context, own, longest))
        before = batch[index]
    return jobs


def _distinct_tokens(candidates: Sequence[Ids], counted: Sequence[Ids]) -> int:
    if candidates == counted:
        return 0
    ordered = sorted(candidates)
    neighbours = zip([max(counted, default=()), *ordered], ordered, strict=False)
    return sum(len(b) - common_length(a, b) for a, b in neighbours)


def _shared(a: Ids, b: Ids, layout: str) -> int:
    """The tokens of context `b` that cost nothing beside context `a`."""
    if layout == "tree":
        return common_length(a, b)
    return len(b) if a == b else 0


def _cost(jobs: Sequence[Job], previous: Ids, layout: str) -> int:
    total = 0
    for job in jobs:
        total += job.own
        if layout != "rows":
            total += len(job.context) - _shared(previous, job.context, layout)
        previous = job.context
    return total


def _families(jobs: Sequence[Job], layout: str) -> list[list[Job]]:
    """Group each context with those that repeat or continue it."""
    families: list[list[Job]] = []
    for job in jobs:
        if families and _shared(root := families[-1][0].context, job.context, layout) == len(root):
            families[-1].append(job)
        else:
            families.append([job])
    return families


def _pieces(family: Sequence[Job], layout: str, limit: int) -> Iterator[list[Job]]:
    piece, size = [family[0]], _cost(family[:1], (), layout)
    for job in family[1:]:
        added = _cost([job], piece[-1].context, layout)
        size += added
        if added and size > limit:
            yield piece
            piece, size = [], _cost([job], (), layout)
        piece.append(job)
    yield piece
