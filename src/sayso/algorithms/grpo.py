"""Group relative policy optimisation (arXiv 2402.03300): PPO's loss, with the group as the baseline."""

from collections.abc import Sequence

from sayso.algorithms.base import Algorithm, returns_and_groups
from sayso.config.schema import AlgorithmConfig
from sayso.functional import group_normalised
from sayso.types import Episode


def grpo() -> Algorithm:
    return Algorithm(grpo_advantages)


def grpo_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """Each episode's return minus its group's mean, over the group's standard deviation."""
    return group_normalised(*returns_and_groups(episodes)).tolist()
