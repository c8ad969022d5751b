"""REINFORCE with a leave-one-out baseline (arXiv 2402.14740)."""

from collections.abc import Sequence

from sayso.algorithms.base import Algorithm, returns_and_groups
from sayso.config.schema import AlgorithmConfig
from sayso.functional import leave_one_out
from sayso.types import Episode


def rloo() -> Algorithm:
    return Algorithm(rloo_advantages)


def rloo_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """Each episode's return minus the mean of its group's other returns."""
    return leave_one_out(*returns_and_groups(episodes)).tolist()
