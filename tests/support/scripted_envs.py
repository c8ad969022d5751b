"""Environments as users write them, good and bad, importable from a subprocess."""

import os
import random
import time
from pathlib import Path

import gymnasium as gym


class Scripted:
    """A plain class that returns what it is given."""

    def __init__(self, reset=("start", {}), step=("end", 1, True, False, {})):
        self.results = {"reset": reset, "step": step}

    def reset(self, seed=None):
        return self.results["reset"]

    def step(self, action):
        return self.results["step"]


class Counter(gym.Env):
    """Counts on from its seed. Some actions misbehave, and it can record its process in a folder."""

    def __init__(self, stride=1, folder=None):
        self.stride, self.folder = stride, folder

    def reset(self, *, seed=None, options=None):
        self.count = seed
        if self.folder:
            Path(self.folder, f"{os.getpid()}.pid").touch()
        return str(self.count), {"goal": "count", "actions": ["up", "stop"]}

    def step(self, action):
        if action == "raise":
            raise KeyError("no such move")
        if action == "die":
            os._exit(7)
        if action == "hang":
            Path(self.folder, "hanging").touch()
            time.sleep(600)
        self.count += self.stride
        info = {"actions": ["up", "stop"], "tokens": getattr(action, "tokens", None)}
        return str(self.count), self.count / 2, action == "stop", False, info

    def expert_action(self):
        return "stop" if self.count > 10 else "up"

    def snapshot(self):
        return {"count": self.count}

    def close(self):
        if self.folder:
            Path(self.folder, f"{os.getpid()}.closed").touch()


class Together(Counter):
    @staticmethod
    def step_many(envs, actions):
        return [(f"one of {len(envs)}", 0, True, False, {}) for _ in envs]


class Unclosable(Counter):
    def close(self):
        raise OSError("the socket is gone")


class Waiting(Counter):
    """Its step waits until there is a file called "go" in its folder."""

    def step(self, action):
        while not Path(self.folder, "go").exists():
            time.sleep(0.01)
        return super().step(action)


class Unseeded(Scripted):
    def reset(self, seed=None):
        return str(random.random()), {}


def reply_length(replies):
    return [len(reply) for reply in replies]


gym.register("ToyCounter-v0", Counter, kwargs={"stride": 5}, max_episode_steps=2)
gym.register("ToyTogether-v0", Together, max_episode_steps=2)
