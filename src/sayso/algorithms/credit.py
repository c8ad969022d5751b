"""Advantage estimators over episodes: a number for each episode, or for each of its moves."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from sayso.config.schema import AlgorithmConfig
from sayso.functional import discounted_returns, gae, group_normalised, leave_one_out
from sayso.types import Episode


def generalised(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[list[float]]:
    """GAE over the agent's own moves, so the length of an observation changes nothing."""
    return [_generalised(episode, settings) for episode in episodes]


def _generalised(episode: Episode, settings: AlgorithmConfig) -> list[float]:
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
    next_values = [*values[1:], _value_after(episode, settings)]
    columns = (torch.tensor(column) for column in (rewards, values, next_values, discounts, traces))
    return gae(*columns).tolist()


def _value_after(episode: Episode, settings: AlgorithmConfig) -> float:
    if episode.stop == "end":
        return episode.steps[-1].decision.value_after
    return 0.0 if episode.stop == "time_limit" and settings.time_limit == "end" else episode.final_value


def against_group(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return group_normalised(*_returns_and_groups(episodes)).tolist()


def against_others(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return leave_one_out(*_returns_and_groups(episodes)).tolist()


def against_group_and_state(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[list[float]]:
    """GiGPO: a step is also compared with its group's other steps from the same observation."""
    rewards = [torch.tensor([step.reward for step in episode.steps]) for episode in episodes]
    to_go = torch.cat([discounted_returns(earned, settings.gamma) for earned in rewards])
    states = _numbered([(each.group, step.view.observation) for each in episodes for step in each.steps])
    of_steps = group_normalised(to_go, states).split([len(episode.steps) for episode in episodes])
    return [
        (whole + settings.step_weight * own)
        .repeat_interleave(torch.tensor([step.decision.moves for step in episode.steps]))
        .tolist()
        for episode, whole, own in zip(episodes, against_group(episodes, settings), of_steps, strict=True)
    ]


def best_of_group(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """Rejection sampling: 1 at or above the group's quantile, unless the whole group is as good."""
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


def equal(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return [1.0] * len(episodes)


def signs(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return [1.0 if episode.total_reward > 0 else -1.0 for episode in episodes]


def _returns_and_groups(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    returns = torch.tensor([episode.total_reward for episode in episodes], dtype=torch.float64)
    return returns, _numbered([episode.group for episode in episodes])


def _numbered(keys: Sequence[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
