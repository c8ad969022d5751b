"""Implicit language Q-learning. N counts tokens, V is the vocabulary and H counts the Q heads."""

from typing import NamedTuple

import torch
from torch import Tensor

from sayso.functional.advantages import finite_rewards
from sayso.functional.losses import LARGEST_LOG_RATIO
from sayso.functional.statistics import as_float


class IlqlTerms(NamedTuple):
    """The parts of the loss, each [N]."""

    q: Tensor  # the Bellman error
    v: Tensor  # the value's expectile regression on the target Q
    cql: Tensor  # holds down the Q of tokens that the data did not take
    awac: Tensor  # imitation, weighted by the advantage

    def total(self, cql_scale: float, awac_scale: float) -> Tensor:
        return self.q + self.v + cql_scale * self.cql + awac_scale * self.awac


def ilql_losses(
    qs: Tensor,
    logsumexps: Tensor,
    *,
    target_qs: Tensor,
    logprobs: Tensor,
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    next_values: Tensor,
    tau: float,
    beta: float,
) -> IlqlTerms:
    """ILQL's losses for N tokens of the data. No gradient reaches `target_qs` or `next_values`.

    Args:
        qs: [H, N] each head's Q-value of the tokens.
        logsumexps: [H, N] of each head's Q-values over the vocabulary.
        target_qs: [N] the smallest Q-value of the slowly moving copies of the heads.
        logprobs: [N] of the tokens, under the language model.
        rewards: [N].
        discounts: [N] of the next value.
        values: [N] of the state before each token.
        next_values: [N] of the state before the episode's next token.
        tau: the expectile. Above 0.5, the value leans towards the best tokens.
        beta: how strongly imitation favours tokens with an advantage.
    """
    backed_up = finite_rewards(rewards) + discounts * next_values.detach()
    advantages = target_qs.detach() - values
    weights = (beta * advantages.detach()).clamp(max=LARGEST_LOG_RATIO).exp()
    return IlqlTerms(
        q=(qs - backed_up).square().sum(0),
        v=torch.where(advantages >= 0, tau, 1 - tau) * advantages.square(),
        cql=(logsumexps - qs).sum(0),
        awac=-weights * logprobs,
    )


def guided_logits(logits: Tensor, target_qs: Tensor, values: Tensor, beta: float) -> Tensor:
    """Add `beta` times each token's advantage to its log-probability. Top-k and temperature come after.

    `logits` and the result are [N, V], `target_qs` is [H, N, V] and `values` is [N].
    """
    return as_float(logits).log_softmax(-1) + beta * (target_qs.amin(0) - values[:, None])
