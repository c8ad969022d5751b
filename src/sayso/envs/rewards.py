"""The user's reward function, called on a batch of replies, with its results validated."""

import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sayso.envs.contract import plain, read_flag, read_number, read_token_rewards, show
from sayso.envs.tables import show_names
from sayso.errors import UsageError, blame
from sayso.importing import find_callable


@dataclass(frozen=True)
class Row:
    """A prompt with the other columns of its row."""

    source: str  # the key of env.kwargs that gave it
    number: int  # among the rows of its source, from 1
    prompt: str
    columns: Mapping[str, Any]

    def get(self, name: str) -> Any:
        """A column's value, under its name in any letter case. None where this row lacks it."""
        alike = (value for key, value in self.columns.items() if key.casefold() == name.casefold())
        return self.columns[name] if name in self.columns else next(alike, None)


class RewardFunction:
    """Calls a reward function with the columns that its signature asks for."""

    def __init__(self, reward: Callable[..., Any] | str, columns: Sequence[str]) -> None:
        self._function = find_callable(reward, "reward") if isinstance(reward, str) else reward
        if not callable(self._function):
            raise UsageError(f"reward must be a function or module:callable, not a {type(reward).__name__}.")
        self._name = _name_of(self._function)
        self._arguments = _match_arguments(self._function, [*columns, "prompts", "replies"])

    def require(self, columns: Sequence[str], source: str) -> None:
        """Refuse a second source of rows that lacks a column which the function needs."""
        with blame(source):
            _match_arguments(self._function, [*columns, "prompts", "replies"])

    def __call__(self, rows: Sequence[Row], replies: Sequence[str]) -> list[tuple[float, dict[str, Any]]]:
        """Each reply's reward, and the info that goes with it."""
        own = {"prompts": [row.prompt for row in rows], "replies": list(replies)}
        kwargs = {
            argument: own[name] if name in own else [row.get(name) for row in rows]
            for argument, name in self._arguments.items()
        }
        with blame("the reward function"):
            results = plain(self._function(**kwargs))
            if not isinstance(results, Iterable) or isinstance(results, str | Mapping | set):
                raise UsageError(f"it must return a list with a reward for each reply, not {show(results)}.")
            results = list(results)
        if len(results) != len(replies):
            raise UsageError(
                f"the reward function returned {len(results)} rewards for {len(replies)} replies."
            )
        return [_read_result(self._name, *each) for each in zip(results, rows, replies, strict=True)]


def _name_of(function: Callable[..., Any]) -> str:
    """The name under which a reward is logged: a function's own, or an object's class's."""
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "reward"


def _match_arguments(function: Callable[..., Any], offered: Sequence[str]) -> dict[str, str]:
    """For each argument that the function takes, the column that fills it. Letter case is ignored."""
    parameters = inspect.signature(function).parameters.values()
    spelling = {name.casefold(): name for name in offered}
    arguments = {}
    for each in parameters:
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        name = each.name if each.name in offered else spelling.get(each.name.casefold())
        if name is not None:
            arguments[each.name] = name
        elif each.default is each.empty:
            raise UsageError(
                f"the reward function needs {each.name!r}, which is not a column. "
                f"Its arguments may be named {show_names(offered)}."
            )
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        arguments |= {name: name for name in offered if name not in arguments.values()}
    return arguments


def _read_result(name: str, result: Any, row: Row, reply: str) -> tuple[float, dict[str, Any]]:
    whose = f"for row {row.number} ({reprlib.repr(row.prompt)})"
    info: dict[str, Any] = {}
    parts = {}
    if isinstance(result, Mapping):
        if "reward" not in result:
            raise UsageError(f"the dict {whose} has no key 'reward'. It has {show_names(result)}.")
        if result.get("success") is not None:
            info["success"] = read_flag(result["success"], f"the success {whose}")
        parts = {key: value for key, value in result.items() if key not in ("reward", "success")}
        result = result["reward"]
    if isinstance(plain(result), list | tuple):
        info["token_rewards"] = read_token_rewards(result, reply, f"the reward {whose}")
        result = sum(info["token_rewards"], 0.0)
    reward = read_number(result, f"the reward {whose}")
    return reward, info | {"rewards": {"reward" if name in parts else name: reward, **parts}}
