"""Calling a library's task or game so that it neither depends on the rest of the process nor disturbs it.

This guards against what such libraries do in good faith. It is no sandbox for hostile code.
"""

import functools
import random
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any, TextIO, TypeVar

import numpy as np

from sayso.errors import UsageError
from sayso.importing import import_extra

T = TypeVar("T")

RUNS_TEXT = "would run the model's text as code, so sayso refuses it."

_NETWORK = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}
_EXECUTION = {"exec", "os.exec", "os.posix_spawn", "os.system", "pickle.find_class", "subprocess.Popen"}
_WATCHED = {*_NETWORK, *_EXECUTION, "compile"}
_CODE_WRITERS = ("importlib._bootstrap", "collections", "dataclasses")  # they run only their own

_TURN = threading.RLock()  # the global generators serve one call at a time
_thread = threading.local()  # has `guard` during a call


@dataclass
class _Guard:
    may_run: Collection[str] | None  # the only texts that may run as code; None for any
    compiled: Any = None  # the latest source
    refusal: str | None = None


class Isolation:
    """Calls have global random generators of their own, print nothing, and cannot reach the network.

    `name` is what messages call the task or the game.
    """

    def __init__(self, name: str, seed: int = 0) -> None:
        self._name = name
        self._states: Any = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        _watch()

    def call(self, function: Callable[[], T], may_run: Collection[str] | None = None) -> T:
        """Code that reads the model's text is given `may_run`, and is stopped before it runs other text."""
        guard = _Guard(may_run)
        with _TURN, redirect_stdout(_Muted(sys.stdout)):
            users = _swap(self._states)
            _thread.guard = guard
            try:
                return function()
            finally:
                del _thread.guard
                self._states = _swap(users)
                if guard.refusal:  # the library may have caught the error that stopped it
                    raise UsageError(f"{self._name} {guard.refusal}") from None


class SortedSet(set[Any]):
    """Stands in for a library's set of strings, whose order would differ between processes."""

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__()))

    def __sub__(self, other: Any) -> "SortedSet":
        return SortedSet(super().__sub__(other))


def import_library(module: str, extra: str) -> ModuleType:
    """Import an extra's package, without the warnings, filters and random draws that this brings."""
    if sys.modules.get(module):
        return import_extra(module, extra)
    with warnings.catch_warnings(action="ignore"):
        return Isolation(module).call(lambda: import_extra(module, extra))


def _swap(states: Any) -> Any:
    """Set the global generators of Python and numpy, and give the states that they had."""
    before = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return before


@functools.cache
def _watch() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _WATCHED or (guard := getattr(_thread, "guard", None)) is None:
        return
    if event == "compile":
        source = arguments[0]
        guard.compiled = source.decode(errors="replace") if isinstance(source, bytes) else None
    elif event in _NETWORK:
        guard.refusal = "would contact the network, so sayso refuses it."
        raise PermissionError(event)
    elif guard.may_run is not None:
        source, guard.compiled = guard.compiled, None
        if not ((event == "exec" and source in guard.may_run) or _is_pythons_own(sys._getframe(1))):
            guard.refusal = RUNS_TEXT
            raise PermissionError(event)


def _is_pythons_own(frame: FrameType | None) -> bool:
    """Whether the code is run by an import, or the making of a class, that began within the call."""
    while frame and frame.f_code is not Isolation.call.__code__:
        if frame.f_globals.get("__name__") in _CODE_WRITERS:
            return True
        frame = frame.f_back
    return False


class _Muted:
    """Drops what the calling thread prints, and passes on what the others do."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return len(text) if hasattr(_thread, "guard") else self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
