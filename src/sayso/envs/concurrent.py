"""Environments whose steps wait on the outside, and so run at the same time."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

from sayso.envs.contract import Outcome, View
from sayso.envs.hangs import HangWatch
from sayso.envs.local import LocalEnvs, steps_together
from sayso.envs.waiting import in_thread, settle
from sayso.errors import SaysoError

T = TypeVar("T")
Actions = dict[int, str]

POLL = 0.005  # seconds for which finished steps wait for others, to be served with them
GRACE = 1.0  # seconds for which closing waits for the steps under way, and then for their environments
SHARED_BEYOND = 1024  # the environments of a process from which on they share threads


class Lanes:
    """A thread for each environment. A call that hangs does not keep the process alive."""

    def __init__(self, indices: Sequence[int], limit: int) -> None:
        self.limit = limit  # of the steps that run at once
        self.of = {index: place % max(limit, SHARED_BEYOND) for place, index in enumerate(indices)}
        self._queues: dict[int, queue.SimpleQueue[Callable[[], None] | None]] = {}

    def start(self, index: int, function: Callable[[], T]) -> Future[T]:
        """Call a function in an environment's thread, after those that were started there before."""
        if (lane := self.of[index]) not in self._queues:
            calls = self._queues[lane] = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(calls,), name="sayso-lane", daemon=True).start()
        future: Future[T] = Future()
        self._queues[lane].put(partial(settle, future, function))
        return future

    def close(self) -> None:
        for calls in self._queues.values():
            calls.put(None)

    @staticmethod
    def _serve(calls: queue.SimpleQueue[Callable[[], None] | None]) -> None:
        while call := calls.get():
            call()


class ConcurrentEnvs(LocalEnvs):
    """Steps are submitted, and fetched as they finish.

    With `threaded`, all of an environment's code runs in its lane. Otherwise only the waiting does.
    """

    def __init__(
        self, name: str, envs: Mapping[int, Any], watch: HangWatch, lanes: Lanes, threaded: bool
    ) -> None:
        super().__init__(name, envs, watch)
        self._lanes, self._threaded = lanes, threaded
        self._rewarding: dict[int, Actions] = defaultdict(dict)  # last steps, by their episodes' seed
        self._queued: deque[Actions] = deque()
        self._running: dict[Future[dict[int, Outcome]], Actions] = {}

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        if method == "submit":
            self._submit(arguments)
            return {}
        return self._finished() if method == "finished" else super().call(method, arguments)

    def _submit(self, actions: Mapping[int, str]) -> None:
        for index, action in actions.items():
            if steps_together(self.first) and self._envs[index].is_last(action):
                self._rewarding[self._seeds[index]][index] = action
            else:
                self._queued.append({index: action})

    def _finished(self) -> dict[int, Outcome]:
        """Start what can start, and give the outcomes that are there within a moment."""
        # A reward may compare the replies of a group, so it gets them together, whichever ended first.
        under_way = {
            self._seeds[index] for each in (*self._queued, *self._running.values()) for index in each
        }
        for seed in self._rewarding.keys() - under_way:
            self._queued.append(dict(sorted(self._rewarding.pop(seed).items())))
        while self._queued and len(self._running) < self._lanes.limit:
            actions = self._queued.popleft()
            started = self._start_many(actions) if steps_together(self.first) and not self._threaded else None
            self._running[self._lanes.start(min(actions), partial(self.step, actions, started))] = actions
        outcomes: dict[int, Outcome] = {}
        for future in wait(self._running, POLL).done:
            del self._running[future]
            outcomes |= future.result()
        return outcomes

    def _start_many(self, actions: Actions) -> Callable[[], Any]:
        envs = [self._envs[index] for index in actions]
        with self._guard("step"):
            return envs[0].start_many(envs, list(actions.values()))

    def reset(self, index: int, seed: int) -> View:
        return self._in_lane(index, partial(super().reset, index, seed))

    def close(self) -> list[SaysoError]:
        busy = {self._lanes.of[min(self._running[each])] for each in wait(self._running, GRACE).not_done}
        stuck = {index: env for index, env in self._envs.items() if self._lanes.of[index] in busy}
        self._envs = {index: env for index, env in self._envs.items() if index not in stuck}
        # Their `close` may end what the step waits for, or may itself wait for the step.
        closers = [LocalEnvs(self._name, {index: env}, self._watch).close for index, env in stuck.items()]
        wait(list(map(in_thread, closers)), GRACE)
        try:
            return super().close()
        finally:
            self._lanes.close()

    def _optional(self, name: str, index: int) -> Any:
        return self._in_lane(index, partial(super()._optional, name, index))

    def _in_lane(self, index: int, function: Callable[[], T]) -> T:
        return self._lanes.start(index, function).result() if self._threaded else function()
