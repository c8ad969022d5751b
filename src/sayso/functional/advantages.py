"""Rewards and advantage estimators. T counts steps or tokens, N counts episodes and B replies."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.errors import UsageError
from sayso.functional.statistics import Moments, as_float


def finite_rewards(rewards: Tensor) -> Tensor:
    """The rewards as floats. One NaN would spread to every advantage, so it is refused."""
    broken = (~rewards.isfinite()).nonzero()
    if len(broken):
        place = broken[0].tolist()
        raise UsageError(f"The reward at index {place} is {rewards[tuple(place)]}. Rewards must be finite.")
    return as_float(rewards)


def _sum_backwards(terms: Tensor, factors: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + factors[t] * x[t + 1] in log2(T) rounds, each doubling the reach."""
    reach = 1
    while reach < terms.shape[-1]:
        terms = terms + factors * pad(terms[..., reach:], (0, reach))
        factors = factors * pad(factors[..., reach:], (0, reach))
        reach *= 2
    return terms


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, discounts: Tensor, traces: Tensor) -> Tensor:
    """Generalised advantage estimates. Every argument, and the result, is [..., T].

    Args:
        rewards: what each step earned.
        values: of the state before each step.
        next_values: of the state after it. At a cut, that is the episode's own final state.
        discounts: gamma, or 0 at a true end.
        traces: gamma * lambda, or 0 at an end or a cut, so that credit never crosses a reset.
    """
    errors = finite_rewards(rewards) + discounts * as_float(next_values) - values
    return _sum_backwards(errors, traces.to(errors.dtype))


def discounted_returns(rewards: Tensor, gamma: float) -> Tensor:
    """The discounted sum of the rewards from each step on, for one episode: [T] to [T]."""
    rewards = finite_rewards(rewards)
    return _sum_backwards(rewards, torch.full_like(rewards, gamma))


def whiten(
    values: Tensor, mask: Tensor | None = None, *, keep_mean: bool = False, moments: Moments | None = None
) -> Tensor:
    """Scale to a sample variance of 1 and, unless `keep_mean`, shift to a mean of 0.

    Args:
        values: any shape. One element, or equal ones, give 0.
        mask: the same shape. Where it is 0 the values are ignored, and the result is 0.
        moments: those of a larger batch, such as all workers', to use in place of the values' own.
    """
    kept = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.bool()
    moments = moments or Moments.of(values[kept])
    whitened = (as_float(values) - moments.mean) / (moments.variance + 1e-8) ** 0.5
    return (whitened + moments.mean if keep_mean else whitened).where(kept, 0)


def _over_group(values: Tensor, members: Tensor, reduction: str) -> Tensor:
    """For each element, the reduction of its group. `members` numbers the groups from 0."""
    return torch.zeros_like(values).scatter_reduce(0, members, values, reduction, include_self=False)[members]


def _centred(returns: Tensor, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each return minus its group's mean, the group's number and the group's size, all [N]."""
    _, members, sizes = groups.unique(return_inverse=True, return_counts=True)
    returns = finite_rewards(returns)
    # The mean of equal floats can differ from them by a rounding error. The mean of zeros cannot.
    gains = returns - _over_group(returns, members, "amin")
    return gains - _over_group(gains, members, "mean"), members, sizes[members]


def group_normalised(returns: Tensor, groups: Tensor, scale: bool = True) -> Tensor:
    """GRPO's advantage: the return minus its group's mean, over the group's sample deviation if `scale`.

    `returns`, the integer labels `groups` and the result are [N]. Equal returns, or a group of one, give 0.
    """
    centred, members, sizes = _centred(returns, groups)
    if not scale:
        return centred
    variances = _over_group(centred.square(), members, "sum") / (sizes - 1).clamp(min=1)
    return centred / (variances.sqrt() + 1e-6)


def leave_one_out(returns: Tensor, groups: Tensor) -> Tensor:
    """RLOO's advantage: the return minus the mean of its group's others. Shapes as `group_normalised`."""
    centred, _, sizes = _centred(returns, groups)
    return centred * sizes / (sizes - 1).clamp(min=1)


def on_last_token(scores: Tensor, mask: Tensor) -> Tensor:
    """Put each of `scores` [B] on its row's last position where `mask` [B, T] is set, and 0 elsewhere."""
    kept = mask.bool()
    last = kept & (kept.cumsum(-1) == kept.sum(-1, keepdim=True))
    return finite_rewards(scores)[:, None].where(last, 0)


def scale_scores(scores: Tensor, seen: Moments, centre: bool = False) -> Tensor:
    """Divide by the deviation of the scores `seen`, after subtracting their mean if `centre`."""
    scores = finite_rewards(scores)
    if centre:
        scores = scores - seen.mean
    # Scores that were all equal give no scale, and dividing by epsilon would blow them up ten million times.
    return scores / (seen.deviation + torch.finfo(torch.float32).eps) if seen.deviation else scores
