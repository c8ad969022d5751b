"""A minigrid level as a text environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from minigrid.core.actions import Actions
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.minigrid_env import MiniGridEnv

from sayso.envs.babyai.guards import BoundedBot, bounded_reset
from sayso.envs.babyai.sentences import action_names, get_describer, word_replacer
from sayso.envs.contract import AnyText, Transition
from sayso.errors import UsageError, one_of

TEXT_OPTIONS = ("language", "wording", "actions", "words", "symbolic")

# The letters of a snapshot.
_TYPES = {"key": "k", "ball": "o", "box": "x", "floor": "f", "goal": "g", "lava": "v"}
_COLOURS = {"red": "r", "green": "g", "blue": "b", "purple": "p", "yellow": "y", "grey": "e"}


def needs_text(env: Any) -> bool:
    """Whether this is a minigrid level that still gives minigrid's observations."""
    is_level = isinstance(env, gym.Env) and isinstance(env.unwrapped, MiniGridEnv)
    return is_level and isinstance(env.observation_space, gym.spaces.Dict)


class BabyAIText(gym.Wrapper):
    """Observations are sentences joined by commas, and actions are names. docs/babyai.md has the options."""

    success_means = "the agent completes its mission within the level's limit on steps"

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
        own_language = getattr(self._level, "language", "en") if language is None else language
        self._describer = get_describer(own_language, wording)
        self._actions = action_names(actions, own_language)
        self._replace = word_replacer(words, own_language, self._describer.corrected)
        self._symbolic = one_of("symbolic", symbolic, (False, True))
        self._bot: BoundedBot | None = None
        self._bot_action: str | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with bounded_reset(self._level):
            observation, info = self.env.reset(seed=seed, options=options)
        self._bot = self._bot_action = None
        return self._as_text(observation, info)

    def step(self, action: str) -> Transition:
        position = self._actions.index(one_of("the action", action, self._actions))
        if action != self._bot_action:  # The bot's plan holds only while every step is its own.
            self._bot = None
        self._bot_action = None
        observation, reward, terminated, truncated, info = self.env.step(min(position, Actions.done))
        text, info = self._as_text(observation, info)
        return text, float(reward), terminated, truncated, info | {"success": float(reward) > 0}

    def expert_action(self) -> str:
        """What BabyAI's bot would do now."""
        if self._bot_action is None:
            self._bot_action = self._ask_bot()
        return self._bot_action

    def snapshot(self) -> str:
        return grid_string(self._level)

    def _as_text(self, observation: dict[str, Any], info: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        described = self._describer.describe(observation["image"], self._level.carrying)
        sentences = [self._replace(sentence) for sentence in described]
        goal = self._replace(self._describer.goal(observation["mission"]))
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


def grid_string(level: Any) -> str:
    """The whole grid as one short string, for a page to draw. docs/babyai.md gives the format."""
    grid = level.grid
    rows = ("".join(_cell(grid.get(x, y)) for x in range(grid.width)) for y in range(grid.height))
    x, y = level.agent_pos
    return f"grid1 {'/'.join(rows)} {x},{y},{level.agent_dir} {_cell(level.carrying)}"


def _cell(thing: Any) -> str:
    if thing is None:
        return ".."
    if thing.type == "wall":
        return "##"
    if thing.type == "door":
        return ("O" if thing.is_open else "L" if thing.is_locked else "D") + _COLOURS[thing.color]
    return _TYPES[thing.type] + _COLOURS[thing.color]
