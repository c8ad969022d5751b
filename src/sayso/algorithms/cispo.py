"""CISPO (arXiv 2506.13585): a policy gradient weighted by a capped ratio, so that no token is dropped."""

from pydantic import PositiveFloat

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.grpo import grpo_advantages
from sayso.config.schema import AlgorithmConfig
from sayso.model import Loss


def cispo(clip_high: PositiveFloat = 5.0) -> Algorithm:
    """`clip_high` is the largest ratio that a token's gradient is weighted by."""

    def loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
        ratios = (moves.logprobs - moves.old_logprobs).detach().exp()
        losses = -ratios.clamp(max=clip_high) * moves.advantages * moves.logprobs
        return Loss(losses.sum(), len(losses), {"clip_share": ((ratios > clip_high).sum(), len(losses))})

    return Algorithm(grpo_advantages, loss)
