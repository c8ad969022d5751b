"""DAPO (arXiv 2503.14476): GRPO with a higher upper clip, on the groups whose returns differ."""

from collections import defaultdict
from functools import partial

from pydantic import PositiveFloat, PositiveInt

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.grpo import grpo_advantages
from sayso.config.schema import AlgorithmConfig, Config
from sayso.functional import clipped_policy_loss, outside_clip_range
from sayso.model import Loss
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Groups
from sayso.types import Batch, Episode


def dapo(
    clip_low: PositiveFloat | None = None, clip_high: PositiveFloat = 0.28, max_batches: PositiveInt = 8
) -> Algorithm:
    """`clip_low` is `algorithm.clip` by default. An update plays at most `max_batches` usual batches."""

    def loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
        low = clip_low or settings.clip
        losses = clipped_policy_loss(moves.logprobs, moves.old_logprobs, moves.advantages, low, clip_high)
        clipped = outside_clip_range(moves.logprobs - moves.old_logprobs, low, clip_high)
        return Loss(losses.sum(), len(losses), {"clip_share": (clipped.sum(), len(losses))})

    return Algorithm(grpo_advantages, loss, source=partial(DynamicSampling, max_batches=max_batches))


class DynamicSampling(Groups):
    """Drops the groups whose returns are all equal, and plays new ones until the batch is full."""

    def __init__(self, runner: RolloutRunner, config: Config, max_batches: int) -> None:
        super().__init__(runner, config)
        self.max_batches = max_batches

    def collect(self, update: int) -> Batch:
        played: list[Episode] = []
        kept: list[Episode] = []
        for _ in range(self.max_batches):
            episodes = super().collect(update).episodes
            returns = defaultdict(set)
            for episode in episodes:
                returns[episode.group].add(episode.total_reward)
            played += episodes
            kept += [episode for episode in episodes if len(returns[episode.group]) > 1]
            if self.is_enough(kept):
                break
        return Batch(kept, played, played)
