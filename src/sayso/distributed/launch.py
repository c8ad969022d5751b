"""Starting, supervising and stopping the worker processes of one machine.

Workers get torchrun's environment variables and find each other through torch's store. Jobs and answers
go through private pipes, so that no other user of the machine can send a job.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from sayso.distributed import reaper, worker
from sayso.distributed.failure import Failure, WorkerError, name_workers, root_cause
from sayso.distributed.group import TIMEOUT
from sayso.distributed.pickling import pack
from sayso.distributed.ranks import LOOPBACK, RankInfo
from sayso.distributed.rendezvous import serve_store
from sayso.errors import UsageError, whole_number

log = logging.getLogger("sayso")
A = TypeVar("A")
R = TypeVar("R")

MAX_WORKERS = 256  # on one machine

# In seconds.
POLL = 0.1
CAUSE_WAIT = 2.0  # after a lost connection, for the failure that caused it
STOPPED_LIMIT = 10.0  # how long a worker may stay stopped by a signal
GRACE_TO_SAVE = 25.0  # between Ctrl-C or SIGTERM and the kill; a second Ctrl-C cuts it short
GRACE_AFTER_FAILURE = 10.0
SLOW_DISK = 100e6  # bytes a second. A worker gets more than the grace if its memory takes longer to write.

# A worker finds sayso where its launcher did, even if that folder is not on its own path.
_SOURCE_ROOT = str(Path(__file__).parents[2])
_START = f"import sys; sys.path.append(sys.argv[1]); import {worker.__name__} as w; w.serve(int(sys.argv[2]))"


@dataclass(frozen=True)
class Rendezvous:
    """The address that the launchers of several machines share. The launcher of rank 0 serves the store."""

    host: str
    port: int
    size: int  # workers on all machines
    first_rank: int  # of this machine's workers


def run_workers(
    function: Callable[[A], R], argument: A, *, workers: int, restarts: int = 0, timeout: float = TIMEOUT
) -> R:
    """Call `function(argument)` in each of `workers` new processes, and return worker 0's result.

    The function calls `join()` to reach the other workers. After a failure, all workers start again, up
    to `restarts` times. `timeout` is how long a worker may go on after another has finished.

    Raises:
        WorkerError: a worker raised an error, was killed or stalled.
        UsageError: a worker raised one. It is not retried.
        KeyboardInterrupt: after Ctrl-C or SIGTERM, once the workers have had time to save.
    """
    job, restarted = pack(partial(worker.run_with_log, log.getEffectiveLevel(), function, argument)), 0
    while True:
        try:
            with _supervised(WorkerGroup(workers)) as processes:
                return processes.call(job, path=sys.path, last=True, timeout=timeout)[0]
        except WorkerError as error:
            if (restarted := restarted + 1) > restarts:
                raise
            log.warning("%s\nStarting the workers again (restart %d of %d).", error, restarted, restarts)


def run_script(
    arguments: Sequence[str],
    *,
    workers: int,
    variables: Sequence[Mapping[str, str]] = (),
    rendezvous: Rendezvous | None = None,
    cwd: str | Path | None = None,
) -> None:
    """Run `python ARGUMENTS` in each of `workers` new processes. It fails as `run_workers` does.

    Args:
        arguments: `[script, ...]` or `["-m", module, ...]`.
        variables: more environment variables, one mapping for each of this machine's workers.
        rendezvous: needed when other machines run further workers.
    """
    with _supervised(WorkerGroup(workers, variables, rendezvous, cwd)) as processes:
        processes.call(pack(partial(worker.run_as_main, list(arguments))), path=None, last=True)


def check_workers(workers: int) -> None:
    """Refuse a number of workers that this machine cannot start."""
    whole_number("workers", workers, 1, MAX_WORKERS)
    if not hasattr(os, "killpg"):
        raise UsageError("Worker processes need Linux or macOS. On Windows, use one process, or WSL.")


class Worker:
    """One worker process. It has a session of its own, so that its children can be killed with it."""

    def __init__(self, rank: int, variables: Mapping[str, str], cwd: str | Path | None) -> None:
        self.rank = rank
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", _START, _SOURCE_ROOT, str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, env=variables, cwd=cwd, pass_fds=[theirs.fileno()], start_new_session=True
            )
        # One thread keeps jobs and answers in step, even if the caller is interrupted between the two.
        self._thread = ThreadPoolExecutor(1)
        self.answer: Future[bytes | Failure | None] = Future()  # to the latest job; None if the pipe broke
        self._last_running = time.monotonic()

    def submit(self, message: tuple) -> None:
        self.answer = self._thread.submit(self._send_and_receive, message)

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def has_answered(self) -> bool:
        return self.answer.done() and self.answer.result() is not None

    def failure(self) -> Failure | None:
        """What has gone wrong with the latest job so far, if anything."""
        status = self.process.poll()
        if status is None and not self.answer.done():
            return self._stopped_too_long()
        wait([self.answer], timeout=1)  # the answer of a process that has exited may still be in the pipe
        answer = self.answer.result() if self.answer.done() else None
        if isinstance(answer, Failure):
            return answer
        if status is None or (status == 0 and answer is not None):
            return None
        if status >= 0:
            return Failure("ended", f"Worker {self.rank} exited with status {status}.", status or 1)
        hint = " The system does that when memory runs out." if status == -signal.SIGKILL else ""
        cause = f"was killed by {signal.Signals(-status).name}"
        return Failure("ended", f"Worker {self.rank} {cause}.{hint}", 128 - status)

    def time_to_save(self) -> float:
        """How long a slow disk takes to write all that the worker holds, which bounds a checkpoint."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).memory_info().rss / SLOW_DISK
        return 0

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _send_and_receive(self, message: tuple) -> bytes | Failure | None:
        try:
            self._pipe.send(message)
            return self._pipe.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(1)
            return None

    def _stopped_too_long(self) -> Failure | None:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
                self._last_running = time.monotonic()
            elif time.monotonic() - self._last_running > STOPPED_LIMIT:
                return Failure("ended", f"Worker {self.rank} stalled: a signal has stopped it.")
        return None


class WorkerGroup:
    """This machine's workers, with their store and the reaper that kills them if this process dies."""

    def __init__(
        self,
        workers: int,
        variables: Sequence[Mapping[str, str]] = (),
        rendezvous: Rendezvous | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        check_workers(workers)
        at = rendezvous or Rendezvous(LOOPBACK, 0, workers, 0)
        self._store = serve_store(at.host, at.port) if at.first_rank == 0 else None
        port = self._store.port if self._store else at.port
        defaults = {
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // workers)),
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # its warnings about a closed connection would bury the cause
        }
        self._workers = []
        for index in range(workers):
            info = RankInfo(at.first_rank + index, at.size, index, workers, at.host, port)
            own = {**defaults, **os.environ, **info.variables(), **(variables[index] if variables else {})}
            self._workers.append(Worker(info.rank, own, cwd))
        pids = [os.getpid(), *(each.process.pid for each in self._workers)]
        command = [sys.executable, "-I", "-S", reaper.__file__, *map(str, pids)]
        self._reaper = subprocess.Popen(command, start_new_session=True)

    def call(
        self, job: bytes, *, path: list[str] | None, last: bool, timeout: float | None = None
    ) -> list[Any]:
        """Run a pickled function in every worker. Return the results by rank, or raise the root cause.

        Args:
            path: the workers' `sys.path`, or None to leave it as it is.
            last: the workers exit afterwards, and the call waits for that.
            timeout: how long a worker may go on after another has finished.
        """
        for each in self._workers:
            each.submit((path, job, last))
        answers: list[Future] = [each.answer for each in self._workers]
        first_done = None
        while True:
            busy = [w.rank for w in self._workers if not w.has_answered() or (last and not w.has_exited())]
            self._raise_failure()
            if not busy:
                return [pickle.loads(answer.result()) for answer in answers]
            if len(busy) < len(self._workers):
                first_done = first_done or time.monotonic()
                if timeout and time.monotonic() - first_done > timeout:
                    late = name_workers(busy).capitalize()
                    raise WorkerError(f"{late} stalled: the others finished {timeout:g} s ago.")
            if not wait(answers, POLL).not_done and last:
                time.sleep(POLL / 5)

    def all_raised(self) -> bool:
        """Whether every worker raised an error of its own in the latest job, and so is ready for the next."""
        if any(each.has_exited() for each in self._workers):
            return False
        answered, busy = wait([each.answer for each in self._workers], STOPPED_LIMIT)
        return not busy and {getattr(each.result(), "kind", None) for each in answered} <= {"usage", "raised"}

    def stop(self, number: int = signal.SIGTERM, grace: float = 0) -> None:
        """Kill the workers. With `grace`, first send them a signal, and give them that or more to save."""
        try:
            started, saving = time.monotonic(), set(self._workers if grace else ())
            for each in saving:
                each.process.send_signal(number)
            while saving and time.monotonic() - started < grace:
                grace = max(grace, *(each.time_to_save() for each in saving))
                wait([each.answer for each in saving], POLL)
                # A worker that has answered has nothing left to save, and others may be waiting for it.
                for each in [each for each in saving if each.answer.done() or each.has_exited()]:
                    each.kill()
                    saving.remove(each)
        finally:
            for each in self._workers:
                each.kill()
            self._reaper.kill()
            self._reaper.wait()
            self._store = None

    def _raise_failure(self) -> None:
        deadline = time.monotonic() + CAUSE_WAIT
        while failures := [failure for each in self._workers if (failure := each.failure())]:
            if (cause := root_cause(failures)).kind != "lost" or time.monotonic() > deadline:
                raise cause.error()
            time.sleep(POLL)


@contextmanager
def _supervised(processes: WorkerGroup) -> Iterator[WorkerGroup]:
    """Stop the workers however the block ends, and treat SIGTERM like Ctrl-C."""
    received = signal.SIGINT

    def interrupt(*_: Any) -> None:
        nonlocal received
        received = signal.SIGTERM
        raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, interrupt) if can_handle else None
    try:
        yield processes
    except KeyboardInterrupt:
        processes.stop(received, GRACE_TO_SAVE)
        raise
    except BaseException:
        processes.stop(signal.SIGTERM, GRACE_AFTER_FAILURE)
        raise
    else:
        processes.stop()
    finally:
        if can_handle:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
