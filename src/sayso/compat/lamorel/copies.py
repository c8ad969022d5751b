"""What an updater sees as `_llm_module`: one model's copies, kept equal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sayso.distributed.failure import LostWorker, broke_exchange
from sayso.distributed.group import Group
from sayso.distributed.tensors import copy_from_main, sum_gradients
from sayso.errors import UsageError

_BACKWARD, _DONE = "backward", "done"  # any other state describes an error


class Synchronised(nn.Module):
    """Stands where Lamorel has DistributedDataParallel, and weights each copy's gradient by its share."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        super().__init__()
        self.module = module
        self.group = group
        self._weight: float | None = None  # during an update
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
    def gradients(self, weight: float) -> Iterator[None]:
        """Surrounds `perform_update` in every copy, so that none is left waiting for another."""
        self._weight, self._fault, self._queued = weight, None, False
        state = _DONE
        try:
            yield
        except Exception as error:
            if broke_exchange(error):
                raise
            state = f"{type(error).__name__}: {error}"
            self._finish(state)
            raise
        if fault := self._finish(state):
            raise fault

    def _finish(self, state: str) -> Exception | None:
        self._weight = None
        fault = self._fault or self._meet(state)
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
        """The weights add up to one, so what earlier passes have accumulated comes through unchanged."""
        self._queued = False
        self._fault = self._fault or self._meet(_BACKWARD)
        if self._fault:
            raise self._fault
        assert self._weight is not None
        for parameter in self.parameters():
            if parameter.requires_grad and parameter.grad is not None:
                parameter.grad.mul_(self._weight)
        sum_gradients(self.parameters(), self.group)

    def _meet(self, state: str) -> Exception | None:
        """Tells the other copies what this one is doing, and gives the reason why they cannot go on."""
        states = self.group.gather(state)
        for copy, other in enumerate(states):
            if other not in (_BACKWARD, _DONE):
                return LostWorker(f"The update failed in copy {copy} of the model: {other}")
        if len(set(states)) > 1:
            return UsageError(
                f"The LLM processes made unequal numbers of backward passes: copy {states.index(_DONE)} had "
                f"finished the update when copy {states.index(_BACKWARD)} made another. Pass a number of "
                f"contexts that divides by the {len(states)} processes, or put all but the last pass before "
                "each step inside `with self._llm_module.no_sync():`."
            )
        return None

    def _make_equal(self) -> None:
        if self.group.size == 1:
            return
        # Buffers that are not saved follow from the config, and their size may differ between copies.
        saved = self.state_dict(keep_vars=True)
        buffers = [buffer for name, buffer in self.named_buffers() if name in saved]
        copy_from_main([*self.parameters(), *buffers], self.group)
