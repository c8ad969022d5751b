"""Dividing a call among LLM processes, and putting their results together."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from sayso.errors import UsageError

Portion = tuple[int, slice]  # a context, and some of its candidates


def shares(count: int, parts: int) -> list[range]:
    """Contiguous shares, the larger ones first."""
    each, extra = divmod(count, parts)
    edges = [0, *accumulate(each + (part < extra) for part in range(parts))]
    return [range(start, stop) for start, stop in pairwise(edges)]


def servers_of(client: int, clients: int, servers: range) -> list[int]:
    """The ranks that serve an RL process."""
    if clients < len(servers):
        return [servers[index] for index in shares(len(servers), clients)[client]]
    return [
        rank for rank, served in zip(servers, shares(clients, len(servers)), strict=True) if client in served
    ]


def divide(candidate_counts: Sequence[int], workers: int) -> list[list[Portion]]:
    """Each worker's contexts. With fewer of them than workers, a context's candidates are divided."""
    if not 0 < len(candidate_counts) < workers:
        return [[(index, slice(None)) for index in share] for share in shares(len(candidate_counts), workers)]
    return [
        [(index, slice(share.start, share.stop))] if share else []
        for index, group in enumerate(shares(workers, len(candidate_counts)))
        for share in shares(candidate_counts[index], len(group))
    ]


def join_rows(pieces: Sequence[Any], key: str = "") -> Any:
    """One context's result from its pieces, which are tensors of rows, or dicts of them."""
    if isinstance(pieces[0], Mapping):
        return {name: join_rows([piece[name] for piece in pieces], key or name) for name in pieces[0]}
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise UsageError(
            f"The head {key!r} gave one context's rows different shapes, {[list(p.shape) for p in pieces]}. "
            "Rows of several minibatches or processes must agree in all but the first dimension."
        )
    return torch.cat(list(pieces))
