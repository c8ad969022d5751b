"""Which files this process writes. That tells a run's own logs from inputs that someone edits meanwhile."""

import functools
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

# Python's audit events that may change files, and how many of their first arguments are paths.
_EVENTS = {"open": 1, "os.rename": 2, "os.remove": 1, "os.truncate": 1, "sqlite3.connect": 1}

recording = threading.Event()
_paths: set[str] = set()


def record() -> None:
    """Note the files that any thread opens for writing, until `recording` is cleared."""
    _add_hook()
    _paths.clear()
    recording.set()


def add(paths: Iterable[str]) -> None:
    """Count these files too, which a subprocess has written."""
    _paths.update(paths)


def take() -> list[str]:
    """The paths that have been noted since the last call."""
    return [_paths.pop() for _ in range(len(_paths))]


def open_for_writing() -> list[str]:
    """The files that are open now, also by compiled code or as standard output. Only Linux gives a mode."""
    return [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "w") != "r"]


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_note)  # which cannot be removed


def _note(event: str, args: tuple[Any, ...]) -> None:
    if event in _EVENTS and recording.is_set() and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
        with suppress(TypeError, OSError):  # a descriptor has no path, and an error would fail the call
            add([os.path.abspath(os.fsdecode(path)) for path in args[: _EVENTS[event]]])
