"""Several levels that step together."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class ParallelEnv:
    """They run in this process, since a step is quicker than a message to another."""

    def __init__(self, envs: Sequence[Any]) -> None:
        self.envs = list(envs)
        self.num_envs, self.action_space = len(self.envs), self.envs[0].action_space

    def __len__(self) -> int:
        return len(self.envs)

    def reset(self) -> tuple[list[Any], list[Any]]:
        observations, infos = zip(*(env.reset() for env in self.envs), strict=True)
        return list(observations), list(infos)

    def step(self, actions: Any) -> tuple[list[Any], np.ndarray, np.ndarray, list[Any]]:
        """Where an episode ends, the observation and the info are those of the next one's start."""
        steps = []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, done, info = env.step(action)
            if done:
                observation, info = env.reset()
            steps.append((observation, reward, done, info))
        observations, rewards, dones, infos = zip(*steps, strict=True)
        return list(observations), np.array(rewards), np.array(dones), list(infos)
