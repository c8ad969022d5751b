"""What the algorithms that learn from pairs have in common.

A pair is a group of two episodes, the chosen one first. So with `together="group"`, a number for each episode
of a loss's moves can be viewed as [pairs, 2].
"""

import logging

import torch
from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.learner import PolicyLearner, Stats
from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.model import Loss
from sayso.policies.base import Policy, PolicyOutputs
from sayso.rollouts.checks import check_conversations
from sayso.rollouts.pairs import read_pairs

TIE = 1e-4  # scores are exact to this much, so a smaller margin may be rounding alone


def wins(margins: Tensor) -> Tensor:
    """1 where the chosen reply scores higher, 0 where the rejected one does, and 0.5 for a tie."""
    return torch.where(margins.abs() < TIE, 0.5, (margins > 0).float())


def pair_loss(losses: Tensor, chosen: Tensor, rejected: Tensor) -> Loss:
    """The mean of the pairs' losses, with the statistics of their rewards. All three are [pairs]."""
    margins = chosen - rejected
    watched = {
        "accuracy": wins(margins),
        "margin": margins,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    stats = {name: (each.detach().sum(), len(each)) for name, each in watched.items()}
    return Loss(losses.sum(), len(losses), stats)


def check_pairs(config: Config) -> None:
    """Refuse settings and rows that do not suit learning from pairs."""
    if not config.data.path:
        raise UsageError("it learns from pairs. Set data.path to rows with the columns chosen and rejected.")
    if config.policy.kind != "language":
        raise UsageError(f"it needs policy.kind=language, not {config.policy.kind}")
    if config.algorithm.clone_updates:
        raise UsageError("set algorithm.clone_updates=0. To begin with SFT, give that run as model.name.")
    if config.data.min_return is not None:
        raise UsageError("pairs have no return for data.min_return to filter by")
    if config.algorithm.entropy or config.algorithm.kl:
        message = "%s ignores algorithm.entropy and algorithm.kl"
        logging.getLogger("sayso").warning(message, config.algorithm.name)
    splits = read_pairs(config.data)
    pairs = splits.training + splits.validation + splits.test
    check_conversations(config, [side.transcript for pair in pairs for side in pair.sides])


class PairLearner(PolicyLearner):
    """Minimises the loss alone, since the entropy bonus and the KL penalty assume sampled tokens."""

    def __init__(
        self, policy: Policy, optimizer: torch.optim.Optimizer, algorithm: Algorithm, config: Config
    ) -> None:
        super().__init__(policy, optimizer, algorithm, config)
        self.settings = self.settings.model_copy(update={"entropy": 0.0, "kl": 0.0})

    def _statistics(self, moves: Moves, outputs: PolicyOutputs, sampled: bool) -> Stats:
        return {}
