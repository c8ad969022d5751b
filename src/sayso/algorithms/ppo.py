"""Proximal policy optimisation (arXiv 1707.06347): GAE from a critic, and a clipped loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves, clipped_loss
from sayso.config.schema import AlgorithmConfig
from sayso.functional import clipped_value_loss, gae
from sayso.types import Episode


def ppo() -> Algorithm:
    return Algorithm(gae_advantages, ppo_loss, source="segments", critic=True)


def ppo_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    """The clipped policy loss plus the critic's."""
    errors = clipped_value_loss(moves.values, moves.old_values, moves.returns, settings.value_clip)
    return clipped_loss(moves, settings) + settings.value_weight * errors


def gae_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[list[float]]:
    """GAE over the policy's own moves, so that the length of an observation changes nothing."""
    return [_gae(episode, settings) for episode in episodes]


def _gae(episode: Episode, settings: AlgorithmConfig) -> list[float]:
    rewards: list[float] = []
    values: list[float] = []
    discounts: list[float] = []
    traces: list[float] = []
    for step in episode.steps:
        decision, earned = step.decision, step.move_rewards
        for move, reference in enumerate(decision.reference_logprobs):
            earned[move] -= settings.kl * (decision.logprobs[move] - reference)
        rewards += earned
        values += decision.values
        # Time passes between steps, not between the tokens of one reply.
        discounts += [1.0] * (decision.moves - 1) + [settings.gamma]
        traces += [settings.token_lam] * (decision.moves - 1) + [settings.gamma * settings.lam]
    next_values = [*values[1:], _final_value(episode, settings)]
    columns = (torch.tensor(column) for column in (rewards, values, next_values, discounts, traces))
    return gae(*columns).tolist()


def _final_value(episode: Episode, settings: AlgorithmConfig) -> float:
    if episode.stop == "end":
        return episode.steps[-1].decision.value_after
    return 0.0 if episode.stop == "time_limit" and settings.time_limit == "end" else episode.final_value
