"""Running environments: a batch that is reset and stepped by index, with every answer validated."""

import json
import logging
import os
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any, Self

from sayso.envs.contract import (
    EVALUATION_SEEDS,
    Outcome,
    Problem,
    Reply,
    View,
    mend,
    read_prompt,
    read_reset,
    read_step,
    show,
)
from sayso.envs.factory import Factory, find_factory, optional_method, require_methods
from sayso.envs.hangs import HangWatch
from sayso.envs.remote import RemoteEnvs
from sayso.errors import SaysoError, UsageError, blame

logger = logging.getLogger("sayso")


class EnvBatch:
    """An environment for each index. A call may name any of the indices, and nothing resets by itself.

    `parallel` spreads the environments over subprocesses: True for one a core, or their number.
    A call that takes 30 seconds, or half of `timeout`, is logged with the line at which it waits.
    """

    def __init__(
        self,
        id: str,
        kwargs: Mapping[str, Any] | None,
        indices: Sequence[int],
        parallel: bool | int = False,
        timeout: float | None = None,
    ) -> None:
        self.indices = tuple(indices)
        build = partial(_build, find_factory(id, kwargs), timeout)
        processes = min((os.cpu_count() or 1) if parallel is True else int(parallel), len(self.indices))
        if processes:
            with closing(build(self.indices[:1])) as first:
                if first.steps_together:  # step_many expects the whole batch, so it stays in this process.
                    processes = 0
        self._envs = RemoteEnvs(id, build, self.indices, processes) if processes else build(self.indices)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        return self._envs.call("reset", seeds)

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        return self._envs.call("step", actions)

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        """What each environment's `expert_action()` would do now."""
        return self._envs.call("expert", dict.fromkeys(indices))

    def snapshot(self, indices: Iterable[int]) -> dict[int, Any]:
        """Each environment's `snapshot()`, or None where it has no such method."""
        return self._envs.call("snapshot", dict.fromkeys(indices))

    def has_expert(self) -> bool:
        return bool(self._ask_first("has_expert"))

    def fingerprint(self) -> str | None:
        """The environment's `fingerprint()`, a digest of its training data, or None without one."""
        return self._ask_first("fingerprint")

    def problems(self) -> list[Problem]:
        """The environment's `problems()`. The list is empty where it has no such method."""
        return self._ask_first("problems") or []

    def close(self) -> None:
        """Close every environment. A failure is only logged, so it hides no error and loses no result."""
        errors = self._envs.close()
        if errors and sys.exception() is None:  # An environment that has failed often cannot close.
            logger.warning("%s", errors[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask_first(self, method: str) -> Any:
        return next(iter(self._envs.call(method, dict.fromkeys(self.indices[:1])).values()), None)


class LocalEnvs:
    """The environments of one process, by index. `name` is what messages call them."""

    def __init__(self, name: str, envs: Mapping[int, Any], watch: HangWatch) -> None:
        self._name = name
        self._envs = envs
        self._watch = watch
        self._seeds: dict[int, int] = {}
        self._live: dict[int, View] = {}  # the latest view of each episode under way
        self._skipped: set[str] = set()  # the entries of info that a warning has named

    @property
    def steps_together(self) -> bool:
        # Only the outermost class counts, since its step_many would bypass a wrapper's step.
        return hasattr(type(next(iter(self._envs.values()), None)), "step_many")

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Call one of the methods below for each index, with that index's argument."""
        if method == "step":
            return self.step(arguments)
        if method == "reset":
            return {index: self.reset(index, int(seed)) for index, seed in arguments.items()}
        return {index: getattr(self, method)(index) for index in arguments}

    def reset(self, index: int, seed: int) -> View:
        self._seeds[index] = seed
        with self._guard("reset", index):
            self._live[index] = read_reset(self._envs[index].reset(seed=seed))
        return self._live[index]

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        if idle := [index for index in actions if index not in self._live]:
            raise SaysoError(f"{self._name}: environment {idle[0]} has no episode under way. Reset it first.")
        together = self._step_many(actions) if actions and self.steps_together else {}
        outcomes = {}
        for index, action in actions.items():
            with self._guard("step", index):
                result = together[index] if together else self._envs[index].step(action)
                outcome = outcomes[index] = read_step(result, self._live.pop(index), action)
            self._warn_of_skipped_figures(outcome)
            if not (outcome.terminated or outcome.truncated):
                self._live[index] = outcome.view
        return outcomes

    def has_expert(self, index: int) -> bool:
        return optional_method(self._envs[index], "expert_action") is not None

    def expert(self, index: int) -> str:
        if not self.has_expert(index):
            raise UsageError(f"{self._name} has no expert: give it a method expert_action().")
        action, offered = self._optional("expert_action", index), self._live[index].actions
        with self._guard("expert_action", index):
            if not isinstance(action, str) or (offered and action not in offered):
                raise UsageError(f"{show(action)} is not an action that the agent could take.")
        return mend(action)

    def snapshot(self, index: int) -> Any:
        """A copy, since the environment goes on changing its state while the episode waits to be logged."""
        if (snapshot := self._optional("snapshot", index)) is None:
            return None
        with blame(f"{self._name}: snapshot"):
            return json.loads(mend(json.dumps(snapshot, default=_as_list, ensure_ascii=False)))

    def fingerprint(self, index: int) -> str | None:
        return None if (digest := self._optional("fingerprint", index)) is None else str(digest)

    def problems(self, index: int) -> list[Problem]:
        rows = self._optional("problems", index) or ()
        try:
            known = [(name, text, held) for name, text, held in rows if held in (0, 1)]
            return [Problem(name, read_prompt(text, name), bool(held)) for name, text, held in known]
        except (TypeError, ValueError):  # The environment has another use for a method of this name.
            return []

    def close(self) -> list[SaysoError]:
        """Close every environment, and return the failures of those that were ever reset."""
        errors = []
        for index in self._envs:
            try:
                self._optional("close", index)
            except SaysoError as error:
                errors += [error] if index in self._seeds else []
        self._envs = {}
        self._watch.close()
        return errors

    def _guard(self, method: str, index: int | None = None) -> AbstractContextManager[None]:
        seed = f" (seed {self._seeds[index]})" if index in self._seeds else ""
        return self._watch.call(f"{self._name}: {method}{seed}")

    def _optional(self, name: str, index: int) -> Any:
        """Call an optional method. The result is None where the environment lacks it."""
        if (method := optional_method(self._envs[index], name)) is None:
            return None
        with self._guard(name, index):
            return method()

    def _step_many(self, actions: Mapping[int, str]) -> dict[int, Any]:
        envs = [self._envs[index] for index in actions]
        with self._guard("step"):
            results = list(envs[0].step_many(envs, list(actions.values())))
            if len(results) != len(envs):
                raise UsageError(f"step_many returned {len(results)} results for {len(envs)} environments.")
        return dict(zip(actions, results, strict=True))

    def _warn_of_skipped_figures(self, outcome: Outcome) -> None:
        for key, figures in (("rewards", outcome.rewards), ("metrics", outcome.metrics)):
            given = outcome.view.info.get(key)
            for name, value in given.items() if isinstance(given, Mapping) else ():
                entry = f'info["{key}"][{name!r}]'
                if value is not None and name not in figures and entry not in self._skipped:
                    self._skipped.add(entry)
                    message = "%s: %s is left out of the metrics, which take named, finite numbers. It is %s."
                    logger.warning(message, self._name, entry, show(value))


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise UsageError(f"it must return a JSON value, but that holds {show(value)}.")
    return value.tolist()


def _build(factory: Factory, timeout: float | None, indices: Sequence[int]) -> LocalEnvs:
    """Build an environment for each index. Siblings share what the first one has read."""
    envs: dict[int, Any] = {}
    watch = HangWatch(timeout)
    built = LocalEnvs(factory.id, envs, watch)
    try:
        for index in indices:
            first: Any = next(iter(envs.values()), None)
            with watch.waiting(f"{factory.id}: the constructor"):
                envs[index] = (
                    first.make_sibling() if hasattr(type(first), "make_sibling") else factory.build()
                )
        if len({id(env) for env in envs.values()}) < len(envs):
            raise UsageError(f"{factory.id} returns the same environment each time. It must build a new one.")
    except BaseException:
        built.close()
        raise
    return built


def check(env: Any) -> list[str]:
    """Tell users what is wrong with their environment, by playing the start of three episodes twice.

    A breach of the contract raises a UsageError. What would only spoil a run is logged and returned.
    """
    require_methods(env)
    name = type(getattr(env, "unwrapped", env)).__name__
    with closing(HangWatch()) as watch:
        envs = LocalEnvs(name, {0: env}, watch)
        first, second = ([_play(envs, seed) for seed in (0, 1, EVALUATION_SEEDS)] for _ in range(2))
    warnings = []
    if first != second:
        warnings.append(
            f"{name}: the same seed and actions gave different episodes, so runs will not repeat or resume "
            "exactly. Call super().reset(seed=seed), draw from self.np_random, and reset all state."
        )
    if any(len(set(actions)) < len(actions) for episode in first for _, actions, *_ in episode):
        warnings.append(f'{name}: info["actions"] lists an action twice, which doubles its probability.')
    for warning in warnings:
        logger.warning(warning)
    return warnings


def _play(envs: LocalEnvs, seed: int, steps: int = 20) -> list[tuple[Any, ...]]:
    """What random play sees and earns in an episode's first steps."""
    choose, reply = random.Random(seed).choice, Reply("hello", tokens=[0], pieces=["hello"])
    view = envs.reset(0, seed)
    seen: list[tuple[Any, ...]] = [(view.prompt, view.actions or (), view.goal)]
    for _ in range(steps):
        outcome = envs.step({0: choose(view.actions) if view.actions else reply})[0]
        view = outcome.view
        seen.append((view.prompt, view.actions or (), view.goal, outcome.reward))
        if outcome.terminated or outcome.truncated:
            break
    return seen
