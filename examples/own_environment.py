"""An environment of your own. From this folder:

python own_environment.py
sayso train quickstart env.id=own_environment:Corridor env.kwargs.length=4
"""

import gymnasium as gym

import sayso


class Corridor(gym.Env):
    """Walk to the end of a corridor that the goal names."""

    def __init__(self, length=5):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # Seeds self.np_random, so that a seed always gives the same episode.
        self.exit = self.np_random.choice(["west", "east"])
        self.position = int(self.np_random.integers(1, self.length))
        self.steps = 0
        return self.observe(), {"goal": f"leave by the {self.exit} end", "actions": self.actions()}

    def step(self, action):
        self.position += {"go west": -1, "go east": 1, "ring the bell": 0}[action]
        self.steps += 1
        terminated = self.position in (0, self.length)
        truncated = self.steps >= 2 * self.length
        success = self.position == (0 if self.exit == "west" else self.length)
        info = {"actions": self.actions(), "success": success}
        return self.observe(), float(success), terminated, truncated, info

    def observe(self):
        return f"West end: {self.position} steps. East end: {self.length - self.position} steps."

    def actions(self):
        return ["go west", "go east", *(["ring the bell"] if self.position == 2 else [])]


if __name__ == "__main__":
    warnings = sayso.envs.check(Corridor())
    print("\n".join(warnings) or "Corridor follows the contract.")
