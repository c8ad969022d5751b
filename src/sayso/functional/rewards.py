"""From a reply's score to a reward for each token. B counts replies and T their tokens."""

import torch
from torch import Tensor

from sayso.functional.advantages import finite_rewards
from sayso.functional.statistics import Moments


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
