"""One policy in shards, on workers that each bring a batch of their own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication

from sayso.distributed.dividing import Dividing
from sayso.distributed.fsdp import Sharding, follow_shards, meta_copy
from sayso.distributed.fsdp_sync import lockstep_of
from sayso.distributed.replica import Replica
from sayso.distributed.tensors import gradient_norm
from sayso.errors import UsageError
from sayso.model import Generation, LanguageModel, Loss, Output, gradients
from sayso.model.packing.network import Network


class Sharded(Replica):
    """Every call is collective: a worker with nothing to do makes it with an empty batch."""

    def __init__(self, lm: LanguageModel, sharding: Sharding, blank: Any) -> None:
        """`lm` is in shards already, and `blank` is a hollow copy of its model from before."""
        super().__init__(lm, sharding.group)
        self.sharding, self.blank = sharding, blank
        self._lockstep = lockstep_of(self.group)
        self._lockstep.attach(self.network)

    @property
    def device(self) -> torch.device:
        return self.sharding.device  # also while the shards are offloaded

    def forward(self, *args: Any, **options: Any) -> Output:
        if torch.is_grad_enabled():
            raise UsageError(
                "A sharded model gives gradients by backward or update. Use torch.no_grad() here."
            )
        with self._session():
            return super().forward(*args, **options)

    def generate(self, *args: Any, **options: Any) -> list[list[Generation]]:
        with self._session():
            return super().generate(*args, **options)

    def reference(self) -> LanguageModel:
        """It shares the shards that are frozen, and copies the others."""
        named = self.model.named_parameters()
        shards = {name: p.detach().clone() if p.requires_grad else p for name, p in named}
        blank = meta_copy(self.blank).requires_grad_(False).eval()
        network = Network(meta_copy(blank), self.precision, self.layout, False, self.network.layout.stepwise)
        self.sharding.adopt(network, shards)
        lm = LanguageModel(network, self.token_rules, self.hidden_size, self.token_budget, self.cache_mb)
        return type(self)(lm, self.sharding, blank)

    def _gradient_norm(self, parameters: Sequence[Tensor]) -> float:
        return gradient_norm(parameters, self.group)

    def update(
        self, contexts: Any, candidates: Any, loss: Any, optimizer: torch.optim.Optimizer, **options: Any
    ) -> dict[str, float]:
        follow_shards(optimizer)
        # An optimiser's kernels then take shards and whole heads in one list.
        with implicit_replication():
            return super().update(contexts, candidates, loss, optimizer, **options)

    def _accumulate(self, loss: Loss, sums: gradients.Sums) -> None:
        self._lockstep.backward(loss.total if loss.total.requires_grad and loss.count else None)
        gradients.accumulate(replace(loss, total=loss.total.detach()), sums)

    def _session(self) -> AbstractContextManager[None]:
        return self._lockstep.session()


class DividingSharded(Dividing, Sharded):
    """Divides one batch among the shards' workers."""
