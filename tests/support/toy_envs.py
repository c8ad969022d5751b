"""Environments as users write them, small enough for a tiny random model."""

import os
import random

import gymnasium as gym

WORDS = ["Observation", "Action", "Goal", ":", "say", "red", "blue", "good", "bad", "one", "two", "go"]


class Echo(gym.Env):
    """The agent writes, and earns a point for each turn that it begins with the word shown."""

    def __init__(self, turns=1, words=("red", "blue")):
        self.turns, self.words = turns, words

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right, self.left = 0, self.turns
        return self.show(), {}

    def show(self):
        self.word = self.words[self.np_random.integers(len(self.words))]
        return f"say {self.word}"

    def step(self, action):
        earned = action.split()[:1] == [self.word]
        self.right, self.left = self.right + earned, self.left - 1
        return self.show(), float(earned), not self.left, False, {"success": self.right == self.turns}

    def expert_action(self):
        return self.word


class ChosenEcho(Echo):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"actions": ["red", "blue", "go good"]}


class Mixed(gym.Env):
    """Chosen and written steps by turns, in episodes of different lengths that end or are cut."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.cut = int(self.np_random.integers(2, 6)), bool(self.np_random.integers(2))
        return self.show()

    def show(self):
        actions = ["go", "go forward", "turn left right"][: 2 + self.left % 2]
        return f"step {self.np_random.integers(9)}", {"actions": actions} if self.left % 3 else {}

    def step(self, action):
        self.left -= 1
        observation, info = self.show()
        reward = sum(action.encode()) % 5 / 4
        return observation, reward, not self.left and not self.cut, not self.left and self.cut, info


class Corridor(gym.Env):
    """Never ends by itself, and prints as some libraries do."""

    def __init__(self, repeatable=True, reward=1.0):
        self.repeatable, self.reward = repeatable, reward

    def reset(self, *, seed=None, options=None):
        print("a new corridor")
        os.write(1, b"from C\n")
        self.at = 0
        return f"seed {seed if self.repeatable else random.SystemRandom().random()}", {
            "actions": ["go", "no"]
        }

    def step(self, action):
        self.at += action == "go"
        return f"at {self.at}", self.reward, False, False, {"actions": ["go", "no"]}


def says_good(prompts, replies):
    return [float("good" in reply.split()) for reply in replies]


def pays_each_token(prompts, replies):
    return [[float(piece.strip() == "good") for piece in reply.pieces] for reply in replies]
