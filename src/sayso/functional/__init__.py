"""The mathematics of training, as functions of tensors. Nothing here knows of models or processes.

Losses are elementwise, so that a caller can return sums and counts and get the whole batch's gradient.
"""

from sayso.functional.advantages import discounted_returns, gae, group_normalised, leave_one_out, whiten
from sayso.functional.ilql import guided_logits, ilql_losses
from sayso.functional.losses import (
    adapt_kl_weight,
    choice_kl,
    choice_logprobs,
    clipped_policy_loss,
    clipped_value_loss,
    entropy,
    kl_estimate,
    outside_clip_range,
    token_entropy,
)

__all__ = [
    "adapt_kl_weight",
    "choice_kl",
    "choice_logprobs",
    "clipped_policy_loss",
    "clipped_value_loss",
    "discounted_returns",
    "entropy",
    "gae",
    "group_normalised",
    "guided_logits",
    "ilql_losses",
    "kl_estimate",
    "leave_one_out",
    "outside_clip_range",
    "token_entropy",
    "whiten",
]
