"""Who is alive, and who is late.

A broken collective says only that a connection closed or timed out. So each worker also keeps a status
in the store, from a thread of its own, and reads the others'. That is what turns the error into a name.
"""

import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from dataclasses import asdict, dataclass, replace

import torch.distributed as dist

from sayso.distributed.failure import Failure, LostWorker, name_workers
from sayso.distributed.ranks import RankInfo, is_loopback
from sayso.errors import UsageError

log = logging.getLogger("sayso")

# In seconds.
PULSE = 0.25
SILENCE = 3.0  # once an exchange has broken, a worker that is quiet for this long is the cause
NOTICE = 20.0  # a wait is logged after this long, and again each time that it doubles
LINGER = 15.0  # how long a busy or stuck worker outlives a run that has failed


@dataclass(frozen=True)
class Status:
    machine: str
    beat: int = 0
    reached: int = 0  # exchanges entered so far
    stack: str = ""  # where it is, while others wait for it
    failure: Failure | None = None

    @classmethod
    def parse(cls, text: bytes) -> "Status":
        fields = json.loads(text)
        return cls(**fields | {"failure": fields["failure"] and Failure(**fields["failure"])})


def serve_store(host: str, port: int) -> dist.TCPStore:
    """Opens the meeting point. A loopback host listens on loopback only, which torch does not see to."""
    try:
        if not is_loopback(host):
            return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
        listener = socket.create_server((host, port))
        port = listener.getsockname()[1]
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    except (OSError, dist.DistNetworkError) as error:
        raise UsageError(f"The workers cannot meet on port {port}: {error}. Choose another port.") from None


class Watchdog:
    """Only its thread touches the store, since any call to the store can block for good on a cut link."""

    def __init__(self, place: RankInfo, store: dist.Store, timeout: float) -> None:
        self.name = f"Worker {place.rank} on {socket.gethostname()}"
        self._place, self._store, self._timeout = place, store, timeout
        self._others = [rank for rank in range(place.size) if rank != place.rank]
        self._statuses: dict[int, Status] = {}
        self._heard: dict[int, float] = {}
        self._contact = time.monotonic()
        self._reached = 0
        self._failure: Failure | None = None
        self._watched = threading.get_ident()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sayso-watch", daemon=True)
        self._thread.start()

    def await_everyone(self) -> None:
        started = time.monotonic()
        while missing := [rank for rank in self._others if rank not in self._statuses]:
            if time.monotonic() - started > self._timeout:
                raise LostWorker(
                    f"Of {self._place.size} workers, {name_workers(missing)} did not join at "
                    f"{self._place.host}:{self._place.port} within {self._timeout:g} s. Start the same "
                    "command on every machine, or ask for one machine only."
                )
            time.sleep(0.02)

    def advance(self) -> None:
        self._reached += 1

    def report(self, failure: Failure) -> None:
        """Tells the others, and gives them time to read it before the store goes with this process."""
        if self._failure is None:
            self._failure = failure
            time.sleep(3 * PULSE)

    def explain(self, error: BaseException) -> BaseException:
        """The error to raise in place of a broken exchange."""
        deadline = time.monotonic() + SILENCE + 2 * PULSE
        while not (failure := self._reported() or self._silent()) and time.monotonic() < deadline:
            time.sleep(0.05)
        failure = failure or self._stalled() or Failure.of(error, self.name)
        self.report(replace(failure, kind="lost"))
        return failure.error(LostWorker)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(4 * PULSE)

    def _reported(self) -> Failure | None:
        failures = [status.failure for status in self._statuses.values() if status.failure]
        return min(failures, key=lambda failure: failure.kind == "lost", default=None)

    def _silent(self) -> Failure | None:
        if time.monotonic() - self._contact > SILENCE:
            keeper = "worker 0" if self._place.rank else name_workers(self._others)
            where = f"{self._place.host}:{self._place.port}"
            cause = "the link is cut, or the run has ended there"
            return Failure("lost", f"{self.name} lost contact with {keeper} at {where}: {cause}.")
        silent = [rank for rank, heard in self._heard.items() if self._contact - heard > SILENCE]
        cause = "stopped answering: killed, frozen, or behind a cut link"
        return Failure("lost", f"{self._name(silent)} {cause}.") if silent else None

    def _stalled(self) -> Failure | None:
        if not (late := self._late() or self._others):
            return None
        stack = self._statuses[late[0]].stack
        trace = f"Traceback (most recent call last):\n{stack}\n" if stack else ""
        cause = f"stalled: the others waited {self._timeout:g} s. If the work is that slow, raise the timeout"
        return Failure("lost", f"{trace}{self._name(late)} {cause}.")

    def _name(self, ranks: list[int]) -> str:
        machines = sorted({self._statuses[rank].machine for rank in ranks})
        return f"{name_workers(ranks).capitalize()} on {', '.join(machines)}"

    def _late(self) -> list[int]:
        known = self._statuses
        return [rank for rank in self._others if rank not in known or known[rank].reached < self._reached]

    def _run(self) -> None:
        beat, seen, since, notice = 0, 0, time.monotonic(), NOTICE
        try:
            while not self._reported() or self._failure:
                self._pulse(beat := beat + 1)
                if seen != self._reached or not self._late():
                    seen, since, notice = self._reached, time.monotonic(), NOTICE
                elif time.monotonic() - since > min(notice, notice / NOTICE * self._timeout / 2):
                    waited, late = time.monotonic() - since, name_workers(self._late())
                    log.warning("%s has waited %.0f s for %s.", self.name, waited, late)
                    notice *= 2
                if self._stopped.wait(PULSE if len(self._statuses) == len(self._others) else 0.05):
                    return
        except dist.DistError:
            pass  # the store is gone, which _silent() will say
        self._end_if_stuck()

    def _pulse(self, beat: int) -> None:
        awaited = any(status.reached > self._reached for status in self._statuses.values())
        stack = "".join(traceback.format_stack(sys._current_frames().get(self._watched))) if awaited else ""
        own = Status(socket.gethostname(), beat, self._reached, stack, self._failure)
        self._store.set(str(self._place.rank), json.dumps(asdict(own)))
        present = [rank for rank in self._others if rank in self._statuses or self._store.check([str(rank)])]
        texts = self._store.multi_get([str(rank) for rank in present]) if present else []
        statuses = dict(zip(present, map(Status.parse, texts), strict=True))
        now = time.monotonic()
        changed = {rank: now for rank, status in statuses.items() if status != self._statuses.get(rank)}
        self._statuses, self._heard, self._contact = statuses, self._heard | changed, now

    def _end_if_stuck(self) -> None:
        """The run has failed elsewhere. On another machine, no launcher would end this worker."""
        if self._stopped.wait(LINGER) or self._failure:
            return
        failure = self._reported() or self._silent()
        if failure and failure.kind != "interrupted":
            print(failure.message, file=sys.stderr, flush=True)
            os._exit(1)
