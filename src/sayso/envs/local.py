"""Environments that run in this process, with every answer validated."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from sayso.envs.contract import Outcome, Problem, View, mend, read_reset, read_step, show
from sayso.envs.factory import Factory, optional_method
from sayso.envs.hangs import HangWatch
from sayso.errors import SaysoError, UsageError

logger = logging.getLogger("sayso")


class LocalEnvs:
    """Environments by index. `name` is what messages call them."""

    def __init__(self, name: str, envs: Mapping[int, Any], watch: HangWatch) -> None:
        self._name = name
        self._envs = envs
        self._watch = watch
        self._skipped: set[str] = set()  # the entries of info that a warning has named
        self._seeds: dict[int, int] = {}
        self._live: dict[int, View] = {}

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        for index, seed in seeds.items():
            self._seeds[index] = int(seed)
            with self._call("reset", index):
                self._live[index] = read_reset(self._envs[index].reset(seed=int(seed)))
        return {index: self._live[index] for index in seeds}

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        if idle := [index for index in actions if index not in self._live]:
            raise SaysoError(f"{self._name}: environment {idle[0]} has no episode under way. Reset it first.")
        together = self._step_together(actions)
        outcomes = {}
        for index, action in actions.items():
            with self._call("step", index):
                result = together[index] if together else self._envs[index].step(action)
                outcome = outcomes[index] = read_step(result, self._live.pop(index), action)
            self._warn_of_skipped_figures(outcome)
            if not (outcome.terminated or outcome.truncated):
                self._live[index] = outcome.view
        return outcomes

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        return {index: self._expert_action(index) for index in indices}

    def has_expert(self, indices: Iterable[int]) -> dict[int, bool]:
        return {index: optional_method(self._envs[index], "expert_action") is not None for index in indices}

    def snapshot(self, indices: Iterable[int]) -> dict[int, Any]:
        methods = {index: optional_method(self._envs[index], "snapshot") for index in indices}
        with self._call("snapshot"):
            return {index: _as_json(method()) if method else None for index, method in methods.items()}

    def fingerprint(self, indices: Iterable[int]) -> dict[int, str | None]:
        methods = {index: optional_method(self._envs[index], "fingerprint") for index in indices}
        with self._call("fingerprint"):
            return {index: str(method()) if method else None for index, method in methods.items()}

    def problems(self, indices: Iterable[int]) -> dict[int, list[Problem]]:
        methods = {index: optional_method(self._envs[index], "problems") for index in indices}
        with self._call("problems"):
            return {index: _read_problems(method()) if method else [] for index, method in methods.items()}

    def close(self, failing: bool) -> None:
        """Close every environment. A failure is only logged, so it hides no error and loses no result."""
        envs, self._envs, errors = self._envs, {}, []
        for close in filter(None, (optional_method(env, "close") for env in envs.values())):
            try:
                with self._call("close"):
                    close()
            except SaysoError as error:
                errors.append(error)
        self._watch.close()
        # An environment that has failed, or was never reset, often cannot close.
        if errors and self._seeds and not failing:
            logger.warning("%s", errors[0])

    def _call(self, method: str, index: int | None = None) -> AbstractContextManager[None]:
        seed = "" if index is None else f" (seed {self._seeds.get(index)})"
        return self._watch.call(f"{self._name}: {method}{seed}")

    def _warn_of_skipped_figures(self, outcome: Outcome) -> None:
        for key, figures in (("rewards", outcome.rewards), ("metrics", outcome.metrics)):
            given = outcome.view.info.get(key)
            for name, value in given.items() if isinstance(given, Mapping) else ():
                entry = f'info["{key}"][{name!r}]'
                if value is not None and name not in figures and entry not in self._skipped:
                    self._skipped.add(entry)
                    message = "%s: %s is left out of the metrics, since %s is not a finite number."
                    logger.warning(message, self._name, entry, show(value))

    def _step_together(self, actions: Mapping[int, str]) -> dict[int, Any]:
        envs = [self._envs[index] for index in actions]
        if not envs or not steps_together(envs[0]):
            return {}
        with self._call("step"):
            results = list(envs[0].step_many(envs, list(actions.values())))
            if len(results) != len(envs):
                raise UsageError(f"step_many returned {len(results)} results for {len(envs)} environments.")
        return dict(zip(actions, results, strict=True))

    def _expert_action(self, index: int) -> str:
        method = optional_method(self._envs[index], "expert_action")
        if method is None:
            raise UsageError(f"{self._name} has no expert: give it a method expert_action().")
        offered = self._live[index].actions
        with self._call("expert_action", index):
            action = method()
            if not isinstance(action, str) or (offered and action not in offered):
                raise UsageError(f"{show(action)} is not an action that the agent could take.")
        return action


def _read_problems(rows: Any) -> list[Problem]:
    """The rows that `problems()` gave. Any other result means that the method has another use."""
    try:
        return [
            Problem(name, mend(text), bool(held_out)) for name, text, held_out in rows if held_out in (0, 1)
        ]
    except (TypeError, ValueError):
        return []


def _as_json(snapshot: Any) -> Any:
    """A copy, since the environment goes on changing its state while the episode waits to be logged."""

    def convert(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise UsageError(f"it must return a JSON value, but that holds {show(value)}.")
        return value.tolist()

    return json.loads(mend(json.dumps(snapshot, default=convert, ensure_ascii=False)))


def steps_together(env: Any) -> bool:
    # Only the outermost class counts, since its step_many would go round a wrapper's step.
    return hasattr(type(env), "step_many")


def build_all(
    factory: Factory, indices: Sequence[int], timeout: float | None, first: Any = None
) -> LocalEnvs:
    """Build an environment for each index. Siblings share what the first one has read."""
    envs: dict[int, Any] = {}
    watch = HangWatch(timeout)
    built = LocalEnvs(factory.id, envs, watch)
    try:
        for index in indices:
            if first is None:
                first = factory.build()
            if not envs:
                envs[index] = first
            else:
                envs[index] = (
                    first.make_sibling() if hasattr(type(first), "make_sibling") else factory.build()
                )
        if len({id(env) for env in envs.values()}) < len(envs):
            raise UsageError(f"{factory.id} returns the same environment each time. It must build a new one.")
    except BaseException:
        built.close(failing=True)
        raise
    return built
