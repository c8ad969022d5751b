"""A check of the user's own environment."""

import logging
import random
from contextlib import closing
from typing import Any, NamedTuple, Self

from sayso.chat.messages import TextOrMessages
from sayso.envs.contract import EVALUATION_SEEDS, Reply, View
from sayso.envs.factory import require_methods
from sayso.envs.hangs import HangWatch
from sayso.envs.local import LocalEnvs

logger = logging.getLogger("sayso")


def check(env: Any) -> list[str]:
    """Tell users what is wrong with their environment, by playing the start of three episodes twice.

    A breach of the contract raises a UsageError. What would only spoil a run is logged and returned.
    """
    require_methods(env)
    name = type(getattr(env, "unwrapped", env)).__name__
    with closing(HangWatch()) as watch:
        envs = LocalEnvs(name, {0: env}, watch)
        first, second = ([_play(envs, seed) for seed in (0, 1, EVALUATION_SEEDS)] for _ in range(2))
    warnings = []
    if first != second:
        warnings.append(
            f"{name}: the same seed and actions gave different episodes, so runs will not repeat or resume "
            "exactly. Call super().reset(seed=seed), draw from self.np_random, and reset all state."
        )
    live = [seen for episode in first for seen in episode if not seen.is_last]
    if any(len(set(seen.actions)) < len(seen.actions) for episode in first for seen in episode):
        warnings.append(f'{name}: info["actions"] lists an action twice, which doubles its probability.')
    if len({seen.state_id is None for seen in live}) > 1:
        warnings.append(
            f'{name}: only some steps give info["state_id"]. Give it at the reset and at every step.'
        )
    for warning in warnings:
        logger.warning(warning)
    return warnings


class _Seen(NamedTuple):
    """What a seed and the actions must settle of a reset or a step."""

    prompt: TextOrMessages
    actions: tuple[str, ...]
    goal: str | None
    state_id: str | int | None
    reward: float
    is_last: bool

    @classmethod
    def of(cls, view: View, reward: float = 0.0, is_last: bool = False) -> Self:
        return cls(view.prompt, view.actions or (), view.goal, view.state_id, reward, is_last)


def _play(envs: LocalEnvs, seed: int, steps: int = 20) -> list[_Seen]:
    """What random play sees and earns in an episode's first steps."""
    choose, reply = random.Random(seed).choice, Reply("hello", tokens=[0], pieces=["hello"])
    seen = [_Seen.of(envs.reset(0, seed))]
    while len(seen) <= steps and not seen[-1].is_last:
        outcome = envs.step({0: choose(seen[-1].actions) if seen[-1].actions else reply})[0]
        seen.append(_Seen.of(outcome.view, outcome.reward, outcome.terminated or outcome.truncated))
    return seen
