"""A run's environments, divided among its workers. Every worker sees every result."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from sayso.config.objects import env_arguments
from sayso.config.schema import EnvConfig
from sayso.distributed.group import Group
from sayso.envs.batch import EnvBatch
from sayso.envs.contract import Outcome, Problem, View
from sayso.errors import SaysoError

T = TypeVar("T")


class Environments:
    """`count` environments, by index. A hang is reported before `timeout` seconds have passed."""

    def __init__(self, settings: EnvConfig, count: int, group: Group, timeout: float | None = None) -> None:
        self.settings = settings
        self.count = count
        self.group = group
        self.timeout = timeout
        self.own = range(group.rank, count, group.size)
        arguments = env_arguments(settings)
        self.batch = EnvBatch(
            settings.id, arguments, self.own, settings.parallel, timeout, settings.concurrency
        )
        self.is_concurrent = group.broadcast(self.batch.is_concurrent)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, tuple[View, Any]]:
        """Each first view, with the environment's snapshot."""
        return self._on_owners(seeds, lambda own: self._with_snapshots(self.batch.reset(own)))

    def step(self, actions: Mapping[int, str]) -> dict[int, tuple[Outcome, Any]]:
        """Each outcome, with the environment's snapshot."""
        if not self.is_concurrent:
            return self._on_owners(actions, lambda own: self._with_snapshots(self.batch.step(own)))
        self.submit(actions)
        results: dict[int, tuple[Outcome, Any]] = {}
        while left := actions.keys() - results.keys():
            results |= self.finished(left)
        return results

    def submit(self, actions: Mapping[int, str]) -> None:
        """Begin steps without waiting for them, where `is_concurrent`."""
        if own := {index: action for index, action in actions.items() if index in self.own}:
            self.batch.submit(own)

    def finished(self, indices: Iterable[int]) -> dict[int, tuple[Outcome, Any]]:
        """Wait until some of the submitted steps have ended, and give their results."""
        waited, results = dict.fromkeys(indices), dict[int, tuple[Outcome, Any]]()
        since = time.monotonic()

        def poll(own: dict[int, Any]) -> dict[int, tuple[Outcome, Any]]:
            # Workers go on exchanging while a step hangs, so no exchange ever times out.
            if self.group.size > 1 and self.timeout and time.monotonic() - since > self.timeout:
                raise SaysoError(
                    f"a step of {self.settings.id} has stalled: the others waited {self.timeout:g} s. "
                    "If it is that slow, raise distributed.timeout."
                )
            return self._with_snapshots(self.batch.finished(own))

        while not results:
            results = self._on_owners(waited, poll)
        return results

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        return self._on_owners(dict.fromkeys(indices), lambda own: self.batch.expert(list(own)))

    def fingerprint(self) -> str | None:
        """A digest of the environment's training data, or None where it gives none."""
        return self.group.broadcast(self.batch.fingerprint() if self.group.is_main else None)

    def problems(self) -> list[Problem]:
        """The environment's fixed set of problems. The list is empty where it gives none."""
        return self.group.broadcast(self.batch.problems() if self.group.is_main else [])

    def close(self) -> None:
        self.batch.close()

    def _with_snapshots(self, results: dict[int, T]) -> dict[int, tuple[T, Any]]:
        snapshots = self.batch.snapshot(list(results)) if results else {}
        return {index: (result, snapshots[index]) for index, result in results.items()}

    def _on_owners(
        self, arguments: Mapping[int, Any], call: Callable[[dict[int, Any]], dict[int, T]]
    ) -> dict[int, T]:
        """Run `call` on this worker's own environments, and gather the results of all workers."""
        own = {index: argument for index, argument in arguments.items() if index in self.own}
        shares = self.group.gather(call(own) if own else {})
        results = {index: result for share in shares for index, result in share.items()}
        return {index: results[index] for index in arguments if index in results}
