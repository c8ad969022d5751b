"""Supervised fine-tuning on demonstrations."""

from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves, no_advantages
from sayso.config.schema import AlgorithmConfig


def sft() -> Algorithm:
    return Algorithm(no_advantages, imitation_loss, source="demonstrations")


def imitation_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    """Each move's negative log-probability, weighted by its advantage."""
    return -moves.advantages * moves.logprobs
