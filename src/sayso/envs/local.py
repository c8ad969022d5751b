"""Environments that run in this process, with every answer validated."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sayso.envs.contract import Outcome, View, read_reset, read_step, show
from sayso.envs.factory import Factory, optional_method
from sayso.errors import SaysoError, UsageError, blame


class LocalEnvs:
    """Environments by index. `name` is what messages call them."""

    def __init__(self, name: str, envs: Mapping[int, Any]) -> None:
        self._name = name
        self._envs = envs
        self._seeds: dict[int, int] = {}
        self._live: dict[int, View] = {}

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        for index, seed in seeds.items():
            self._seeds[index] = int(seed)
            with blame(self._call("reset", index)):
                self._live[index] = read_reset(self._envs[index].reset(seed=int(seed)))
        return {index: self._live[index] for index in seeds}

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        if idle := [index for index in actions if index not in self._live]:
            raise SaysoError(f"{self._name}: environment {idle[0]} has no episode under way. Reset it first.")
        together = self._step_together(actions)
        outcomes = {}
        for index, action in actions.items():
            with blame(self._call("step", index)):
                result = together[index] if together else self._envs[index].step(action)
                outcome = outcomes[index] = read_step(result, self._live.pop(index), action)
            if not (outcome.terminated or outcome.truncated):
                self._live[index] = outcome.view
        return outcomes

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        return {index: self._expert_action(index) for index in indices}

    def snapshot(self, indices: Iterable[int]) -> dict[int, Any]:
        methods = {index: optional_method(self._envs[index], "snapshot") for index in indices}
        with blame(f"{self._name}: snapshot"):
            return {index: _as_json(method()) if method else None for index, method in methods.items()}

    def close(self) -> None:
        envs, self._envs = self._envs, {}
        for env in envs.values():
            if close := optional_method(env, "close"):
                close()

    def _call(self, method: str, index: int) -> str:
        return f"{self._name}: {method} (seed {self._seeds.get(index)})"

    def _step_together(self, actions: Mapping[int, str]) -> dict[int, Any]:
        envs = [self._envs[index] for index in actions]
        if not envs or not steps_together(envs[0]):
            return {}
        with blame(self._name):
            results = list(envs[0].step_many(envs, list(actions.values())))
            if len(results) != len(envs):
                raise UsageError(f"step_many returned {len(results)} results for {len(envs)} environments.")
        return dict(zip(actions, results, strict=True))

    def _expert_action(self, index: int) -> str:
        method = optional_method(self._envs[index], "expert_action")
        if method is None:
            raise UsageError(f"{self._name} has no expert: give it a method expert_action().")
        offered = self._live[index].actions
        with blame(self._call("expert_action", index)):
            action = method()
            if not isinstance(action, str) or (offered and action not in offered):
                raise UsageError(f"{show(action)} is not an action that the agent could take.")
        return action


def _as_json(snapshot: Any) -> Any:
    """A copy, since the environment goes on changing its state while the episode waits to be logged."""

    def convert(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise UsageError(f"it must return a JSON value, but that holds {show(value)}.")
        return value.tolist()

    return json.loads(json.dumps(snapshot, default=convert))


def steps_together(env: Any) -> bool:
    # Only the outermost class counts, since its step_many would go round a wrapper's step.
    return hasattr(type(env), "step_many")


def build_all(factory: Factory, indices: Sequence[int], first: Any = None) -> LocalEnvs:
    """An environment for each index. Siblings share what the first one has read."""
    envs: dict[int, Any] = {}
    for index in indices:
        if first is None:
            first = factory.build()
        if not envs:
            envs[index] = first
        else:
            envs[index] = first.make_sibling() if hasattr(type(first), "make_sibling") else factory.build()
    if len({id(env) for env in envs.values()}) < len(envs):
        raise UsageError(f"{factory.id} returns the same environment each time. It must build a new one.")
    return LocalEnvs(factory.id, envs)
