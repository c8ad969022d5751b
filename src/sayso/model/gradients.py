"""One optimiser step: accumulate, sum over ranks, divide, clip and step."""

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sayso.errors import UsageError
from sayso.model import memory
from sayso.model.parallel import Parallel, divide_gradients
from sayso.model.types import Loss

T = TypeVar("T")
Sums = dict[str, tuple[float, float]]  # a sum and a count, for "loss" and each statistic


class GradientStep:
    """Adds up the losses of microbatches, and on exit steps the optimiser on the gradient of their mean.

    Args:
        optimizer: with None, the gradient is added to those that `network` has, and nothing is stepped.
        max_norm: the gradient is scaled down to this norm.
        network: all the weights that a loss may reach, where the optimiser may lack some.
        retry: calls a function until it fits in memory, with smaller passes each time.
    """

    def __init__(
        self,
        optimizer: Optimizer | None,
        max_norm: float | None = None,
        parallel: Parallel | None = None,
        network: nn.Module | None = None,
        retry: Callable[[Callable[[], None]], None] = operator.call,
    ) -> None:
        if max_norm is not None and not max_norm > 0:
            raise UsageError(f"max_grad_norm must be above 0, or None, not {max_norm}.")
        self.optimizer, self.max_norm, self.parallel = optimizer, max_norm, parallel or Parallel()
        self.stats: dict[str, float] = {}  # after exit: each mean over all ranks, grad_norm and skipped
        self._reachable = dict(network.named_parameters()) if network else {}
        self._sums: Sums = {"loss": (0.0, 0.0)}
        self._retry, self._started = retry, False
        self._block = self._run()

    def __enter__(self) -> "GradientStep":
        self._block.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def backward(self, loss: Loss | tuple[Any, ...]) -> None:
        """Add a microbatch's loss, which is a sum and a count."""
        loss, self._started = as_loss(loss), True
        self.parallel.backward(loss.total if loss.total.requires_grad and loss.count else None)
        _add(self._sums, {**loss.stats, "loss": (loss.total, loss.count)})

    def accumulate(
        self, microbatches: Callable[[], Iterable[T]], loss: Callable[[T], Loss | tuple[Any, ...]]
    ) -> None:
        """Add the loss of each microbatch. Out of memory, start again with smaller ones.

        A backward pass that fails halfway has changed some gradients, so all of them are computed anew.
        """
        if self._started:
            raise UsageError(
                "accumulate must add all the losses of a gradient step, so call it once, and first."
            )

        def attempt() -> None:
            take_gradients([*self._trained(), *self._reachable.values()])
            self._sums = {"loss": (0.0, 0.0)}
            for microbatch in microbatches():
                self.backward(loss(microbatch))

        self._retry(attempt)

    def _trained(self) -> list[Any]:
        return parameters_of(self.optimizer) if self.optimizer else list(self._reachable.values())

    def apply(self, divisor: float = 1) -> None:
        """Clip the gradients that the weights hold now, step unless they are not finite, and clear them.

        Leaving the block calls this. It can also end several blocks that had no optimiser.
        """
        assert self.optimizer is not None
        trained = parameters_of(self.optimizer)
        divide_gradients(trained, divisor)
        norm = self.parallel.gradient_norm(trained)
        if math.isfinite(norm):
            with memory.explained("the optimiser's state does not fit"), self.parallel.stepping():
                if self.max_norm is not None and norm > self.max_norm:
                    nn.utils.clip_grads_with_norm_(trained, self.max_norm, torch.tensor(norm), foreach=False)
                self.optimizer.step()
        take_gradients([*trained, *self._reachable.values()])
        self.stats |= {"grad_norm": norm, "skipped": float(not math.isfinite(norm))}

    @contextmanager
    def _run(self) -> Iterator[None]:
        optimizer, parallel = self.optimizer, self.parallel
        if optimizer:
            parallel.prepare_optimizer(optimizer)
        trained = self._trained()
        touched = list(dict.fromkeys([*trained, *self._reachable.values()]))
        earlier = take_gradients(touched)
        try:
            with memory.explained("a pass does not fit"), parallel.session(trains=True), torch.enable_grad():
                yield
            sums: Sums = {}
            for share in parallel.gather(self._sums):
                _add(sums, share)
            self.stats = {name: total / count if count else 0.0 for name, (total, count) in sums.items()}
            if count := sums["loss"][1]:
                parallel.reduce_gradients(trained, count)
            else:
                take_gradients(touched)
            if optimizer:
                self._warn_if_left_out(trained)
                self.apply()
        except BaseException:
            take_gradients(touched)
            raise
        finally:
            if not optimizer:
                add_gradients(touched, earlier)

    def _warn_if_left_out(self, trained: Sequence[Tensor]) -> None:
        """A head that was added after the optimiser, or another model's optimiser, would train nothing."""
        known = set(map(id, trained))
        missed = [name for name, p in self._reachable.items() if p.grad is not None and id(p) not in known]
        if any(name.startswith("heads.") for name in missed) or (
            missed and all(p.grad is None for p in trained)
        ):
            message = "The loss trains weights that the optimiser lacks. Was it built before them?"
            warnings.warn(message, stacklevel=5)


def make_optimizer(
    parameters: Iterable[Any], kind: Callable[..., Any] = torch.optim.Adam, **settings: Any
) -> Optimizer:
    """An optimiser over parameter groups, or over those parameters that are trainable. Adam is fused."""
    trained = [each for each in parameters if isinstance(each, dict) or each.requires_grad]
    if not trained:
        raise UsageError("Nothing can be trained: every weight is frozen.")
    if kind in (torch.optim.Adam, torch.optim.AdamW) and not {"foreach", "differentiable"} & set(settings):
        settings = {"fused": True, **settings}
    return kind(trained, **settings)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _add(sums: Sums, more: dict[str, Any]) -> None:
    for name, (total, count) in more.items():
        before = sums.get(name, (0.0, 0.0))
        sums[name] = (before[0] + _number(total), before[1] + _number(count)) if count else before


def as_loss(result: Any) -> Loss:
    """Check what a loss function returned."""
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
