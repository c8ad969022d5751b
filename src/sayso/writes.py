"""Which files this process writes. That tells a run's own logs from inputs that someone edits meanwhile."""

import functools
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

recording = threading.Event()
_paths: set[str] = set()


def record() -> None:
    """From now on, note the files that any thread opens for writing."""
    _add_hook()
    recording.set()


@contextmanager
def recorded() -> Iterator[None]:
    """As `record`, within a block. A run that a callback starts leaves the outer run's recording on."""
    is_outermost = not recording.is_set()
    _paths.clear()
    record()
    try:
        yield
    finally:
        if is_outermost:
            recording.clear()


def add(paths: Iterable[str]) -> None:
    """Count these files too, which a subprocess has written."""
    _paths.update(paths)


def take() -> list[str]:
    """The paths that have been noted since the last call."""
    return [_paths.pop() for _ in range(len(_paths))]


def open_for_writing() -> list[str]:
    """The files that are open now, also by compiled code or as standard output. Only Linux gives a mode."""
    try:
        return [file.path for file in psutil.Process().open_files() if getattr(file, "mode", "w") != "r"]
    except psutil.AccessDenied:  # as when output goes to another user's folder
        return []


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_note)  # which cannot be removed


def _note(event: str, args: tuple[Any, ...]) -> None:
    if recording.is_set() and (paths := _changed_by(event, args)):
        with suppress(TypeError, OSError):  # a descriptor has no path, and an error would fail the call
            add([os.path.abspath(os.fsdecode(path)) for path in paths])


def _changed_by(event: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The paths that one of Python's audit events may change."""
    match event:
        case "open" if args[2] & (os.O_WRONLY | os.O_RDWR):
            return args[:1]
        case "os.remove" if args[1] < 0:  # rmtree gives bare names, and the descriptor of their folder
            return args[:1]
        case "os.truncate" | "shutil.rmtree" | "sqlite3.connect":
            return args[:1]
        case "os.rename":
            return args[:2]
    return ()
