"""A minigrid level as a text environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from minigrid.core.actions import Actions
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv

from sayso.envs.babyai.guards import BoundedBot, bounded_reset
from sayso.envs.babyai.sentences import get_speaker
from sayso.envs.babyai.snapshot import grid_string
from sayso.envs.babyai.vocabulary import action_names, word_replacer
from sayso.envs.contract import AnyText, Transition
from sayso.errors import UsageError, one_of

TEXT_OPTIONS = ("language", "wording", "actions", "words", "symbolic")


def needs_text(env: Any) -> bool:
    """Whether this is a minigrid level that still gives minigrid's observations."""
    is_level = isinstance(env, gym.Env) and isinstance(env.unwrapped, MiniGridEnv)
    return is_level and isinstance(env.observation_space, gym.spaces.Dict)


class BabyAIText(gym.Wrapper):
    """Observations are sentences joined by commas, and actions are names. docs/babyai.md has the options."""

    def __init__(
        self,
        env: gym.Env,
        language: str | None = None,
        wording: str = "original",
        actions: int | str | Sequence[str] = 6,
        words: str | None = None,
        symbolic: bool = False,
    ) -> None:
        super().__init__(env)
        self.observation_space = self.action_space = AnyText()
        self._level: Any = env.unwrapped
        spoken = getattr(self._level, "language", "en") if language is None else language
        self._speaker = get_speaker(spoken, wording)
        self._actions = action_names(actions, spoken)
        self._replace = word_replacer(words, spoken, self._speaker.corrected)
        self._symbolic = one_of("symbolic", symbolic, (False, True))
        self._bot: BoundedBot | None = None
        self._advice: str | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with bounded_reset(self._level):
            observation, info = self.env.reset(seed=seed, options=options)
        self._bot = self._advice = None
        return self._tell(observation, info)

    def step(self, action: str) -> Transition:
        position = self._actions.index(one_of("the action", action, self._actions))
        if action != self._advice:  # The bot's plan holds only while every step is its own.
            self._bot = None
        self._advice = None
        observation, reward, terminated, truncated, info = self.env.step(min(position, Actions.done))
        text, info = self._tell(observation, info)
        return text, float(reward), terminated, truncated, info | {"success": float(reward) > 0}

    def expert_action(self) -> str:
        """What BabyAI's bot would do now."""
        if self._advice is None:
            self._advice = self._ask_bot()
        return self._advice

    def snapshot(self) -> str:
        return grid_string(self._level)

    def _tell(self, observation: dict[str, Any], info: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        described = self._speaker.describe(observation["image"], self._level.carrying)
        sentences = [self._replace(sentence) for sentence in described]
        goal = self._replace(self._speaker.goal(observation["mission"]))
        info = info | {"goal": goal, "actions": list(self._actions), "descriptions": sentences}
        if self._symbolic:
            info |= observation | {"direction": int(observation["direction"])}
        return ", ".join(sentences), info

    def _ask_bot(self) -> str:
        if not isinstance(self._level, RoomGridLevel):
            raise UsageError("the bot plays only BabyAI's levels.")
        self._bot = self._bot or BoundedBot(self._level)
        try:
            action = self._bot.replan()
        except (AssertionError, RuntimeError):
            action = Actions.done
        if action == Actions.done:
            # The bot is lost, or wrongly thinks that it has finished: it turns, and starts a new plan.
            self._bot, action = None, Actions.left
        if action >= len(self._actions):
            raise UsageError(f"the bot needs {action.name!r}, which is not among this level's actions.")
        return self._actions[action]
