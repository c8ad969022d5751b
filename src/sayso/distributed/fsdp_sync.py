"""Keeping FSDP's collectives matched when the ranks' shares differ.

FSDP needs every rank in every pass. So before each forward or backward pass, the ranks agree on the next
operation. A rank that has no such work runs a dummy pass on a single token.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from sayso.distributed.group import Group
from sayso.distributed.tensors import is_sharded
from sayso.errors import UsageError
from sayso.model.packing.decoding import DecodeBatch
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network
from sayso.model.packing.tree import Tree


class OpKind(IntEnum):
    INFER = 0  # a pass without gradients
    DECODE = 1  # the same without the encoder, whose results are all cached
    TRAIN = 2
    BACKWARD = 3
    FINISH = 4


class NextOp(NamedTuple):
    kind: OpKind
    network: int = 0


class Lockstep:
    """Orders the passes of all sharded networks in a group, since a policy's loss may run its reference."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._numbers = itertools.count()
        self._networks: weakref.WeakValueDictionary[int, Network] = weakref.WeakValueDictionary()
        self._primed: weakref.WeakKeyDictionary[Network, KVCache] = weakref.WeakKeyDictionary()
        self.in_session = self._in_dummy_pass = False
        self._anchors: list[Tensor] = []  # an output of each pass that awaits its backward pass
        self._trained: Network | None = None
        self._used: set[str] = set()  # weights outside the blocks that a loss has reached

    def attach(self, network: Network) -> None:
        self._networks[number := next(self._numbers)] = network
        # Outside FSDP's own hooks.
        network.register_forward_pre_hook(functools.partial(self._before, number), prepend=True)
        network.register_forward_hook(self._after)
        self._primed[network] = KVCache(2**26)
        with self.session(), torch.no_grad():
            self.dummy_forward(network, self._primed[network])

    @contextmanager
    def session(self) -> Iterator[None]:
        """A block in which each rank makes the passes that it needs. It ends when all have finished."""
        if self.in_session:  # a loss that calls a model
            yield
            return
        self.in_session = True
        try:
            with self._group.exchange():
                yield
                self._wait_for(NextOp(OpKind.FINISH))
            self._forget_unused()
        finally:
            self.in_session, self._anchors, self._trained, self._used = False, [], None, set()
            self._reshard()

    def backward(self, total: Tensor | None) -> None:
        """Run backward through the passes since the last call. None stands for a loss without a gradient."""
        self._wait_for(NextOp(OpKind.BACKWARD))
        self._run_backward(total)

    def _wait_for(self, wanted: NextOp) -> None:
        while (agreed := min(self._group.gather(wanted))) != wanted:
            if agreed.kind == OpKind.BACKWARD:
                self._run_backward(None)
                continue
            network = self._networks[agreed.network]
            with torch.set_grad_enabled(agreed.kind == OpKind.TRAIN):
                self.dummy_forward(network, self._primed[network] if agreed.kind == OpKind.DECODE else None)

    def dummy_forward(self, network: Network, cache: KVCache | None) -> None:
        self._in_dummy_pass = True
        try:
            network(Tree([network.line((0,), ())]), len, cache)
        finally:
            self._in_dummy_pass = False
        if cache is not None:
            cache.trim()

    def _before(self, number: int, network: Network, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.in_session:
            raise UsageError("A sharded model runs only through the object that sharded it.")
        tree, read, *rest = arguments
        if not self._in_dummy_pass:
            self._wait_for(NextOp(_kind_of_pass(network, tree, rest[0] if rest else None), number))
        return tree, functools.partial(_anchored, read), *rest

    def _after(self, network: Network, arguments: Any, output: tuple[Any, Tensor]) -> Any:
        result, anchor = output
        if anchor.requires_grad:
            self._anchors.append(anchor)
            self._trained = network
        return result

    def _run_backward(self, total: Tensor | None) -> None:
        """FSDP exchanges the gradients that exist, so each must exist on every rank, if only as zeros."""
        outputs, self._anchors = self._anchors, []
        weights = [torch.zeros_like(anchor) for anchor in outputs]
        if total is not None:
            outputs, weights = [*outputs, total], [*weights, torch.ones_like(total)]
        hooks = []
        for name, parameter in self._outside_blocks():
            parameter.grad = torch.zeros_like(parameter)
            hooks.append(parameter.register_hook(lambda _, name=name: self._used.add(name)))
        torch.autograd.backward(outputs, weights)
        for hook in hooks:
            hook.remove()

    def _outside_blocks(self) -> list[tuple[str, Tensor]]:
        """The trainable weights of the root unit. They are whole between a pass and its backward pass."""
        if self._trained is None:
            return []
        inside = {id(p) for block in self._trained.model_parts.blocks for p in block.parameters()}
        named = self._trained.model.named_parameters()
        return [(name, p) for name, p in named if p.requires_grad and p.dim() and id(p) not in inside]

    def _forget_unused(self) -> None:
        """As in one process, a weight that no loss reached has no gradient, so it is not stepped."""
        if self._trained is not None:
            used = set().union(*self._group.gather(self._used))
            for name, parameter in self._outside_blocks():
                if name not in used and is_sharded(parameter):
                    parameter.grad = None

    def _reshard(self) -> None:
        for network in self._networks.values():
            for unit in (network, *network.model_parts.blocks):
                FSDPModule.reshard(unit)  # type: ignore[arg-type]


@functools.cache
def lockstep_of(group: Group) -> Lockstep:
    return Lockstep(group)


def _kind_of_pass(network: Network, tree: Tree | DecodeBatch, cache: KVCache | None) -> OpKind:
    if torch.is_grad_enabled():
        return OpKind.TRAIN
    if cache is None or network.layout.name != "shared_encoder":
        return OpKind.INFER
    if isinstance(tree, DecodeBatch):
        return OpKind.DECODE
    encoded = all(cache.sources.find_whole(line.source) is not None for line in tree.lines)
    return OpKind.DECODE if encoded else OpKind.INFER


def _anchored(read: Any, hidden: Tensor) -> tuple[Any, Tensor]:
    """Adds an output whose backward pass goes through every block, whatever the loss makes of the rest."""
    leaf = hidden.new_zeros((), requires_grad=True)  # for a model that trains only above its blocks
    return read(hidden), hidden[:1].sum() + leaf
