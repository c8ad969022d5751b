"""Several copies of one environment, reset and stepped by index."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from sayso.envs.contract import Outcome, View
from sayso.envs.factory import Factory, find_factory
from sayso.envs.local import LocalEnvs, build_all, steps_together
from sayso.envs.remote import RemoteEnvs


class EnvBatch:
    """An environment for each index. A call may name any of the indices, and nothing resets by itself.

    `parallel` spreads the environments over subprocesses: True for one a core, or their number.
    """

    def __init__(
        self, id: str, kwargs: Mapping[str, Any] | None, indices: Sequence[int], parallel: bool | int = False
    ) -> None:
        self.indices = tuple(indices)
        processes = (os.cpu_count() or 1) if parallel is True else int(parallel)
        self._envs = _open(find_factory(id, kwargs), self.indices, min(processes, len(self.indices)))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, View]:
        return self._envs.reset(seeds)

    def step(self, actions: Mapping[int, str]) -> dict[int, Outcome]:
        return self._envs.step(actions)

    def expert(self, indices: Iterable[int]) -> dict[int, str]:
        """What each environment's `expert_action()` would do now."""
        return self._envs.expert(indices)

    def snapshot(self, indices: Iterable[int]) -> dict[int, Any]:
        """Each environment's `snapshot()`, or None where it has no such method."""
        return self._envs.snapshot(indices)

    def close(self) -> None:
        self._envs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open(factory: Factory, indices: Sequence[int], processes: int) -> LocalEnvs | RemoteEnvs:
    if processes < 1:
        return build_all(factory, indices)
    first = factory.build()
    if steps_together(first):  # Its step_many expects the whole batch, so it stays in this process.
        return build_all(factory, indices, first)
    LocalEnvs(factory.id, {0: first}).close()
    return RemoteEnvs(factory, indices, processes)
