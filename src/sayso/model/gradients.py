"""The steps of an update: accumulate, normalise, clip, step."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.types import Loss

Sums = dict[str, tuple[float, float]]  # a sum and a count, for "loss" and each statistic


def accumulate(result: Any, sums: Sums) -> None:
    """Add a microbatch's gradient to the parameters', and its sums and counts to `sums`."""
    loss = as_loss(result)
    if loss.total.requires_grad and loss.count:
        loss.total.backward()
    for name, (total, count) in {**loss.stats, "loss": (loss.total, loss.count)}.items():
        before = sums.get(name, (0.0, 0.0))
        sums[name] = (before[0] + _number(total), before[1] + _number(count)) if count else before


def as_loss(result: Any) -> Loss:
    loss = Loss(*result) if isinstance(result, tuple) and len(result) in (2, 3) else result
    if not isinstance(loss, Loss) or not isinstance(loss.total, Tensor) or loss.total.numel() != 1:
        raise UsageError(
            "A loss must return Loss(total, count) or (total, count), where total is a tensor with one "
            "number: the sum over the microbatch, not its mean."
        )
    if not _is_number(loss.count) or not _number(loss.count) >= 0:
        raise UsageError(f"A loss's count must be a number, 0 or more, not {loss.count!r:.80}.")
    for name, pair in loss.stats.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_is_number, pair)):
            raise UsageError(f"The statistic {name!r} must be a pair (sum, count), not {pair!r:.80}.")
    return loss


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real | np.ndarray)


def _number(value: float | Tensor) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def means(sums: Sums) -> dict[str, float]:
    """A mean of nothing is 0."""
    return {"loss": 0.0} | {name: total / count if count else 0.0 for name, (total, count) in sums.items()}


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def normalise(parameters: Iterable[Tensor], count: float) -> None:
    """Turn the gradient of a sum into that of the mean."""
    if count not in (0, 1):
        for gradient in gradients(parameters):
            gradient.div_(count)


def gradient_norm(parameters: Iterable[Tensor]) -> float:
    return float(nn.utils.get_total_norm(gradients(parameters)))


def clip(parameters: Iterable[Tensor], norm: float, max_norm: float | None) -> None:
    if max_norm is not None and max_norm < norm < math.inf:
        for gradient in gradients(parameters):
            gradient.mul_(max_norm / norm)


def step(optimizer: torch.optim.Optimizer, norm: float) -> dict[str, float]:
    """Step, unless the gradient's norm shows that it is not finite."""
    if math.isfinite(norm):
        optimizer.step()
    return {"grad_norm": norm, "skipped": float(not math.isfinite(norm))}


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Remove the parameters' gradients, and return them."""
    taken = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return taken


def add_gradients(parameters: Sequence[Tensor], earlier: Sequence[Tensor | None]) -> None:
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if gradient is not None:
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
