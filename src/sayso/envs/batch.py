"""Several copies of one environment, reset and stepped by index."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from sayso.envs.contract import Outcome, Problem, View
from sayso.envs.factory import Factory, find_factory
from sayso.envs.hangs import HangWatch
from sayso.envs.local import LocalEnvs, build_all, steps_together
from sayso.envs.remote import RemoteEnvs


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
        processes = (os.cpu_count() or 1) if parallel is True else int(parallel)
        self._envs = _open(find_factory(id, kwargs), self.indices, min(processes, len(self.indices)), timeout)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        return self._envs.reset(seeds)

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        return self._envs.step(actions)

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        """What each environment's `expert_action()` would do now."""
        return self._envs.expert(indices)

    def has_expert(self) -> bool:
        return any(self._envs.has_expert(self.indices[:1]).values())

    def snapshot(self, indices: Iterable[int]) -> dict[int, Any]:
        """Each environment's `snapshot()`, or None where it has no such method."""
        return self._envs.snapshot(indices)

    def fingerprint(self) -> str | None:
        """The environment's `fingerprint()`, a digest of its training data, or None without one."""
        return next(iter(self._envs.fingerprint(self.indices[:1]).values()), None)

    def problems(self) -> list[Problem]:
        """The environment's `problems()`. The list is empty where it has no such method."""
        return next(iter(self._envs.problems(self.indices[:1]).values()), [])

    def close(self) -> None:
        self._envs.close(failing=sys.exception() is not None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(
    factory: Factory, indices: Sequence[int], processes: int, timeout: float | None
) -> LocalEnvs | RemoteEnvs:
    if processes < 1:
        return build_all(factory, indices, timeout)
    first = factory.build()
    if steps_together(first):  # Its step_many expects the whole batch, so it stays in this process.
        return build_all(factory, indices, timeout, first)
    LocalEnvs(factory.id, {0: first}, HangWatch()).close(failing=False)
    return RemoteEnvs(factory, indices, processes, timeout)
