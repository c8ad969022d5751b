"""The environments of one process, with every answer validated."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from sayso.envs.contract import Outcome, Problem, View, mend, read_prompt, read_reset, read_step, show
from sayso.envs.factory import has_async_step, optional_method
from sayso.envs.hangs import HangWatch
from sayso.envs.waiting import result_of
from sayso.errors import SaysoError, UsageError, blame

logger = logging.getLogger("sayso")


def steps_together(env: Any) -> bool:
    # Only the outermost class counts, since its step_many would bypass a wrapper's step.
    return hasattr(type(env), "step_many")


def steps_apart(env: Any) -> bool:
    """Whether its `step_many` can also be started for a few environments, and waited for later."""
    # An inherited start_many would bypass a subclass's step_many.
    return "start_many" in next((vars(each) for each in type(env).__mro__ if "step_many" in vars(each)), ())


def waits(env: Any) -> bool:
    """Whether its steps call an async function."""
    return (steps_apart(env) and env.waits) if steps_together(env) else has_async_step(env)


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
    def first(self) -> Any:
        return next(iter(self._envs.values()), None)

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
            self._live[index] = read_reset(result_of(self._envs[index].reset(seed=seed)))
        return self._live[index]

    def step(
        self, actions: Mapping[int, str], started: Callable[[], Any] | None = None
    ) -> dict[int, Outcome]:
        """`started` waits for the results of a `step_many` that has already begun."""
        if idle := [index for index in actions if index not in self._live]:
            raise SaysoError(f"{self._name}: environment {idle[0]} has no episode under way. Reset it first.")
        together = self._step_many(actions, started) if actions and steps_together(self.first) else {}
        outcomes = {}
        for index, action in actions.items():
            with self._guard("step", index):
                result = together[index] if together else result_of(self._envs[index].step(action))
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
            return result_of(method())

    def _step_many(self, actions: Mapping[int, str], started: Callable[[], Any] | None) -> dict[int, Any]:
        envs = [self._envs[index] for index in actions]
        with self._guard("step"):
            given = started() if started else envs[0].step_many(envs, list(actions.values()))
            results = list(result_of(given))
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
