"""Direct preference optimisation (arXiv 2305.18290): the policy is its own reward model."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveFloat
from torch.nn.functional import logsigmoid

from sayso.algorithms.base import Algorithm, Moves, no_advantages
from sayso.algorithms.preferences import PairLearner, check_pairs, pair_loss
from sayso.config.schema import AlgorithmConfig
from sayso.model import Loss
from sayso.policies.base import Policy
from sayso.rollouts.pair_source import Pairs
from sayso.types import Episode


def dpo(beta: PositiveFloat = 0.1, loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid") -> Algorithm:
    """A reply's reward is `beta` times the log of its probability over the reference's."""

    def dpo_loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
        log_ratios = moves.logprobs - moves.reference_logprobs
        chosen, rejected = beta * moves.sum_by(log_ratios, moves.episode).view(-1, 2).T
        if loss == "ipo":
            chosen_mean, rejected_mean = moves.mean_by(log_ratios, moves.episode).view(-1, 2).T
            losses = (chosen_mean - rejected_mean - 1 / (2 * beta)).square()
        elif loss == "hinge":
            losses = (1 - (chosen - rejected)).relu()
        else:
            losses = -logsigmoid(chosen - rejected)
        return pair_loss(losses, chosen, rejected)

    def score(policy: Policy, episodes: Sequence[Episode]) -> list[float]:
        steps = policy.annotate([step for episode in episodes for step in episode.steps])
        logprobs = policy.evaluate(steps).logprobs.split([step.decision.moves for step in steps])
        log_ratios = (
            math.fsum(own.tolist()) - math.fsum(step.decision.reference)
            for own, step in zip(logprobs, steps, strict=True)
        )
        return [beta * sum(next(log_ratios) for _ in episode.steps) for episode in episodes]

    return Algorithm(
        no_advantages,
        dpo_loss,
        source=Pairs,
        reference=True,
        together="group",
        check=check_pairs,
        learner=PairLearner,
        score=score,
    )
