"""Tells users what is wrong with their environment."""

import logging
import random
from contextlib import closing
from typing import Any

from sayso.envs.contract import EVALUATION_SEEDS, Reply
from sayso.envs.factory import require_methods
from sayso.envs.hangs import HangWatch
from sayso.envs.local import LocalEnvs

logger = logging.getLogger("sayso")

_SEEDS = (0, 1, EVALUATION_SEEDS)
_STEPS = 20
_REPLY = Reply("hello", tokens=[0], pieces=["hello"])


def check(env: Any) -> list[str]:
    """Play the start of a few episodes, each of them twice.

    A breach of the contract raises a UsageError. What would only spoil a run is logged and returned.
    """
    require_methods(env)
    name = type(getattr(env, "unwrapped", env)).__name__
    with closing(HangWatch()) as watch:
        envs = LocalEnvs(name, {0: env}, watch)
        first, second = ([_play(envs, seed) for seed in _SEEDS] for _ in range(2))
    warnings = []
    if first != second:
        warnings.append(
            f"{name}: the same seed and actions gave different episodes, so runs will not repeat or resume "
            "exactly. Call super().reset(seed=seed), draw from self.np_random, and reset all state."
        )
    if any(len(set(actions)) < len(actions) for episode in first for _, actions, *_ in episode):
        warnings.append(f'{name}: info["actions"] lists an action twice, which doubles its probability.')
    for warning in warnings:
        logger.warning(warning)
    return warnings


def _play(envs: LocalEnvs, seed: int) -> list[tuple[Any, ...]]:
    choose = random.Random(seed).choice
    view = envs.reset({0: seed})[0]
    seen: list[tuple[Any, ...]] = [(view.observation, view.actions or (), view.goal)]
    for _ in range(_STEPS):
        outcome = envs.step({0: choose(view.actions) if view.actions else _REPLY})[0]
        view = outcome.view
        seen.append((view.observation, view.actions or (), view.goal, outcome.reward))
        if outcome.terminated or outcome.truncated:
            break
    return seen
