"""The trainer's AdamW, with a rate for the model and one for new heads."""

import torch
from torch import Tensor, nn

from sayso.config.schema import OptimizerConfig
from sayso.distributed.tensors import load_optimizer_state, optimizer_state
from sayso.errors import UsageError
from sayso.model.gradients import make_optimizer


class ScheduledOptimizer:
    """Sets the learning rates of each update, and saves Adam's state by parameter name."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: OptimizerConfig) -> None:
        self.settings = settings
        self.parameters = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        if parameters and not self.parameters:
            raise UsageError("no weight is left to train. See model.train_blocks and policy.kind.")
        heads = [weight for name, weight in self.parameters.items() if name.startswith("heads.")]
        body = [weight for name, weight in self.parameters.items() if not name.startswith("heads.")]
        self.adam = make_optimizer(
            [{"params": body}, {"params": heads}],
            torch.optim.AdamW,
            betas=tuple(settings.betas),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )

    def schedule(self, update: int) -> float:
        """Set the rates of the update with this number, counted from 0, and return the model's."""
        settings = self.settings
        factor = min((update + 1) / (settings.warmup + 1), 1.0)
        if settings.decay is not None:
            factor *= max(1 - max(update - settings.warmup, 0) / settings.decay, settings.floor)
        for group, rate in zip(self.adam.param_groups, (settings.lr, settings.head_lr), strict=True):
            group["lr"] = rate * factor
        return settings.lr * factor

    def state_dict(self) -> dict[str, Tensor]:
        return optimizer_state(self.adam, self.parameters)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        load_optimizer_state(self.adam, self.parameters, state)
