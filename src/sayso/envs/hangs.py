"""Warns when a call into an environment takes long, and says where it waits."""

import logging
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sayso.errors import blame

logger = logging.getLogger("sayso")

PATIENCE = 30.0  # seconds until the first warning

_SAYSO = str(Path(__file__).parents[1])
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<", _SAYSO)


class HangWatch:
    """Watches calls from a thread of its own. It never ends one, since a slow call looks like a stuck one.

    The first warning comes within half of `timeout`, before other workers give up waiting. Each warning
    doubles the patience, so steps that are always slow cause only a few.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self._patience = PATIENCE if timeout is None else min(PATIENCE, timeout / 2)
        self._calls: dict[int, tuple[float, str]] = {}  # by thread: when its call began, and its name
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="sayso-hang-watch", daemon=True).start()

    @contextmanager
    def waiting(self, name: str) -> Iterator[None]:
        """Surround a call into the user's code. A warning about it starts with `name`."""
        self._calls[threading.get_ident()] = (time.monotonic(), name)
        try:
            yield
        finally:
            self._calls.pop(threading.get_ident(), None)

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """The same, and an error in the call becomes one message that starts with `name`."""
        with self.waiting(name), blame(name):
            yield

    def close(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(min(self._patience / 8, 2.0)):
            if not (calls := self._calls.copy()):
                continue
            start, name, thread = min((*call, thread) for thread, call in calls.items())
            if (seconds := time.monotonic() - start) >= self._patience:
                self._patience *= 2
                logger.warning("%s has not returned after %.0f s. %s", name, seconds, _where(thread))


def _where(thread: int) -> str:
    """Name the innermost line of the user's own code, and the library call that it waits for."""
    stack = traceback.extract_stack(sys._current_frames().get(thread))
    # The frames above the call into the environment are those of the user's script, not of the hang.
    entry = max((at for at, frame in enumerate(stack) if frame.filename.startswith(_SAYSO)), default=0)
    own = [frame for frame in stack[entry:] if not frame.filename.startswith(_LIBRARIES)]
    frames = own[-1:] + [frame for frame in stack[-1:] if frame not in own]
    places = [f"{frame.filename}, line {frame.lineno}, in {frame.name}" for frame in frames]
    return f"It waits at {', which waits at '.join(places)}."
