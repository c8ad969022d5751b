"""Dr. GRPO (arXiv 2503.20783): GRPO that divides neither by a group's spread nor by the replies' lengths."""

from collections.abc import Sequence

from sayso.algorithms.base import Algorithm, Moves, clipped_loss, returns_and_groups
from sayso.config.schema import AlgorithmConfig
from sayso.functional import group_normalised
from sayso.model import Loss
from sayso.types import Episode


def dr_grpo() -> Algorithm:
    return Algorithm(dr_grpo_advantages, dr_grpo_loss)


def dr_grpo_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """Each episode's return minus its group's mean."""
    return group_normalised(*returns_and_groups(episodes), scale=False).tolist()


def dr_grpo_loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
    """The clipped loss, divided as if every reply had `policy.max_new_tokens` tokens."""
    return Loss(clipped_loss(moves, settings).sum(), moves.mean_by(moves.limit, moves.step).sum())
