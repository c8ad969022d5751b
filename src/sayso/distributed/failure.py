"""What went wrong in a worker, in a form that can travel to another process."""

import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sayso.errors import SaysoError, UsageError

# "lost" is a consequence of another worker's failure; the other kinds are causes.
Kind = Literal["raised", "usage", "interrupted", "ended", "lost"]

_BROKEN_EXCHANGE = re.compile(r"gloo/transport|NCCL.*(remote process|timeout|abort)", re.DOTALL)


class WorkerError(SaysoError):
    """A worker failed. `status` is the exit status that its launcher should pass on."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class LostWorker(WorkerError):
    """This worker is sound, but cannot go on without another one."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    status: int = 1

    @classmethod
    def of(cls, error: BaseException, worker: str) -> "Failure":
        """Describes an error of the named worker: its traceback, then who and what."""
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", f"{worker} was interrupted.")
        if isinstance(error, UsageError):
            return cls("usage", str(error))
        if isinstance(error, LostWorker):
            return cls("lost", str(error))
        if broke_exchange(error):
            return cls("lost", f"{worker} waited in vain for the other workers: {error}")
        if isinstance(error, SystemExit):
            if isinstance(error.code, int | None):
                return cls("ended", f"{worker} exited with status {error.code or 0}.", error.code or 1)
            return cls("ended", f"{worker} exited: {error.code}")
        if isinstance(error, SaysoError) and error.__cause__ is None:
            return cls("raised", f"{worker} failed: {error}")
        trace = "".join(traceback.format_exception(error))
        return cls("raised", f"{trace}\n{worker} raised {type(error).__name__}: {error}")

    def error(self, otherwise: type[WorkerError] = WorkerError) -> BaseException:
        """The exception to raise in the process that learns of this failure."""
        if self.kind == "interrupted":
            return KeyboardInterrupt()
        return UsageError(self.message) if self.kind == "usage" else otherwise(self.message, self.status)


def broke_exchange(error: BaseException) -> bool:
    """Whether this is the back end's way of saying that some other process is gone or late."""
    if type(error).__name__ in ("DistNetworkError", "DistStoreError"):  # by name, to spare importing torch
        return True
    return isinstance(error, RuntimeError) and bool(_BROKEN_EXCHANGE.search(str(error)))


def name_workers(ranks: Sequence[int]) -> str:
    """For messages: `worker 1` or `workers 1, 3`."""
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
