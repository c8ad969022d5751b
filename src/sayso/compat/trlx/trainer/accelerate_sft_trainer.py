"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import Any

import torch

from sayso.compat.trlx.data.method_configs import SFTConfig
from sayso.compat.trlx.texts import Example
from sayso.compat.trlx.trainer.base import Stats, Trainer
from sayso.model import Loss, Output

__all__ = ["AccelerateSFTTrainer", "SFTConfig"]


class ExampleTrainer(Trainer):
    """Learns from `examples`, a shuffled pass each epoch. By default it imitates them."""

    examples: Sequence[Example]

    def batches(self) -> Sequence[Any]:
        return self.shuffled(len(self.examples), self.batch_size, "batches", self.progress.epoch)

    def backward_of(self, rows: list[int], loss: Any, **options: Any) -> Stats:
        """Add the gradient of `loss(out, rows, trained)`, where `trained` masks a microbatch's tokens."""

        def weighted(out: Output, indices: list[int]) -> Loss:
            own = [rows[index] for index in indices]
            trained = [flag for row in own for flag in self.examples[row].trained]
            terms = loss(out, own, torch.tensor(trained, device=self.engine.lm.device))
            count = sum(trained)
            stats = {name: (term.sum().item(), count) for name, term in terms.items()}
            return Loss(terms["total"].sum() * self.accumulation.share, count, stats)

        examples = [self.examples[row] for row in rows]
        contexts, candidates = [each.context for each in examples], [[each.tokens] for each in examples]
        return self.engine.lm.backward(contexts, candidates, weighted, **options)

    def backward(self, batch: Any) -> Stats:
        def loss(out: Output, rows: list[int], trained: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"total": -torch.cat([row for (row,) in out.token_logprobs])[trained]}

        return {"loss": self.backward_of(batch, loss)["total"]}


class AccelerateSFTTrainer(ExampleTrainer):
    METHOD = SFTConfig
    NEEDS = ("samples",)

    def prepare_data(self) -> None:
        examples = [
            (self.texts.plain if isinstance(sample, str) else self.texts.dialogue)(
                sample, f"samples[{index}]"
            )
            for index, sample in enumerate(self.task.samples)
        ]
        self.examples = [examples[index] for index in self.texts.learnable(examples)]
