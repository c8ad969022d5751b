"""What watches a run as it trains: the terminal, the trackers, the user's callback and the run's identity."""

import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sayso import envs, writes
from sayso.commands import starts_workers
from sayso.config import loading
from sayso.config.schema import Config
from sayso.config.sharing import shareable
from sayso.errors import SaysoError
from sayso.importing import is_user_file
from sayso.runs import identity
from sayso.runs.folder import RunFolder
from sayso.runs.named_files import names_holding, stamp

if TYPE_CHECKING:
    from sayso.distributed.group import Group

Metrics = dict[str, Any]
Watcher = Callable[[Metrics], object]  # called after each update. True stops the run


@contextmanager
def showing(folder: RunFolder, config: Config, done: int) -> Iterator[Watcher]:
    """Give the function that shows an update's metrics, in the terminal and in the trackers."""
    from sayso.report.progress import progress
    from sayso.report.trackers import open_trackers

    print(f"{folder.path}: {'resuming after' if done else 'starting at'} update {done}", flush=True)
    shared = shareable(loading.recorded(config))
    with (
        open_trackers(config.log.trackers, folder.path, shared, done + 1) as track,
        progress(done, config.updates, folder.path) as show,
    ):

        def watch(metrics: Metrics) -> None:
            track(metrics)
            show(metrics)

        yield watch


@contextmanager
def calling_back(callback: Watcher | None, config: Config) -> Iterator[Watcher]:
    """Give a function that calls `callback` in this process, even when a worker calls it.

    A copy in the worker would append to its own lists, and draw in no notebook.
    """
    if callback is None or not starts_workers(config):
        yield functools.partial(_stops, callback)
        return
    key, ended, errors = os.urandom(32), threading.Event(), list[BaseException]()

    def serve() -> None:
        while not ended.is_set():
            with suppress(EOFError, OSError), listener.accept() as worker:  # which may be killed
                metrics = worker.recv()
                try:
                    stops = _stops(callback, metrics)
                except BaseException as error:
                    stops = True
                    errors.append(error)
                worker.send(stops)

    with Listener(authkey=key) as listener:
        threading.Thread(target=serve, name="sayso-callback", daemon=True).start()
        try:
            yield functools.partial(_ask, listener.address, key)
        finally:
            ended.set()
            Client(listener.address).close()  # wakes the thread
    if errors:
        raise errors[0]


def _stops(callback: Watcher | None, metrics: Metrics) -> bool:
    """Only a true boolean stops a run. A callback may return something else by chance, as `write` does."""
    if callback is None:
        return False
    try:
        answer = callback(dict(metrics))
    finally:
        writes.take()  # the callback is no part of the run, so an input that it edits has changed
    return answer is True or answer is np.True_


def _ask(address: Any, key: bytes, metrics: Metrics) -> bool:
    with Client(address, authkey=key) as connection:
        connection.send(metrics)
        return connection.recv()


@contextmanager
def noting_failure(
    folder: RunFolder, now: identity.Identity, kind: type[BaseException] = BaseException
) -> Iterator[Watcher]:
    """Record an error, an exit or a hang, so that the run resumes once the user's code is mended.

    Ctrl-C ends a hang if it finds the user's code or an environment at work, and the update has taken a
    second, and three times as long as any before it.
    """
    since, slowest = time.monotonic(), 0.0

    def note_update(_: Metrics) -> None:
        nonlocal since, slowest
        slowest, since = max(slowest, time.monotonic() - since), time.monotonic()

    try:
        yield note_update
    except kind as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        waits = any(is_user_file(file) or file.startswith(tuple(envs.__path__)) for file in files)
        hangs = waits and time.monotonic() - since > max(3 * slowest, 1)
        if hangs or not isinstance(error, KeyboardInterrupt):
            with suppress(SaysoError):
                identity.note_failure(folder, now)
        raise


@contextmanager
def noting_writes(folder: RunFolder, files: dict[str, list[Path]], group: "Group") -> Iterator[Watcher]:
    """Take the files that the run itself changes out of its identity. One that someone else edits stays."""
    stamps, own = {name: stamp(paths) for name, paths in files.items()}, set[str]()

    def opened() -> set[str]:
        return names_holding(files, writes.take() + writes.open_for_writing())

    def note(names: Iterable[set[str]]) -> None:
        own.update(*names)
        changed = [name for name in own & stamps.keys() if stamp(files[name]) != stamps[name]]
        if changed and group.is_main:
            with suppress(SaysoError):
                identity.note_written(folder, changed)
        for name in changed:
            del stamps[name]

    if not files:
        yield lambda _: None
        return
    with writes.recorded():
        try:
            yield lambda _: note(group.gather(opened()))
        finally:
            note([opened()])  # the other workers may be gone
