"""Rejection-sampling fine-tuning: the policy imitates the best episodes of each group."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from sayso.algorithms.base import Algorithm
from sayso.algorithms.sft import imitation_loss
from sayso.config.schema import AlgorithmConfig
from sayso.types import Episode


def rft() -> Algorithm:
    return Algorithm(best_of_group, imitation_loss)


def best_of_group(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """1 for an episode that reaches its group's quantile and beats the group's worst, and 0 for any other."""
    returns = defaultdict(list)
    for episode in episodes:
        returns[episode.group].append(episode.total_reward)
    bars = {
        group: torch.tensor(found, dtype=torch.float64).quantile(settings.quantile).item()
        for group, found in returns.items()
    }
    return [
        float(each.total_reward >= bars[each.group] and each.total_reward > min(returns[each.group]))
        for each in episodes
    ]
