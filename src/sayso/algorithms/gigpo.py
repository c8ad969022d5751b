"""Group-in-group policy optimisation (arXiv 2505.10978): GRPO, with credit for single steps too."""

from collections.abc import Sequence

import torch

from sayso.algorithms.base import Algorithm, numbered
from sayso.algorithms.grpo import grpo_advantages
from sayso.config.schema import AlgorithmConfig
from sayso.functional import discounted_returns, group_normalised
from sayso.types import Episode


def gigpo() -> Algorithm:
    return Algorithm(gigpo_advantages)


def gigpo_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[list[float]]:
    """GRPO's advantage, plus each step's among its group's steps from the same state."""
    rewards = [torch.tensor([step.reward for step in episode.steps]) for episode in episodes]
    to_go = torch.cat([discounted_returns(earned, settings.gamma) for earned in rewards])
    states = numbered([(each.group, step.view.state) for each in episodes for step in each.steps])
    of_steps = group_normalised(to_go, states).split([len(episode.steps) for episode in episodes])
    return [
        (whole + settings.step_weight * own)
        .repeat_interleave(torch.tensor([step.decision.moves for step in episode.steps]))
        .tolist()
        for episode, whole, own in zip(episodes, grpo_advantages(episodes, settings), of_steps, strict=True)
    ]
