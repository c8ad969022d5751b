"""One policy on several workers, each of which brings a batch of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sayso.distributed.state import copy_from_leader, is_sharded, sum_gradients
from sayso.distributed.team import Team
from sayso.model import LanguageModel, Loss, Output, updating
from sayso.model.records import Candidates, LossFunction, Text


class Replica(LanguageModel):
    """Every worker holds all the weights. `backward` and `update` are collective, over all batches."""

    def __init__(self, lm: LanguageModel, team: Team) -> None:
        super().__init__(lm.network, lm.codec, lm.hidden_size, lm.token_budget, lm.cache_mb)
        self.team = team

    def add_head(self, name: str, module: nn.Module) -> None:
        super().add_head(name, module)
        copy_from_leader([*module.parameters(), *module.buffers()], self.team)

    def reference(self) -> LanguageModel:
        return type(self)(super().reference(), self.team)

    def _backward(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        parameters: Sequence[Tensor],
        *args: Any,
        **options: Any,
    ) -> dict[str, float]:
        """Sums over microbatches and workers, and divides once, by the count of the whole."""
        own: updating.Sums = {}

        def add_up(out: Output, indices: list[int]) -> Loss:
            self._accumulate(updating.as_loss(loss(out, indices)), own)
            return Loss(torch.zeros(()), 0)

        with self._session():
            super()._backward(contexts, candidates, add_up, (), *args, **options)
        sums: updating.Sums = {"loss": (0.0, 0.0)}
        for part in self.team.gather(own):
            for name, (total, count) in part.items():
                before = sums.get(name, (0.0, 0.0))
                sums[name] = (before[0] + total, before[1] + count)
        sum_gradients(parameters, self.team)
        count = sums["loss"][1]
        updating.normalise([p for p in parameters if not is_sharded(p)], count)
        updating.normalise(filter(is_sharded, parameters), count / self.team.size)  # FSDP has averaged them
        if not count:
            updating.take_gradients(parameters)
        return updating.means(sums)

    def _accumulate(self, loss: Loss, sums: updating.Sums) -> None:
        updating.accumulate(loss, sums)

    def _session(self) -> AbstractContextManager[None]:
        return nullcontext()
