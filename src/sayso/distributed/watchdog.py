"""Names the worker that has died or stalled.

A broken collective says only that a connection closed or timed out. So a thread in each worker writes a
heartbeat to the store and reads those of the others, which shows who failed, went silent or fell behind.
"""

import atexit
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from dataclasses import dataclass, replace

import torch.distributed as dist

from sayso.distributed.failure import Failure, LostWorker, name_workers, root_cause
from sayso.distributed.ranks import RankInfo

log = logging.getLogger("sayso")

# In seconds.
INTERVAL = 0.25  # between heartbeats
SILENCE = 3.0  # once an exchange has broken, a worker without a heartbeat for this long is the cause
WARN_AFTER = 20.0  # a wait is logged after this long, and again each time that it doubles
EXIT_AFTER = 15.0  # how long a busy or stuck worker outlives a run that has failed


@dataclass(frozen=True)
class Heartbeat:
    """What a worker writes to the store, as JSON."""

    machine: str
    number: int
    exchanges: int  # how many it has entered
    stack: str  # where it is, while others wait for it
    failure: Failure | None

    def dumps(self) -> str:
        failure = self.failure and [self.failure.kind, self.failure.message, self.failure.status]
        return json.dumps(vars(self) | {"failure": failure})

    @classmethod
    def loads(cls, text: bytes) -> "Heartbeat":
        fields = json.loads(text)
        return cls(**fields | {"failure": fields["failure"] and Failure(*fields["failure"])})


class Watchdog:
    """One worker's view of the others. Only its thread calls the store, since a cut link blocks a call."""

    def __init__(self, info: RankInfo, store: dist.Store, timeout: float) -> None:
        self.name = f"Worker {info.rank} on {socket.gethostname()}"
        self._info, self._store, self._timeout = info, store, timeout
        self._others = [rank for rank in range(info.size) if rank != info.rank]
        self._heartbeats: dict[int, Heartbeat] = {}  # the latest of each other worker
        self._heard_at: dict[int, float] = {}  # when each last changed
        self._read_at = time.monotonic()  # when the store last answered
        self._exchanges = 0
        self._failure: Failure | None = None
        self._working_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sayso-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that is inside torch when Python exits aborts the process

    def wait_for_all(self) -> None:
        """Wait for every worker's first heartbeat, or name the workers that are missing."""
        started = time.monotonic()
        while missing := [rank for rank in self._others if rank not in self._heartbeats]:
            if time.monotonic() - started > self._timeout:
                raise LostWorker(
                    f"Of {self._info.size} workers, {name_workers(missing)} did not join at "
                    f"{self._info.host}:{self._info.port} within {self._timeout:g} s. Start the same "
                    "command on every machine, or ask for one machine only."
                )
            time.sleep(0.02)

    def count_exchange(self) -> None:
        self._exchanges += 1

    def report(self, failure: Failure) -> None:
        """Publish a failure, and give the others time to read it: the store may end with this process."""
        if self._failure is None:
            self._failure = failure
            time.sleep(3 * INTERVAL)

    def explain(self, error: BaseException) -> BaseException:
        """The error to raise in place of that of a broken exchange. It names the worker at fault."""
        deadline = time.monotonic() + SILENCE + 2 * INTERVAL
        while not (failure := self._reported() or self._silent()) and time.monotonic() < deadline:
            time.sleep(0.05)
        failure = failure or self._stalled() or Failure.of(error, self.name)
        self.report(replace(failure, kind="lost"))
        return failure.error(LostWorker)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(4 * INTERVAL)

    def _reported(self) -> Failure | None:
        failures = [each.failure for each in self._heartbeats.values() if each.failure]
        return root_cause(failures) if failures else None

    def _silent(self) -> Failure | None:
        if time.monotonic() - self._read_at > SILENCE:
            who = "worker 0" if self._info.rank else name_workers(self._others)
            where = f"{self._info.host}:{self._info.port}"
            cause = "the link is cut, or the run has ended there"
            return Failure("lost", f"{self.name} lost contact with {who} at {where}: {cause}.")
        silent = [rank for rank, heard_at in self._heard_at.items() if self._read_at - heard_at > SILENCE]
        cause = "stopped answering: killed, frozen, or behind a cut link"
        return Failure("lost", f"{self._describe(silent)} {cause}.") if silent else None

    def _stalled(self) -> Failure | None:
        if not (late := self._late() or self._others):
            return None
        stack = self._heartbeats[late[0]].stack
        trace = f"Traceback (most recent call last):\n{stack}\n" if stack else ""
        cause = f"stalled: the others waited {self._timeout:g} s. If the work is that slow, raise the timeout"
        return Failure("lost", f"{trace}{self._describe(late)} {cause}.")

    def _describe(self, ranks: list[int]) -> str:
        machines = sorted({self._heartbeats[rank].machine for rank in ranks})
        return f"{name_workers(ranks).capitalize()} on {', '.join(machines)}"

    def _late(self) -> list[int]:
        """The workers that have not yet entered this worker's latest exchange."""
        seen = self._heartbeats
        return [rank for rank in self._others if rank not in seen or seen[rank].exchanges < self._exchanges]

    def _run(self) -> None:
        first_warning = min(WARN_AFTER, self._timeout / 2)
        number, exchanges, since, warn_after = 0, 0, time.monotonic(), first_warning
        try:
            while not self._reported() or self._failure:
                self._beat(number := number + 1)
                if exchanges != self._exchanges or not (late := self._late()):
                    exchanges, since, warn_after = self._exchanges, time.monotonic(), first_warning
                elif (waited := time.monotonic() - since) > warn_after:
                    log.warning("%s has waited %.0f s for %s.", self.name, waited, name_workers(late))
                    warn_after *= 2
                if self._stopped.wait(INTERVAL if len(self._heartbeats) == len(self._others) else 0.05):
                    return
        except dist.DistError:
            pass  # the store is gone, which _silent() will say
        self._exit_if_stuck()

    def _beat(self, number: int) -> None:
        """Write this worker's heartbeat, and read the others'."""
        awaited = any(each.exchanges > self._exchanges for each in self._heartbeats.values())
        stack = traceback.format_stack(sys._current_frames().get(self._working_thread)) if awaited else []
        own = Heartbeat(socket.gethostname(), number, self._exchanges, "".join(stack), self._failure)
        self._store.set(str(self._info.rank), own.dumps())
        joined = [rank for rank in self._others if rank in self._heartbeats or self._store.check([str(rank)])]
        texts = self._store.multi_get([str(rank) for rank in joined]) if joined else []
        latest, now = dict(zip(joined, map(Heartbeat.loads, texts), strict=True)), time.monotonic()
        changed = {rank: now for rank, each in latest.items() if each != self._heartbeats.get(rank)}
        self._heartbeats, self._heard_at, self._read_at = latest, self._heard_at | changed, now

    def _exit_if_stuck(self) -> None:
        """End this process if it outlives a failed run. The failed worker's launcher may be elsewhere."""
        if self._stopped.wait(EXIT_AFTER) or self._failure:
            return
        failure = self._reported() or self._silent()
        if failure and failure.kind != "interrupted":
            print(failure.message, file=sys.stderr, flush=True)
            os._exit(1)
