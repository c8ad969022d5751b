"""Data parallelism over a model's LLM processes: dividing a call, and keeping the replicas equal."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sayso.distributed.failure import LostWorker, broke_exchange
from sayso.distributed.group import Group
from sayso.distributed.tensors import copy_from_main, sum_gradients
from sayso.errors import UsageError

Portion = tuple[int, slice]  # a context, and some of its candidates
_BACKWARD, _DONE = "backward", "done"  # a replica's state in an update; any other text describes an error


def shares(count: int, parts: int) -> list[range]:
    """Cut `range(count)` into `parts` nearly equal ranges, the larger ones first."""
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
    """Concatenate the pieces of one context's result: tensors of rows, or dicts of such tensors."""
    if isinstance(pieces[0], Mapping):
        return {name: join_rows([piece[name] for piece in pieces], key or name) for name in pieces[0]}
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise UsageError(
            f"The head {key!r} gave one context's rows different shapes, {[list(p.shape) for p in pieces]}. "
            "Rows of several minibatches or processes must agree in all but the first dimension."
        )
    return torch.cat(list(pieces))


class Synchronised(nn.Module):
    """An updater's `_llm_module`, in place of Lamorel's DistributedDataParallel.

    After each backward pass it sums the replicas' gradients, each weighted by its share of the contexts.
    """

    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__()
        self.module = module
        self.group = group
        self._weight: float | None = None  # this replica's share of the contexts, during an update
        self._syncs = True
        self._queued = False
        self._fault: Exception | None = None
        self._has_failed = False
        self._make_equal()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = self.module(*args, **kwargs)
        if self.group.size > 1 and self._syncs:
            for leaf in tree_leaves(results):
                if isinstance(leaf, Tensor) and leaf.requires_grad:
                    leaf.register_hook(self._queue_sync)
        return results

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Calls made inside keep their gradients local, until the backward pass of a later call."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    @contextmanager
    def updating(self, weight: float) -> Iterator[None]:
        """Wrap `perform_update`, so that a replica that fails or finishes early leaves no other waiting."""
        self._weight, self._fault, self._queued = weight, None, False
        try:
            yield
        except Exception as error:
            if broke_exchange(error):
                raise
            self._finish(f"{type(error).__name__}: {error}")
            raise
        if fault := self._finish(_DONE):
            raise fault

    def _finish(self, state: str) -> Exception | None:
        self._weight = None
        fault = self._fault or self._compare_states(state)
        # A script may catch the error and go on, with optimisers that have taken different steps.
        self._has_failed |= fault is not None
        if self._has_failed:
            self._make_equal()
        return fault

    def _queue_sync(self, _: Tensor) -> None:
        if self._weight is not None and not self._queued:
            self._queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._sync)

    def _sync(self) -> None:
        """Sum the weighted gradients. The weights add up to one, so earlier passes' sums are unchanged."""
        self._queued = False
        self._fault = self._fault or self._compare_states(_BACKWARD)
        if self._fault:
            raise self._fault
        assert self._weight is not None
        for parameter in self.parameters():
            if parameter.requires_grad and parameter.grad is not None:
                parameter.grad.mul_(self._weight)
        sum_gradients(self.parameters(), self.group)

    def _compare_states(self, state: str) -> Exception | None:
        """Exchange states with the other replicas. Return an error if the update cannot go on."""
        states = self.group.gather(state)
        for replica, other in enumerate(states):
            if other not in (_BACKWARD, _DONE):
                return LostWorker(f"The update failed in replica {replica} of the model: {other}")
        if len(set(states)) > 1:
            return UsageError(
                "The LLM processes made unequal numbers of backward passes: "
                f"replica {states.index(_DONE)} had finished when replica {states.index(_BACKWARD)} made "
                f"another. Pass a number of contexts that divides by the {len(states)} processes, or put all "
                "but the last pass before each step inside `with self._llm_module.no_sync():`."
            )
        return None

    def _make_equal(self) -> None:
        if self.group.size == 1:
            return
        # Buffers that are not saved follow from the config, and their size may differ between replicas.
        saved = self.state_dict(keep_vars=True)
        buffers = [buffer for name, buffer in self.named_buffers() if name in saved]
        copy_from_main([*self.parameters(), *buffers], self.group)
