"""One policy on several workers, each of which brings a batch of its own."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sayso.distributed.group import Group
from sayso.distributed.tensors import copy_from_main, is_sharded, sum_gradients
from sayso.model import LanguageModel, Loss, Output, gradients
from sayso.model.types import Candidates, LossFunction, Text


class Replica(LanguageModel):
    """Every worker holds all the weights. `backward` and `update` are collective, over all batches."""

    def __init__(self, lm: LanguageModel, group: Group) -> None:
        super().__init__(lm.network, lm.token_rules, lm.hidden_size, lm.token_budget, lm.cache_mb)
        self.group = group

    def add_head(self, name: str, module: nn.Module) -> None:
        super().add_head(name, module)
        copy_from_main([*module.parameters(), *module.buffers()], self.group)

    def reference(self) -> LanguageModel:
        return type(self)(super().reference(), self.group)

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
        own: gradients.Sums = {}

        def add_up(out: Output, indices: list[int]) -> Loss:
            self._accumulate(gradients.as_loss(loss(out, indices)), own)
            return Loss(torch.zeros(()), 0)

        with self._session():
            super()._backward(contexts, candidates, add_up, (), *args, **options)
        sums: gradients.Sums = {"loss": (0.0, 0.0)}
        for part in self.group.gather(own):
            for name, (total, count) in part.items():
                before = sums.get(name, (0.0, 0.0))
                sums[name] = (before[0] + total, before[1] + count)
        sum_gradients(parameters, self.group)
        count = sums["loss"][1]
        gradients.normalise([p for p in parameters if not is_sharded(p)], count)
        gradients.normalise(filter(is_sharded, parameters), count / self.group.size)  # FSDP has averaged them
        if not count:
            gradients.take_gradients(parameters)
        return gradients.means(sums)

    def _accumulate(self, loss: Loss, sums: gradients.Sums) -> None:
        gradients.accumulate(loss, sums)

    def _session(self) -> AbstractContextManager[None]:
        return nullcontext()
