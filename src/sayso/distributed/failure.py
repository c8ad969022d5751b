"""A worker's error, in a form that can be sent to another process."""

import pickle
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from sayso.errors import SaysoError, UsageError

# "lost" is the consequence of another worker's failure. The other kinds are causes.
Kind = Literal["raised", "usage", "interrupted", "ended", "lost"]

# gloo raises a plain RuntimeError, and NCCL has one type for all its errors, so only the text tells.
_PEER_IS_GONE = re.compile(r"gloo/transport|NCCL.*(remote process|timeout|abort)", re.DOTALL)


class WorkerError(SaysoError):
    """A worker failed. `status` is the exit status that its launcher should pass on."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class LostWorker(WorkerError):
    """This worker cannot go on, because another one has failed or does not answer."""


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    status: int = 1
    original: bytes = b""  # the pickled exception, where the receiver is to raise that very one

    @classmethod
    def of(cls, error: BaseException, worker: str) -> "Failure":
        """Describe an error of the named worker. The message ends with who failed, and how."""
        if isinstance(error, KeyboardInterrupt):
            return cls("interrupted", f"{worker} was interrupted.")
        if isinstance(error, UsageError):
            return cls("usage", str(error))
        if isinstance(error, LostWorker):
            return cls("lost", str(error))
        if broke_exchange(error):
            return cls("lost", f"{worker} got no answer from the other workers: {error}")
        if isinstance(error, SystemExit):
            if isinstance(error.code, int | None):
                return cls("ended", f"{worker} exited with status {error.code or 0}.", error.code or 1)
            return cls("ended", f"{worker} exited: {error.code}")
        if isinstance(error, SaysoError) and error.__cause__ is None:
            return cls("raised", f"{worker} failed: {error}")
        trace = "".join(traceback.format_exception(error))
        if hasattr(error, "raised_elsewhere"):  # its note already names the process at fault
            return cls("raised", trace.rstrip())
        return cls("raised", f"{trace}\n{worker} raised {type(error).__name__}: {error}")

    def with_original(self, error: Exception) -> "Failure":
        """Attach the exception itself, if it can be pickled, for a caller that may catch it by type."""
        with suppress(Exception):
            return replace(self, original=pickle.dumps(error)) if self.kind == "raised" else self
        return self

    def error(self, otherwise: type[WorkerError] = WorkerError) -> BaseException:
        """The exception to raise in the process that learns of this failure."""
        if self.kind == "interrupted":
            return KeyboardInterrupt()
        if self.original:
            with suppress(Exception):  # not every exception that pickles can be rebuilt
                original = pickle.loads(self.original)
                original.add_note(f"\n{self.message}")
                original.raised_elsewhere = True
                return original
        return UsageError(self.message) if self.kind == "usage" else otherwise(self.message, self.status)


def root_cause(failures: Sequence[Failure]) -> Failure:
    """The first failure that is not the consequence of another, or else the first."""
    return min(failures, key=lambda failure: failure.kind == "lost")


def broke_exchange(error: BaseException) -> bool:
    """Whether torch.distributed raised this error because another process is gone or late."""
    dist = sys.modules.get("torch.distributed")  # a worker that has not imported torch need not do so now
    if dist is None or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or bool(
        _PEER_IS_GONE.search(str(error))
    )


def name_workers(ranks: Sequence[int]) -> str:
    """For messages: `worker 1` or `workers 1, 3`."""
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
