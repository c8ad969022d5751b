"""Running a function or a script in several processes."""

import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sayso.distributed.failure import WorkerError
from sayso.distributed.group import TIMEOUT
from sayso.distributed.pickling import pack
from sayso.distributed.worker import run_as_main, run_with_log
from sayso.distributed.workers import Rendezvous, WorkerGroup

__all__ = ["Rendezvous", "WorkerError", "run_script", "run_workers"]

log = logging.getLogger("sayso")
A = TypeVar("A")
R = TypeVar("R")

# Seconds between the signal and the kill. A second Ctrl-C cuts them short.
GRACE_TO_SAVE = 25.0
GRACE_AFTER_FAILURE = 10.0


def run_workers(
    function: Callable[[A], R], argument: A, *, workers: int, restarts: int = 0, timeout: float = TIMEOUT
) -> R:
    """Calls `function(argument)` in each of `workers` new processes, and returns worker 0's result.

    The function calls `join()` to meet the others. After a failure, all workers start again, up to
    `restarts` times. `timeout` is how long a worker may go on after another has finished.

    Raises:
        WorkerError: a worker raised, was killed or stalled.
        UsageError: a worker raised that one. It is not retried.
        KeyboardInterrupt: after Ctrl-C or SIGTERM, once the workers have had time to save.
    """
    job, restarted = pack(partial(run_with_log, log.getEffectiveLevel(), function, argument)), 0
    while True:
        try:
            with _supervised(WorkerGroup(workers)) as crew:
                return crew.call(job, path=sys.path, last=True, linger=timeout)[0]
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
    """Runs `python ARGUMENTS` in each of `workers` new processes, and fails as `run_workers` does.

    Args:
        arguments: `[script, ...]` or `["-m", module, ...]`.
        variables: more environment variables, one mapping for each of this machine's workers.
        meeting: needed when other machines run further workers.
    """
    with _supervised(WorkerGroup(workers, variables, rendezvous, cwd)) as crew:
        crew.call(pack(partial(run_as_main, list(arguments))), path=None, last=True)


@contextmanager
def _supervised(crew: WorkerGroup) -> Iterator[WorkerGroup]:
    """Leaves no process behind, and treats SIGTERM like Ctrl-C."""
    received = signal.SIGINT

    def interrupt(*_: Any) -> None:
        nonlocal received
        received = signal.SIGTERM
        raise KeyboardInterrupt

    can_handle = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, interrupt) if can_handle else None
    try:
        yield crew
    except KeyboardInterrupt:
        crew.stop(received, GRACE_TO_SAVE)
        raise
    except BaseException:
        crew.stop(signal.SIGTERM, GRACE_AFTER_FAILURE)
        raise
    else:
        crew.stop()
    finally:
        if can_handle:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
