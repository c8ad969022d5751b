"""Group sequence policy optimisation (arXiv 2507.18071): GRPO with one ratio for each reply."""

import torch
from pydantic import PositiveFloat

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.grpo import grpo_advantages
from sayso.config.schema import AlgorithmConfig
from sayso.functional import clipped_policy_loss, outside_clip_range
from sayso.model import Loss


def gspo(clip_low: PositiveFloat = 3e-4, clip_high: PositiveFloat = 4e-4) -> Algorithm:
    """A reply's ratio is the geometric mean of its tokens', and is clipped to this range around 1."""

    def loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
        log_ratios = moves.mean_by(moves.logprobs - moves.old_logprobs, moves.step)
        advantages = moves.mean_by(moves.advantages, moves.step)
        losses = clipped_policy_loss(
            log_ratios, torch.zeros_like(log_ratios), advantages, clip_low, clip_high
        )
        clipped = outside_clip_range(log_ratios, clip_low, clip_high)
        return Loss(losses.sum(), len(losses), {"clip_share": (clipped.sum(), len(losses))})

    return Algorithm(grpo_advantages, loss, average="step")
