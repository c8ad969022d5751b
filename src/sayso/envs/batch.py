"""Running environments: a batch that is reset and stepped by index."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self

from sayso.envs.concurrent import ConcurrentEnvs, Lanes
from sayso.envs.contract import Outcome, Problem, View
from sayso.envs.factory import Factory, find_factory
from sayso.envs.hangs import HangWatch
from sayso.envs.local import LocalEnvs, steps_apart, steps_together, waits
from sayso.envs.remote import RemoteEnvs
from sayso.errors import UsageError

logger = logging.getLogger("sayso")


class EnvBatch:
    """An environment for each index. A call may name any of the indices, and nothing resets by itself.

    `parallel` spreads the environments over subprocesses: True for one a core, or their number.
    A call that takes 30 seconds, or half of `timeout`, is logged with the line at which it waits.
    With a `concurrency` above 1, that many steps of a process run at once, if `parallel` or async.
    """

    def __init__(
        self,
        id: str,
        kwargs: Mapping[str, Any] | None,
        indices: Sequence[int],
        parallel: bool | int = False,
        timeout: float | None = None,
        concurrency: int = 1,
    ) -> None:
        self.indices = tuple(indices)
        build, threaded = partial(_build, find_factory(id, kwargs), timeout, concurrency), bool(parallel)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        processes = min(cores if parallel is True else int(parallel), len(self.indices))
        if processes:
            with closing(build(False, self.indices[:1])) as one:
                if steps_together(one.first):  # step_many expects the whole batch, so it stays here.
                    processes, threaded = 0, steps_apart(one.first)
        build = partial(build, threaded and concurrency > 1)
        self._envs = RemoteEnvs(id, build, self.indices, processes) if processes else build(self.indices)
        self.is_concurrent = concurrency > 1 and (bool(processes) or isinstance(self._envs, ConcurrentEnvs))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        return self._envs.call("reset", seeds)

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        return self._envs.call("step", actions)

    def submit(self, actions: Mapping[int, str]) -> None:
        """Begin steps without waiting for them, where `is_concurrent`."""
        self._envs.call("submit", actions)

    def finished(self, indices: Iterable[int]) -> dict[int, Outcome]:
        """Those of the submitted steps that end within a moment. There may be none."""
        return self._envs.call("finished", dict.fromkeys(indices))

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


def _build(
    factory: Factory, timeout: float | None, concurrency: int, threaded: bool, indices: Sequence[int]
) -> LocalEnvs:
    """Build an environment for each index, in its own thread if `threaded`."""
    envs: dict[int, Any] = {}
    watch, lanes = HangWatch(timeout), Lanes(indices, concurrency)

    def make() -> Any:
        first: Any = next(iter(envs.values()), None)  # siblings share what the first one has read
        with watch.waiting(f"{factory.id}: the constructor"):
            return first.make_sibling() if hasattr(type(first), "make_sibling") else factory.build()

    try:
        for index in indices:
            envs[index] = lanes.start(index, make).result() if threaded else make()
        if len({id(env) for env in envs.values()}) < len(envs):
            raise UsageError(f"{factory.id} returns the same environment each time. It must build a new one.")
    except BaseException:
        ConcurrentEnvs(factory.id, envs, watch, lanes, threaded).close()
        raise
    first: Any = next(iter(envs.values()), None)
    if threaded and steps_apart(first):
        first.use_threads()
    if threaded or (concurrency > 1 and envs and waits(first)):
        return ConcurrentEnvs(factory.id, envs, watch, lanes, threaded)
    return LocalEnvs(factory.id, envs, watch)
