"""Correcting for moves that older weights or a server drew, as decoupled PPO does (arXiv 2110.00641)."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from sayso.algorithms.base import Moves
from sayso.config.schema import RolloutConfig
from sayso.errors import SaysoError
from sayso.policies.base import Policy
from sayso.types import Step


@torch.no_grad()
def corrected(
    moves: Moves, steps: Sequence[Step], policy: Policy, settings: RolloutConfig, update: int
) -> tuple[Moves, dict[str, float]]:
    """The moves as if the present weights had drawn them, and statistics.

    A loss then clips around the present weights. Each advantage is multiplied by the importance ratio,
    the move's present probability over the one that it was drawn with, up to `rollout.max_ratio`.
    """
    if not (settings.lag or settings.server):
        return moves, {}
    decisions = [step.decision for step in steps]
    drawn = torch.tensor([x for each in decisions for x in each.sampler_logprobs or each.logprobs])
    present = policy.evaluate(steps).logprobs.cpu() if settings.lag else moves.old_logprobs
    ratios = (present - drawn).exp()
    stats = {
        "importance_error": float((ratios - 1).abs().mean()),
        "importance_clip_share": float((ratios > settings.max_ratio).float().mean()),
    }
    if ages := [update - each.version for each in decisions if each.version is not None]:
        stats["policy_lag"] = fmean(ages)
    if served := [each for each in decisions if each.sampler_logprobs]:
        gaps = [
            abs(q - p) for each in served for q, p in zip(each.sampler_logprobs, each.logprobs, strict=True)
        ]
        stats |= {"server_gap": fmean(gaps), "server_gap_max": max(gaps)}
        if stats["server_gap"] > settings.max_gap:
            raise SaysoError(
                f"The server sampled update {update + 1} from another distribution: its log-probabilities "
                f"are {fmean(gaps):.2g} from the trainer's, and rollout.max_gap is {settings.max_gap:g}."
            )
    advantages = moves.advantages * ratios.clamp(max=settings.max_ratio)
    return replace(moves, old_logprobs=present, advantages=advantages), stats
