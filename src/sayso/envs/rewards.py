"""The user's reward functions, called on a batch of finished episodes, with their results validated."""

import copy
import functools
import inspect
import logging
import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from sayso.chat.messages import Message, Schema, TextOrMessages, text_of
from sayso.envs import waiting
from sayso.envs.contract import Reply, plain, read_flag, read_number, read_token_rewards, show
from sayso.envs.reward_model import as_classifier
from sayso.envs.tables import show_names
from sayso.errors import UsageError, blame
from sayso.importing import find_callable

# What TRL's GRPOTrainer passes besides `prompts` and the columns.
_OF_TRL = ("completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Row:
    """A prompt with the other columns of its row."""

    source: str  # the key of env.kwargs that gave it
    number: int  # among the rows of its source, from 1
    prompt: TextOrMessages
    columns: Mapping[str, Any]

    def get(self, name: str) -> Any:
        """A column's value, under its name in any letter case. None where this row lacks it."""
        alike = (value for key, value in self.columns.items() if key.casefold() == name.casefold())
        return self.columns[name] if name in self.columns else next(alike, None)


@dataclass
class Attempt:
    """An episode on one row: the replies, and all that was added to the conversation."""

    row: Row
    replies: list[Reply] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # to log
    columns: dict[str, Any] = field(default_factory=dict)  # to log beside the row's own

    @property
    def completion(self) -> TextOrMessages:
        """What the model added, in the form of the prompt."""
        return self.replies[-1] if isinstance(self.row.prompt, str) else copy.deepcopy(self.messages)

    @property
    def name(self) -> str:
        return f"row {self.row.number} ({reprlib.repr(text_of(self.row.prompt))})"


@dataclass(frozen=True)
class Verdict:
    """What one reward function says of one attempt."""

    reward: float
    token_rewards: tuple[float, ...] | None = None
    success: bool | None = None
    parts: Mapping[str, Any] = field(default_factory=dict)  # further numbers, which are only logged


class Rewards:
    """The weighted sum of one or more reward functions. Any thread may call it."""

    def __init__(self, reward: Any, weights: Any, columns: Sequence[str], tools: Sequence[Schema]) -> None:
        is_list = isinstance(reward, list | tuple)
        if is_list and not reward:
            raise UsageError("reward is an empty list.")
        self._functions = [
            RewardFunction(as_classifier(each, tools), columns, in_list=is_list)
            for each in (reward if is_list else [reward])
        ]
        names = [function.name for function in self._functions]
        self._names = [
            f"{name}_{names[: at + 1].count(name)}" if name in names[:at] else name
            for at, name in enumerate(names)
        ]
        weights = [1.0] * len(names) if weights is None else plain(weights)
        if not isinstance(weights, list | tuple):
            raise UsageError(f"reward_weights must be a list of numbers, not {show(weights)}.")
        if len(weights) != len(names):
            raise UsageError(
                f"reward_weights needs one weight for each reward. It has {len(weights)}, "
                f"and reward has {len(names)}: {', '.join(self._names)}."
            )
        self._weights = [read_number(weight, "each of reward_weights") for weight in weights]
        self.waits = any(function.waits for function in self._functions)
        self._has_warned = False

    def require(self, columns: Sequence[str], source: str) -> None:
        """Refuse a second source of rows that lacks a column which a function needs."""
        with blame(source):
            for function in self._functions:
                function.match_arguments(columns)

    def start(self, attempts: Sequence[Attempt]) -> Callable[[], list[tuple[float, dict[str, Any]]]]:
        """Call the functions. What it returns waits for the async ones, and gives the rewards and infos."""
        started = [function.start(attempts) for function in self._functions]

        def wait() -> list[tuple[float, dict[str, Any]]]:
            verdicts = [
                each.read(call, attempts) for each, call in zip(self._functions, started, strict=True)
            ]
            return [self._total(*each) for each in zip(attempts, zip(*verdicts, strict=True), strict=True)]

        return wait

    def _total(self, attempt: Attempt, verdicts: Sequence[Verdict | None]) -> tuple[float, dict[str, Any]]:
        given = [
            (name, weight, verdict)
            for name, weight, verdict in zip(self._names, self._weights, verdicts, strict=True)
            if verdict is not None
        ]
        if not (given or self._has_warned):
            self._has_warned = True
            message = "Every reward function gave None for %s. Nothing is learned from such a reply."
            logging.getLogger("sayso").warning(message, attempt.name)
        logged: dict[str, Any] = {}
        for name, _, verdict in given:
            logged["reward" if name in verdict.parts else name] = verdict.reward
            for key, value in verdict.parts.items():
                is_taken = key in logged or (key != name and key in self._names)
                logged[f"{name}/{key}" if is_taken else key] = value
        info: dict[str, Any] = {"rewards": logged} if given else {"unjudged": True}
        if flags := [verdict.success for _, _, verdict in given if verdict.success is not None]:
            info["success"] = all(flags)
        if by_token := [[w * x for x in each.token_rewards] for _, w, each in given if each.token_rewards]:
            info["token_rewards"] = tuple(map(math.fsum, zip(*by_token, strict=True)))
        info |= {key: value for key in ("metrics", "columns") if (value := getattr(attempt, key))}
        return math.fsum(weight * verdict.reward for _, weight, verdict in given), info


class RewardFunction:
    """Calls a reward function with the arguments that its signature asks for."""

    def __init__(self, reward: Callable[..., Any] | str, columns: Sequence[str], in_list: bool) -> None:
        self._function = find_callable(reward, "reward") if isinstance(reward, str) else reward
        if not callable(self._function):
            raise UsageError(f"reward must be a function or module:callable, not a {type(reward).__name__}.")
        self.name = _name_of(self._function)
        self.waits = waiting.is_async(self._function)
        self._in_list = in_list
        self._title = f"the reward function {self.name}" if in_list else "the reward function"
        self._columns = columns
        self._arguments = self.match_arguments(columns)

    def match_arguments(self, columns: Sequence[str]) -> dict[str, str]:
        """For each argument that the function takes, the name of what fills it. Letter case is ignored."""
        parameters = inspect.signature(self._function).parameters
        offered = [*columns, "prompts", "replies", *_OF_TRL]
        spelling = {name.casefold(): name for name in offered}
        arguments = {}
        for each in parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            name = each.name if each.name in offered else spelling.get(each.name.casefold())
            if name is not None:
                arguments[each.name] = name
            elif each.default is each.empty:
                raise UsageError(
                    f"{self._title} needs {each.name!r}, which is not a column. "
                    f"Its arguments may be named {show_names(offered)}."
                )
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            # A function that names `replies` is not TRL's, and may take all its other arguments for lists.
            rest = offered[: -len(_OF_TRL)] if "replies" in parameters else offered
            arguments |= {name: name for name in rest if name not in arguments.values()}
        return arguments

    def start(self, attempts: Sequence[Attempt]) -> Future[Any]:
        kwargs = {argument: self._value(name, attempts) for argument, name in self._arguments.items()}
        with blame(self._title):
            results = self._function(**kwargs)
        return waiting.start(results) if inspect.isawaitable(results) else waiting.done(results)

    def read(self, call: Future[Any], attempts: Sequence[Attempt]) -> list[Verdict | None]:
        """The verdict on each attempt. It is None where the function does not apply."""
        with blame(self._title):
            results = plain(call.result())
            if not isinstance(results, Iterable) or isinstance(results, str | Mapping | set):
                raise UsageError(f"it must return a list with a reward for each reply, not {show(results)}.")
            results = list(results)
        if len(results) != len(attempts):
            raise UsageError(f"{self._title} returned {len(results)} rewards for {len(attempts)} replies.")
        whose = f"of {self.name} for" if self._in_list else "for"
        return [
            None if result is None and self._in_list else _read(result, each, f"{whose} {each.name}")
            for result, each in zip(results, attempts, strict=True)
        ]

    def _value(self, name: str, attempts: Sequence[Attempt]) -> Any:
        def log_metric(name: str, value: float) -> None:
            for each in attempts:
                each.metrics[name] = value

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for each, value in zip(attempts, values, strict=True):
                each.columns[column] = value

        origin = attempts[0].replies[-1].origin
        own: dict[str, Callable[[], Any]] = {
            "prompts": lambda: [copy.deepcopy(each.row.prompt) for each in attempts],
            "replies": lambda: [each.replies[-1] for each in attempts],
            "completions": lambda: [each.completion for each in attempts],
            "completion_ids": lambda: [
                [t for reply in each.replies for t in reply.tokens] for each in attempts
            ],
            "trainer_state": lambda: SimpleNamespace(global_step=origin.update, max_steps=origin.updates),
            "log_metric": lambda: log_metric,
            "log_extra": lambda: log_extra,
        }
        if name in own and not (name in _OF_TRL and name in self._columns):
            return own[name]()
        return [each.row.get(name) for each in attempts]


def _name_of(function: Callable[..., Any]) -> str:
    """The name under which a reward is logged: a function's own, or an object's class's."""
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "reward"


def _read(result: Any, attempt: Attempt, whose: str) -> Verdict:
    success, token_rewards, parts = None, None, {}
    if isinstance(result, Mapping):
        if "reward" not in result:
            raise UsageError(f"the dict {whose} has no key 'reward'. It has {show_names(result)}.")
        if result.get("success") is not None:
            success = read_flag(result["success"], f"the success {whose}")
        parts = {key: value for key, value in result.items() if key not in ("reward", "success")}
        result = result["reward"]
    if isinstance(plain(result), list | tuple):
        token_rewards = read_token_rewards(result, attempt.replies[-1], f"the reward {whose}")
        result = sum(token_rewards, 0.0)
    return Verdict(read_number(result, f"the reward {whose}"), token_rewards, success, parts)
