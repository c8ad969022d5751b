"""How a model's work is shared among ranks. `sayso.distributed` has the versions for several processes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sayso.model.adapters import frozen_copy
from sayso.model.packing.network import Network

T = TypeVar("T")
Cost = Callable[[Sequence[Any]], int]  # the tokens computed for items that run together

_LOCAL = ContextVar("local", default=False)


@contextmanager
def local_calls() -> Iterator[None]:
    """Make each model call compute its whole batch on this rank, instead of dividing it among ranks."""
    token = _LOCAL.set(True)
    try:
        yield
    finally:
        _LOCAL.reset(token)


def calls_are_local() -> bool:
    return _LOCAL.get()


def divide_gradients(parameters: Sequence[Tensor], divisor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None and divisor != 1:
            parameter.grad.div_(divisor)


class Parallel:
    """One process that does all the work. `DataParallel` and `Fsdp` override what differs for several."""

    rank, size = 0, 1
    sharded = False  # whether each pass needs all ranks, so that none can repeat one by itself
    device: torch.device | None = None  # where the model computes, if its weights may lie elsewhere

    def split(self, batch: Sequence[Any], cost: Cost, each: int = 0, cached: bool = False) -> list[list[int]]:
        """Each rank's positions in the batch.

        Args:
            each: tokens that every item costs besides its own, such as those that will be generated.
            cached: prefer the rank that has cached an item's context.
        """
        return [list(range(len(batch)))]

    def gather(self, own: T) -> list[T]:
        """Every rank's object, in order of rank."""
        return [own]

    def session(self, trains: bool = False) -> AbstractContextManager[None]:
        """A block in which each rank works on its own share. `trains` allows gradients in it."""
        return local_calls()

    def frozen(self, prefixes: bool) -> AbstractContextManager[None]:
        """A block in which contexts are cached. `prefixes` says whether longer ones can reuse them."""
        return nullcontext()

    def forget(self) -> None:
        """Forget which rank has cached which context."""

    def for_sampling(self, network: Network) -> Network:
        """The network to sample from: this one, or a whole copy of a sharded one. All ranks must ask."""
        return network

    def backward(self, total: Tensor | None) -> None:
        """Run a microbatch's backward pass. None stands for a loss that has no gradient."""
        if total is not None:
            total.backward()

    def reduce_gradients(self, parameters: Sequence[Tensor], count: float) -> None:
        """Sum the gradients over ranks, and divide them by `count`."""
        divide_gradients(parameters, count)

    def gradient_norm(self, parameters: Sequence[Tensor]) -> float:
        return float(nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]))

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Make an optimiser step the weights as they are held now."""

    def stepping(self) -> AbstractContextManager[None]:
        """The block in which gradients are clipped and the optimiser steps."""
        return nullcontext()

    def replicate(self, head: nn.Module) -> None:
        """Give a new head the same weights on every rank."""

    def reference(self, network: Network) -> tuple[Network, "Parallel"]:
        """A frozen copy of the network without its heads, and the `Parallel` that runs the copy."""
        return network.with_model(frozen_copy(network.model)), Parallel()
