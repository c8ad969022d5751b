"""Stands in for babyai_text: importing it gives `gym.make` sayso's BabyAI levels."""

from typing import Any

import gym

from sayso import envs

# Only an action's position counts, and all from the seventh on just spend a step.
_ACTIONS = ["left", "right", "forward", "pickup", "drop", "toggle", "done"]
_make_other = gym.make


class Level:
    """A level with the interface of old gym, and sentences in `info["descriptions"]`."""

    def __init__(self, id: str, **kwargs: Any) -> None:
        self._env = envs.make(id, {**kwargs, "actions": _ACTIONS, "symbolic": True})
        self._seed: int | None = None

    @property
    def unwrapped(self) -> Any:
        return self._env.unwrapped

    def __getattr__(self, name: str) -> Any:
        """As through old gym's wrappers, the level's own `mission`, `action_space` and the like show."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.unwrapped, name)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._seed = None if seed is None else int(seed)
        return [seed]

    def reset(self) -> tuple[dict[str, Any], dict[str, Any]]:
        seed, self._seed = self._seed, None
        return _split(self._env.reset(seed=seed)[1])

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        _, reward, terminated, truncated, told = self._env.step(_ACTIONS[min(int(action), len(_ACTIONS) - 1)])
        observation, info = _split(told)
        return observation, float(reward), terminated or truncated, info

    def close(self) -> None:
        self._env.close()


def _split(told: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    return {key: told[key] for key in ("image", "direction", "mission")}, {
        "descriptions": told["descriptions"]
    }


def _make(id: Any, *args: Any, **kwargs: Any) -> Any:
    return (Level if str(id).startswith("BabyAI-") else _make_other)(id, *args, **kwargs)


gym.make = _make
