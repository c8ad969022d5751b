"""Data parallelism: every rank holds all the weights, and computes a share of each batch."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from sayso.distributed.balance import CacheAffinity, divide
from sayso.distributed.group import Group
from sayso.distributed.pickling import pack_result
from sayso.distributed.tensors import copy_from_main, sum_gradients
from sayso.model.packing.network import Network
from sayso.model.parallel import Cost, Parallel

T = TypeVar("T")


class DataParallel(Parallel):
    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self._affinity: CacheAffinity | None = None

    def split(self, batch: Sequence[Any], cost: Cost, each: int = 0, cached: bool = False) -> list[list[int]]:
        return divide(batch, self.size, cost, each, self._affinity if cached else None)

    def gather(self, own: T) -> list[T]:
        return [pickle.loads(packed) for packed in self.group.gather(pack_result(own))]

    @contextmanager
    def frozen(self, prefixes: bool) -> Iterator[None]:
        outer = self._affinity
        self._affinity = outer or CacheAffinity(prefixes)
        try:
            yield
        finally:
            self._affinity = outer

    def forget(self) -> None:
        if self._affinity is not None:
            self._affinity.clear()

    def reduce_gradients(self, parameters: Sequence[Tensor], count: float) -> None:
        sum_gradients(parameters, self.group)
        super().reduce_gradients(parameters, count)

    def replicate(self, head: nn.Module) -> None:
        copy_from_main([*head.parameters(), *head.buffers()], self.group)

    def reference(self, network: Network) -> tuple[Network, Parallel]:
        return super().reference(network)[0], DataParallel(self.group)
