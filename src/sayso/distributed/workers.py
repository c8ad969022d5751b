"""The worker processes of one machine, as their launcher sees them.

They get torchrun's environment and meet in torch's store, but jobs and answers go through private pipes,
so that no other user of the machine can send them a pickle.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil
import torch

from sayso.distributed.failure import Failure, name_workers
from sayso.distributed.ranks import LOOPBACK, RankInfo
from sayso.distributed.watchdog import serve_store
from sayso.errors import UsageError

MOST_WORKERS = 256  # on one machine

# In seconds.
POLL = 0.1
SETTLE = 2.0  # how long a consequence waits for its cause to be reported
FROZEN = 10.0  # how long a worker may stay stopped by a signal

_HERE = Path(__file__).parent
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from sayso.distributed.worker import serve; serve(int(sys.argv[2]))"
)


@dataclass(frozen=True)
class Rendezvous:
    """Where the launchers of several machines meet. The one that starts rank 0 keeps the store."""

    host: str
    port: int
    size: int  # workers on all machines
    first_rank: int  # of this machine's workers


def check_workers(workers: int) -> None:
    if not isinstance(workers, int) or not 1 <= workers <= MOST_WORKERS:
        raise UsageError(f"workers must be from 1 to {MOST_WORKERS} on one machine, not {workers!r}.")


class Worker:
    """One worker process, which leads a process group of its own so that its children end with it."""

    def __init__(self, rank: int, variables: Mapping[str, str], cwd: str | Path | None) -> None:
        self.rank = rank
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", _START, str(_HERE.parents[1]), str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, env=variables, cwd=cwd, pass_fds=[theirs.fileno()], start_new_session=True
            )
        # One thread keeps jobs and answers in step, even if the caller is interrupted between the two.
        self._courier = ThreadPoolExecutor(1)
        self._moved = time.monotonic()

    def ask(self, message: tuple) -> Future:
        return self._courier.submit(self._deliver, message)

    def failure(self, answer: Future) -> Failure | None:
        """What has gone wrong so far, if anything."""
        status = self.process.poll()
        if status is None and not answer.done():
            return self._frozen()
        wait([answer], timeout=1)  # its last words may be on their way
        said = answer.result() if answer.done() else None
        if isinstance(said, Failure):
            return said
        if status is None or (status == 0 and said is not None):
            return None
        if status >= 0:
            return Failure("ended", f"Worker {self.rank} exited with status {status}.", status or 1)
        hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        cause = f"was killed by {signal.Signals(-status).name}"
        return Failure("ended", f"Worker {self.rank} {cause}.{hint}", 128 - status)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._courier.shutdown(wait=False, cancel_futures=True)

    def _deliver(self, message: tuple) -> bytes | Failure | None:
        try:
            self._pipe.send(message)
            return self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            return None

    def _frozen(self) -> Failure | None:
        with suppress(psutil.NoSuchProcess):
            stopped = psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
            if stopped and time.monotonic() - self._moved > FROZEN:
                return Failure("ended", f"Worker {self.rank} stalled: a signal has stopped it.")
            if not stopped:
                self._moved = time.monotonic()
        return None


class WorkerGroup:
    def __init__(
        self,
        workers: int,
        variables: Sequence[Mapping[str, str]] = (),
        rendezvous: Rendezvous | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        check_workers(workers)
        rendezvous = rendezvous or Rendezvous(LOOPBACK, 0, workers, 0)
        self._store = serve_store(rendezvous.host, rendezvous.port) if rendezvous.first_rank == 0 else None
        port = self._store.port if self._store else rendezvous.port
        defaults = {
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // workers)),
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # its warnings on a closed connection would bury the cause
        }
        self._members = []
        for index in range(workers):
            place = RankInfo(
                rendezvous.first_rank + index, rendezvous.size, index, workers, rendezvous.host, port
            )
            own = {**defaults, **os.environ, **place.variables(), **(variables[index] if variables else {})}
            self._members.append(Worker(place.rank, own, cwd))
        pids = [os.getpid(), *(member.process.pid for member in self._members)]
        reaper = [sys.executable, "-I", "-S", str(_HERE / "reaper.py"), *map(str, pids)]
        self._reaper = subprocess.Popen(reaper, start_new_session=True)
        self._answers: list[Future] = []

    def call(
        self, job: bytes, *, path: list[str] | None, last: bool, linger: float | None = None
    ) -> list[Any]:
        """Runs a pickled function in every worker, and returns the results by rank.

        Args:
            path: the workers' `sys.path`, or None to leave it.
            last: the workers exit afterwards, and the call waits for that.
            linger: how long a worker may go on after another has finished.

        Raises:
            The first failure that is not the consequence of another.
        """
        self._answers = [member.ask((path, job, not last)) for member in self._members]
        first_done = None
        while True:
            busy = self._busy(last)
            if failures := self._failures():
                raise self._cause(failures).error()
            if not busy:
                return [pickle.loads(answer.result()) for answer in self._answers]
            if len(busy) < len(self._members):
                first_done = first_done or time.monotonic()
                if linger and time.monotonic() - first_done > linger:
                    late = f"{name_workers(busy).capitalize()} stalled: the others finished {linger:g} s ago."
                    raise Failure("ended", late).error()
            if wait(self._answers, POLL).done == set(self._answers) and last:
                time.sleep(POLL / 5)

    def refused_alike(self) -> bool:
        """Whether every worker met the last job with an error of its own, and so none waits for another."""
        if any(member.process.poll() is not None for member in self._members):
            return False
        answered, busy = wait(self._answers, FROZEN)
        kinds = {getattr(answer.result(), "kind", None) for answer in answered}
        return not busy and kinds <= {"usage", "raised"}

    def stop(self, number: int = signal.SIGTERM, grace: float = 0) -> None:
        """Passes a signal on, and kills whatever is left after `grace` seconds."""
        try:
            for member in self._members:
                member.process.send_signal(number)
            deadline = time.monotonic() + grace
            working = dict(zip(self._answers, self._members, strict=False))
            # One that has answered has nothing left to save, and its end frees those that wait for it.
            while working and time.monotonic() < deadline:
                wait(working, POLL)
                for answer, member in list(working.items()):
                    if answer.done() or member.process.poll() is not None:
                        working.pop(answer).kill()
        finally:
            for member in self._members:
                member.kill()
            self._reaper.kill()
            self._reaper.wait()
            self._store = None

    def _busy(self, last: bool) -> list[int]:
        pairs = zip(self._members, self._answers, strict=True)
        return [
            member.rank
            for member, answer in pairs
            if not answer.done() or answer.result() is None or (last and member.process.poll() is None)
        ]

    def _failures(self) -> list[Failure]:
        pairs = zip(self._members, self._answers, strict=True)
        return [failure for member, answer in pairs if (failure := member.failure(answer))]

    def _cause(self, failures: list[Failure]) -> Failure:
        deadline = time.monotonic() + SETTLE
        while all(failure.kind == "lost" for failure in failures) and time.monotonic() < deadline:
            time.sleep(POLL)
            failures = self._failures()
        return min(failures, key=lambda failure: failure.kind == "lost")
