"""A run on disk: its settings, its logs and its checkpoints."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from sayso.config import loading as settings
from sayso.config.schema import Config
from sayso.errors import SaysoError, UsageError
from sayso.runs.checkpoints import MOMENTS, Checkpoint, Checkpoints, sync

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EPISODES = "episodes.jsonl"
LOGS = (METRICS, EPISODES)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def start(self) -> "RunFolder":
        """Where a run that began from another keeps what it needs of that one."""
        return RunFolder(self.checkpoints.root / "starting-run")

    def exists(self) -> bool:
        return os.path.isfile(self.path / CONFIG) and self.checkpoints.root.is_dir()

    def config(self, overrides: Iterable[settings.Override] = ()) -> Config:
        if not self.exists():
            raise UsageError(f"{self.path} is not a run folder: it lacks {CONFIG} or checkpoints/")
        return settings.apply(settings.read_yaml(self.path / CONFIG), list(overrides))

    def checkpoint(self, which: str | int = "last") -> Checkpoint:
        """The "last" checkpoint, the "best" one, or that of a given update."""
        latest, updates = self.checkpoints.latest(), self.checkpoints.updates()
        if latest is None:
            raise UsageError(f"{self.checkpoints.root} holds no checkpoint")
        if which == "last":
            return latest
        if which == "best":
            if latest.state["best"] is None:
                raise UsageError(
                    f"{self.path} has no best checkpoint, since it was not evaluated (eval.every)"
                )
            which = latest.state["best"]["update"]
        if str(which) not in map(str, updates):
            raise UsageError(
                f"{self.path} has no checkpoint {which!r}. Choose last, best or one of {updates}."
            )
        return self.checkpoints.open(int(which))

    def resumable(self, config: Config) -> Checkpoint | None:
        """The checkpoint from which `config` goes on here, or None for a new run. This writes nothing."""
        if not self.checkpoints.root.is_dir():
            for name in (CONFIG, *LOGS, "report.html"):
                if os.path.exists(self.path / name):
                    raise UsageError(f"{self.path} holds {name} but no checkpoints/. Choose another output.")
            return None
        latest = self.checkpoints.latest()
        logged = any(self._size(name) for name in LOGS)
        if latest is None and logged:
            raise UsageError(f"{self.checkpoints.root} holds no checkpoint to resume. Choose another output.")
        if latest is None and self.exists() and not (self.path / CONFIG).read_bytes().startswith(b"format: "):
            raise UsageError(f"{self.path / CONFIG} is no run's, and would be lost. Choose another output.")
        if latest is None or (latest.state["update"] == 0 and not logged):
            return None
        if changed := settings.differences(self.config(), config):
            raise UsageError(f"{self.path} holds another run ({'; '.join(changed)}). Choose another output.")
        for name, size in latest.state["logs"].items():
            if self._size(name) < size:
                raise UsageError(f"{self.path / name} is shorter than {latest.folder.name} recorded")
        return latest

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"another command is writing {self.path}") from None
        except OSError as error:
            raise UsageError(f"output: cannot write {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def keep_start(self, earlier: "RunFolder") -> None:
        """Copy the last weights of `earlier`, if it is a run. It may train on, move or be deleted."""
        draft = RunFolder(self.checkpoints.root / "unfinished")
        shutil.rmtree(draft.path, ignore_errors=True)
        if earlier.exists():
            last = earlier.checkpoint().folder
            shutil.copytree(last, draft.checkpoints.root / last.name, ignore=shutil.ignore_patterns(MOMENTS))
            shutil.copy(earlier.path / CONFIG, draft.path)
            if earlier.start.exists():
                shutil.copytree(earlier.start.path, draft.start.path)
        shutil.rmtree(self.start.path, ignore_errors=True)
        if draft.exists():
            draft.path.rename(self.start.path)

    def begin(self, config: Config, checkpoint: Checkpoint | None) -> None:
        """Record the settings, and drop the lines that came after the checkpoint: they will come again."""
        self.checkpoints.root.mkdir(exist_ok=True)
        if checkpoint is None:
            # At most the untrained start of an attempt that never completed an update.
            for untrained in self.checkpoints.root.glob("update-000000"):
                shutil.rmtree(untrained.rename(untrained.with_name("discarded")))
        draft = self.path / f"{CONFIG}.unfinished"
        draft.write_text(settings.to_yaml(config), encoding="utf-8")
        sync(draft)
        draft.replace(self.path / CONFIG)
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                log.truncate(checkpoint.state["logs"][name] if checkpoint else 0)

    def append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        try:
            with (self.path / name).open("a") as log:
                log.writelines(json.dumps(line) + "\n" for line in lines)
        except OSError as error:
            raise SaysoError(f"cannot write {self.path / name}: {error.strerror}") from error

    def log_sizes(self) -> dict[str, int]:
        return {name: self._size(name) for name in LOGS}

    def sync_logs(self) -> None:
        for name in LOGS:
            sync(self.path / name)

    def _size(self, name: str) -> int:
        path = self.path / name
        return path.stat().st_size if path.exists() else 0


def starting_run(config: Config) -> RunFolder | None:
    """The run that `model.name` names, as it was when this one began."""
    kept = [RunFolder(config.output).start] if config.output else []
    return next((run for run in (*kept, RunFolder(config.model.name)) if run.exists()), None)
