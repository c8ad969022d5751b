"""The contract of a text environment, and the validation of what its `reset` and `step` return."""

import json
import math
import numbers
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Self

import gymnasium as gym
from gymnasium.spaces import Space

from sayso.chat.calls import Parsed, parse_tagged_calls
from sayso.chat.messages import (
    Message,
    Schema,
    TextOrMessages,
    as_json,
    read_messages,
    read_tools,
    text_of,
    without_system,
)
from sayso.errors import UsageError, blame

# Training resets use seeds below this one, and evaluation uses the rest.
EVALUATION_SEEDS = 2**30
# Evaluation during training counts from here, so that `best` is not chosen on what `sayso eval` reports.
VALIDATION_SEEDS = EVALUATION_SEEDS + 2**29

# Half of a character, as `errors="surrogateescape"` or a cut emoji leaves it. Tokenizers refuse it.
SURROGATE = re.compile("[\ud800-\udfff]")

LONGEST_CELL = 1000  # characters

Transition = tuple[TextOrMessages, float, bool, bool, dict[str, Any]]

_CONTRACT_KEYS = ("actions", "goal", "success", "token_rewards")


@dataclass(frozen=True)
class View:
    """What the agent sees before it acts."""

    observation: str  # of messages, the text of all but the system's
    actions: tuple[str, ...] | None = None  # None where the agent writes
    goal: str | None = None  # the latest that the episode gave
    info: Mapping[str, Any] = field(default_factory=dict)  # the rest of the environment's info
    new_goal: bool = False  # the goal has changed since the step before
    messages: tuple[Message, ...] | None = None  # those that are new; None where the observation is a string
    tools: tuple[Schema, ...] = ()  # the latest that the episode offered

    @property
    def prompt(self) -> TextOrMessages:
        """The observation in the form in which it was given."""
        return self.observation if self.messages is None else self.messages

    @property
    def state_id(self) -> str | int | None:
        """The environment's name for the state, if it gives one."""
        return self.info.get("state_id")

    @property
    def state(self) -> str | int:
        """What views of one state share: its name, or else the observation."""
        return self.observation if self.state_id is None else self.state_id


def view_of(prompt: TextOrMessages, tools: Sequence[Schema] = (), **fields: Any) -> View:
    """The view of a text or of messages."""
    if isinstance(prompt, str):
        return View(prompt, tools=tuple(tools), **fields)
    return View(text_of(without_system(prompt)), messages=tuple(prompt), tools=tuple(tools), **fields)


@dataclass(frozen=True)
class Outcome:
    """What an action led to. At most one of `terminated` and `truncated` is true."""

    view: View
    reward: float
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    token_rewards: tuple[float, ...] | None = None  # one for each token of a written action
    rewards: Mapping[str, float] = field(default_factory=dict)  # the numbers in info["rewards"]
    metrics: Mapping[str, float] = field(default_factory=dict)  # the numbers in info["metrics"]


class Problem(NamedTuple):
    """One row of an environment's `problems()`."""

    name: str  # for messages, such as "prompts, row 7"
    text: TextOrMessages
    held_out: bool  # training never plays it


@dataclass(frozen=True)
class Origin:
    """Where in a run a reply was written."""

    update: int = 0  # the updates before it
    updates: int = 1  # all that the run is to have
    journal: str | None = None  # the file that keeps the results of tools until the next checkpoint
    seed: int = 0  # of the policy's draw, which no other reply of the update shares
    date: str | None = None  # that chat templates print in this run


class Reply(str):
    """A written action: its text, with the tokens that were sampled for it."""

    tokens: tuple[int, ...]
    pieces: tuple[str, ...]  # each token's text
    finished: bool  # False if the limit on tokens cut it
    adjoins: bool  # True if it continues the prompt's own text, and so begins with any space between them
    message: Message  # as the assistant's, with any `tool_calls`
    broken_calls: tuple[str, ...]  # what is wrong with each call that could not be read
    origin: Origin

    def __new__(
        cls,
        text: str,
        tokens: Sequence[int] = (),
        pieces: Sequence[str] = (),
        finished: bool = True,
        adjoins: bool = True,
        parsed: Parsed | None = None,
        origin: Origin | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.tokens, reply.pieces = tuple(tokens), tuple(pieces)
        reply.finished, reply.adjoins = finished, adjoins
        parsed = parsed or parse_tagged_calls(str(text))
        reply.message, reply.broken_calls = parsed.message, parsed.broken_calls
        reply.origin = origin or Origin()
        return reply


class AnyText(Space[str]):
    """The space of all strings and lists of messages. Gymnasium's Text needs an alphabet and a length."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) or (isinstance(x, list) and all(isinstance(each, Mapping) for each in x))

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        return ""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnyText)


class TextEnv(gym.Env[Any, str]):
    """A Gymnasium environment whose observations are strings or messages, and whose actions are strings."""

    observation_space = AnyText()
    action_space = AnyText()

    def _seed_episode(self, seed: int | None) -> int:
        """Seed `np_random` for a reset, and give the seed, or else draw one of training's."""
        super().reset(seed=seed)
        return int(self.np_random.integers(EVALUATION_SEEDS)) if seed is None else seed


def problem_key(prompt: TextOrMessages) -> str:
    """What two prompts share when they differ only in spaces, letter case or being messages."""
    return " ".join(text_of(prompt).split()).casefold()


def mend(text: str) -> str:
    """Replace each lone surrogate by U+FFFD, the replacement character."""
    return SURROGATE.sub("\ufffd", text)


def brief(cell: Any) -> Any:
    """A row's cell as JSON, to log. A long one is cut, since every episode of the row repeats it."""
    try:
        cell = json.loads(json.dumps(as_json(cell)), parse_constant=str)
    except (ValueError, RecursionError):  # it holds itself
        cell = type(cell).__name__
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    if len(text) > LONGEST_CELL:
        return mend(text[:LONGEST_CELL]) + "…"
    return mend(text) if SURROGATE.search(text) else cell


def show(value: Any) -> str:
    """A value and its type, short enough for a message."""
    return f"{reprlib.repr(value)} ({type(value).__name__})"


def plain(value: Any) -> Any:
    """Turn a numpy or torch value into Python's own number or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def read_number(value: Any, name: str) -> float:
    number = plain(value)
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        number = value.item()
    if not hasattr(number, "__float__") or not math.isfinite(number):
        raise UsageError(f"{name} must be a finite number, not {show(value)}.")
    return float(number)


def read_flag(value: Any, name: str) -> bool:
    if plain(value) not in (False, True):
        raise UsageError(f"{name} must be True or False, not {show(value)}.")
    return bool(value)


def read_token_rewards(values: Any, action: str, name: str) -> tuple[float, ...]:
    if not isinstance(plain(values), list | tuple):
        raise UsageError(f"{name} must be a list of numbers, not {show(values)}.")
    if not isinstance(action, Reply):
        raise UsageError(f"{name} has a number per token, but only a written action has tokens.")
    if len(values) != len(action.tokens):
        raise UsageError(f"{name} has {len(values)} numbers for a reply of {len(action.tokens)} tokens.")
    return tuple(read_number(value, f"{name}, at token {at},") for at, value in enumerate(plain(values)))


def read_reset(result: Any) -> View:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UsageError(f"reset must return (observation, info), not {show(result)}.")
    return _read_view(result[0], result[1], before=None, live=True)


def read_step(result: Any, before: View, action: str) -> Outcome:
    shape = "(observation, reward, terminated, truncated, info)"
    if isinstance(result, tuple | list) and len(result) == 4:
        raise UsageError(f"step returned 4 values, as the old gym did. It must return {shape}.")
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise UsageError(f"step must return {shape}, not {show(result)}.")
    observation, reward, terminated, truncated, info = result
    terminated, truncated = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
    view = _read_view(observation, info, before, live=not (terminated or truncated))
    success, by_token = info.get("success"), info.get("token_rewards")
    return Outcome(
        view,
        read_number(reward, "the reward"),
        terminated,
        truncated and not terminated,
        None if success is None else read_flag(success, 'info["success"]'),
        None if by_token is None else read_token_rewards(by_token, action, 'info["token_rewards"]'),
        _read_figures(info.get("rewards")),
        _read_figures(info.get("metrics")),
    )


def _read_figures(figures: Any) -> dict[str, float]:
    """The named, finite numbers of a mapping. Anything else is skipped, as the key may have another use."""
    found = {}
    for name, value in figures.items() if isinstance(figures, Mapping) else ():
        number = (
            value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
        )
        if isinstance(name, str) and isinstance(number, numbers.Real | Decimal) and math.isfinite(number):
            found[mend(name)] = float(number)
    return found


def _read_view(observation: Any, info: Any, before: View | None, live: bool) -> View:
    prompt = read_prompt(observation, "the observation")
    if not (prompt or before or isinstance(prompt, str)):
        raise UsageError("the first observation is a list without any message.")
    if not isinstance(info, Mapping):
        raise UsageError(f"info must be a dict, not {show(info)}.")
    goal = info.get("goal")
    if goal is None:
        goal = before.goal if before else None
    elif not isinstance(goal, str):
        raise UsageError(f'info["goal"] must be a string, not {show(goal)}.')
    goal = goal and mend(goal)
    rest = {
        key: mend(value) if isinstance(value, str) else value
        for key, value in info.items()
        if key not in _CONTRACT_KEYS
    }
    if (state_id := plain(rest.pop("state_id", None))) is not None:
        if not isinstance(state_id, str | int):
            raise UsageError(f'info["state_id"] must be a string or an integer, not {show(state_id)}.')
        rest["state_id"] = state_id
    new_goal = before is not None and goal != before.goal
    actions, tools = _read_actions(info.get("actions"), live), _read_tools(info.get("tools"), before)
    return view_of(prompt, tools, actions=actions, goal=goal, info=rest, new_goal=new_goal)


def read_prompt(value: Any, name: str) -> TextOrMessages:
    """A text, or a list of messages, without lone surrogates."""
    if isinstance(value, str):
        return mend(str(value))
    if not (isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value)):
        raise UsageError(f"{name} must be a string, not {show(value)}. It may also be a list of messages.")
    with blame(name):
        return _mended(read_messages(value))


def _mended(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mended(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_mended, value))
    return mend(value) if isinstance(value, str) and not value.isascii() else value


def _read_tools(tools: Any, before: View | None) -> Sequence[Schema]:
    # A game may have another use for the key, such as the names of what the player carries.
    if not isinstance(tools, list | tuple) or any(isinstance(tool, str | int) for tool in tools):
        return before.tools if before else ()
    with blame('info["tools"]'):
        return read_tools(tools)


def _read_actions(actions: Any, live: bool) -> tuple[str, ...] | None:
    if actions is None:
        return None
    # A set is refused too: its order changes from one process to the next.
    if not isinstance(plain(actions), list | tuple):
        raise UsageError(f'info["actions"] must be a list of strings, not {show(actions)}.')
    for action in actions:
        if not isinstance(action, str) or not action.strip():
            raise UsageError(f'info["actions"] must hold strings with some text, not {show(action)}.')
        if SURROGATE.search(action):  # The environment would not recognise a mended action.
            raise UsageError(
                f'info["actions"] holds {action!a}, which has half of a character (a lone surrogate). '
                'Decode bytes with errors="replace".'
            )
    if live and len(actions) == 0:
        raise UsageError(
            'info["actions"] is empty, but the episode goes on. '
            "Offer an action, end the episode, or leave the key out to have the agent write."
        )
    return tuple(map(str, actions)) or None
