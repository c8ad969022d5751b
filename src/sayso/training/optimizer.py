"""AdamW with its schedule, and its moments by parameter name."""

import torch
from torch import Tensor, nn

from sayso.config.schema import OptimizerConfig
from sayso.distributed.tensors import copy_into
from sayso.errors import UsageError


class ScheduledOptimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], settings: OptimizerConfig) -> None:
        self.settings = settings
        self.parameters = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        if parameters and not self.parameters:
            raise UsageError("no weight is left to train. See model.train_blocks and policy.kind.")
        heads = [weight for name, weight in self.parameters.items() if name.startswith("heads.")]
        body = [weight for name, weight in self.parameters.items() if not name.startswith("heads.")]
        self.torch = torch.optim.AdamW(
            [{"params": body}, {"params": heads}],
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def schedule(self, update: int) -> float:
        """Set the rates of the update with this number, counted from 0, and return the model's."""
        settings = self.settings
        factor = min((update + 1) / (settings.warmup + 1), 1.0)
        if settings.decay is not None:
            factor *= max(1 - max(update - settings.warmup, 0) / settings.decay, settings.floor)
        for group, rate in zip(self.torch.param_groups, (settings.lr, settings.head_lr), strict=True):
            group["lr"] = rate * factor
        return settings.lr * factor

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{name}/{kind}": moment
            for name, weight in self.parameters.items()
            for kind, moment in sorted(self.torch.state.get(weight, {}).items())
        }

    def restore(self, moments: dict[str, Tensor]) -> None:
        for name, weight in self.parameters.items():
            if f"{name}/step" not in moments:
                continue  # it has had no gradient yet
            state = {"step": moments[f"{name}/step"].to(weight.device, copy=True)}
            for kind in ("exp_avg", "exp_avg_sq"):
                state[kind] = torch.zeros_like(weight)
                copy_into(state[kind], moments[f"{name}/{kind}"])
            self.torch.state[weight] = state
