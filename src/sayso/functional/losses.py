"""PPO's clipped losses, KL estimates, and the distribution over candidate actions.

The losses and estimates are elementwise. For candidates, B counts decisions and C is the longest list.
`legal` is [B, C] bool, and False on padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sayso.errors import one_of
from sayso.functional.statistics import as_float

# An infinite ratio would give a NaN gradient even where it is clipped away.
LARGEST_LOG_RATIO = 30.0
# Its exponential is exactly 0, and unlike -inf it survives a subtraction or a product with 0.
IMPOSSIBLE = -1e30
# Each takes log policy - log reference.
_KL_ESTIMATES: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda gap: gap,
    "abs": torch.abs,
    "mse": lambda gap: gap.square() / 2,
    "k3": lambda gap: (-gap).clamp(max=LARGEST_LOG_RATIO).expm1() + gap,
}


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """Minus the advantage times the ratio, with no gain from moving the ratio beyond 1 ± `clip`.

    `clip_high` replaces `clip` above 1.
    """
    ratios = (logprobs - old_logprobs).clamp(max=LARGEST_LOG_RATIO).exp()
    return torch.maximum(-advantages * ratios, -advantages * ratios.clamp(1 - clip, 1 + (clip_high or clip)))


def outside_clip_range(log_ratios: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """True where the ratio is below 1 - `clip_low` or above 1 + `clip_high`."""
    changes = log_ratios.detach().expm1()
    return (changes < -clip_low) | (changes > clip_high)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Half the squared error, with no gain from moving a value further than `clip` from its old one."""
    errors = (values - returns).square()
    if clip is not None:
        held = values.clamp(old_values - clip, old_values + clip)
        errors = torch.maximum(errors, (held - returns).square())
    return errors / 2


def policy_is_clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """True where the clip takes away the policy's gradient."""
    clipped, free = (clipped_policy_loss(logprobs, old_logprobs, advantages, c) for c in (clip, torch.inf))
    return clipped > free


def value_is_clipped(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """True where the clip takes away the value's gradient."""
    clipped, free = (clipped_value_loss(values, old_values, returns, c) for c in (clip, None))
    return clipped > free


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, kind: str) -> Tensor:
    """Estimate KL(policy || reference), elementwise, from tokens that the policy sampled.

    With d = logprobs - reference_logprobs, "kl" is d, "abs" is |d|, "mse" is d² / 2 and "k3" is
    exp(-d) - 1 + d. "kl" and "k3" are unbiased, and "k3" is never negative.
    """
    return _KL_ESTIMATES[one_of("The KL estimate", kind, _KL_ESTIMATES)](logprobs - reference_logprobs)


def adapt_kl_weight(weight: float, kl: float, target: float, horizon: float, samples: int) -> float:
    """The penalty's next weight, after `samples` replies whose mean KL was `kl`.

    The weight follows the relative error from `target`, by at most a fifth every `horizon` replies.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return weight * (1 + error * samples / horizon)


def choice_logprobs(logits: Tensor, legal: Tensor) -> Tensor:
    """The log-probability of choosing each candidate: [B, C] to [B, C]. Padding gets `IMPOSSIBLE`."""
    return as_float(logits).where(legal, IMPOSSIBLE).log_softmax(-1).where(legal, IMPOSSIBLE)


def _expectation(logprobs: Tensor, values: Tensor, legal: Tensor) -> Tensor:
    return (logprobs.where(legal, 0).exp() * values.where(legal, 0)).sum(-1)


def entropy(logprobs: Tensor, legal: Tensor) -> Tensor:
    """The entropy of each decision: [B, C] to [B]."""
    return _expectation(logprobs, -logprobs, legal)


def choice_kl(logprobs: Tensor, reference: Tensor, legal: Tensor) -> Tensor:
    """KL(policy || reference) of each decision, from both log-probabilities: [B, C] to [B]."""
    return _expectation(logprobs, logprobs - reference, legal)


def token_entropy(logprobs: Tensor) -> Tensor:
    """The entropy over a vocabulary: [..., V] log-probabilities to [...]."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
