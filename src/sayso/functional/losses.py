"""PPO's clipped losses. The arguments share one shape, which is also the result's."""

import torch
from torch import Tensor

# An infinite ratio would give a NaN gradient even where it is clipped away.
LARGEST_LOG_RATIO = 30.0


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
