"""The distance from a reference model, and the weight of its penalty."""

from collections.abc import Callable

import torch
from torch import Tensor

from sayso.errors import UsageError
from sayso.functional.losses import LARGEST_LOG_RATIO

# Each takes log policy - log reference.
ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda gap: gap,
    "abs": torch.abs,
    "mse": lambda gap: gap.square() / 2,
    "k3": lambda gap: (-gap).clamp(max=LARGEST_LOG_RATIO).expm1() + gap,
}


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, kind: str) -> Tensor:
    """Estimate KL(policy || reference), elementwise, from tokens that the policy sampled.

    With d = logprobs - reference_logprobs, "kl" is d, "abs" is |d|, "mse" is d² / 2 and "k3" is
    exp(-d) - 1 + d. "kl" and "k3" are unbiased, and "k3" is never negative.
    """
    if kind not in ESTIMATES:
        raise UsageError(f"Unknown KL estimate {kind!r}. Choose from {', '.join(ESTIMATES)}.")
    return ESTIMATES[kind](logprobs - reference_logprobs)


def adapt_kl_weight(weight: float, kl: float, target: float, horizon: float, samples: int) -> float:
    """The penalty's next weight, after `samples` replies whose mean KL was `kl`.

    The weight follows the relative error from `target`, by at most a fifth every `horizon` replies.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return weight * (1 + error * samples / horizon)
