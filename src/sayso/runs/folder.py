"""A run on disk: its settings, its logs and its checkpoints."""

import fnmatch
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from sayso.config import loading
from sayso.config.loading import Tree
from sayso.config.objects import OBJECT, WITHHELD
from sayso.config.schema import Config
from sayso.config.sharing import shareable
from sayso.envs.factory import find_factory
from sayso.errors import UsageError
from sayso.files import DRAFT_PREFIX, flatten, remove_folder, replacing, sync, write_file, writing
from sayso.runs.checkpoints import STATE, WEIGHTS, Checkpoint, Checkpoints

CONFIG = "config.yaml"
IDENTITY = "identity.json"
METRICS = "metrics.jsonl"
EPISODES = "episodes.jsonl"
EVALUATIONS = "evaluations.jsonl"
LOGS = (METRICS, EPISODES)

_LOCK = ".lock"
# What git, file systems and file browsers leave in an otherwise empty folder.
_LITTER = (".gitignore", ".gitkeep", ".DS_Store", "Thumbs.db", "lost+found")
# Where a shell, nohup or a cluster's scheduler puts the output of the very command that starts the run.
_OUTPUTS = ("*.log", "*.out", "*.err", "*.[oe][0-9]*", "log.txt", "*[._-]log.txt", "std[oe][ur][tr]*")
_CUT_REPLY = "algorithm.cut_reply"


class RunFolder:
    """The files of one run. docs/runs.md describes them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def start(self) -> "RunFolder":
        """The copy that a run keeps of the run from which it began."""
        return RunFolder(self.checkpoints.root / "starting-run")

    @property
    def is_legacy(self) -> bool:
        """Whether version 0.1 was the last to train here. It kept no digests."""
        return not os.path.isfile(self.path / IDENTITY)

    def exists(self) -> bool:
        return os.path.isfile(self.path / CONFIG) and os.path.isdir(self.checkpoints.root)

    def settings(self) -> Tree:
        """The stored settings, unchecked."""
        if not self.exists():
            raise UsageError(f"{self.path} is not a run folder: it lacks {CONFIG} or checkpoints/")
        return loading.relocated(loading.read_yaml(self.path / CONFIG), self.path)

    def checkpoint(self, which: str | int = "last") -> Checkpoint:
        """The "last" checkpoint, the "best" one, or that of a given update."""
        latest, updates = self.checkpoints.latest(), self.checkpoints.updates()
        if latest is None:
            raise UsageError(f"{self.checkpoints.root} holds no checkpoint")
        if which == "last":
            return latest
        if str(which) == "0":  # the starting weights follow from the settings
            return Checkpoint(latest.folder, latest.state | {"update": 0, "steps": 0, "best": None})
        if which == "best":
            if latest.state["best"] is None:
                raise UsageError(
                    f"{self.path} has no best checkpoint, since it was not evaluated (eval.every)"
                )
            which = latest.state["best"]["update"]
        if str(which) not in map(str, updates):
            raise UsageError(
                f"{self.path} has no checkpoint {which!r}. Choose last, best, 0 or one of {updates}."
            )
        return self.checkpoints.open(int(which))

    def resumable(self, config: Config) -> Checkpoint | None:
        """The checkpoint from which `config` goes on here, or None for a new run. This writes nothing."""
        latest = self.checkpoints.latest() if self.exists() else None
        if latest is None:
            self._check_unused()
        if latest is None or (latest.state["update"] == 0 and not any(self.log_sizes().values())):
            return None
        if changed := self._differences(config):
            raise UsageError(f"{self.path} holds another run ({'; '.join(changed)}). Choose another output.")
        for name, size in self.log_sizes().items():
            if size < latest.state["logs"][name]:
                raise UsageError(f"{self.path / name} is shorter than {latest.folder.name} recorded")
        if (update := latest.state["update"]) > config.updates:
            raise UsageError(f"{self.path} is at update {update}, past updates={config.updates}")
        return latest

    def stored_cut_reply(self) -> Any:
        return dict(flatten(self.settings())).get(_CUT_REPLY)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other commands from writing it."""
        lock = filelock.FileLock(self.path / _LOCK)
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

    def begin(self, config: Config, checkpoint: Checkpoint | None) -> None:
        """Record the settings, and drop the log lines after the checkpoint, which will be written again."""
        with writing(self.path):
            self.checkpoints.root.mkdir(exist_ok=True)
            for folder in (self.path, self.checkpoints.root):
                for draft in folder.glob(f"{DRAFT_PREFIX}*"):  # left by a command that was killed
                    shutil.rmtree(draft, ignore_errors=True)
            if checkpoint is None and self.checkpoints.updates():
                self.checkpoints.remove(0)  # the start of an attempt that never completed an update
            for name in LOGS:  # first, since they mark the folder as sayso's
                with (self.path / name).open("ab") as log:
                    log.truncate(checkpoint.state["logs"][name] if checkpoint else 0)
            write_file(self.path / CONFIG, loading.to_yaml(config))
            if (path := self.path / EVALUATIONS).exists():
                last = (checkpoint and checkpoint.state["update"]) or -1  # at 0, training evaluates again
                lines = re.finditer(r'(?m)^{"update": (\d+),.*}\n', path.read_text("latin-1"))
                write_file(path, "".join(line[0] for line in lines if int(line[1]) <= last))

    def note_evaluation(self, update: int, steps: int, split: str, result: dict[str, Any]) -> None:
        if not (self.path / EVALUATIONS).is_symlink():  # a stranger's could point anywhere
            self.append(EVALUATIONS, [{"update": update, "steps": steps, "split": split} | result])

    def keep_start(self, earlier: "RunFolder", which: str | int) -> None:
        """Copy the weights of `earlier`, if it is a run. It may train on, move or be deleted."""
        with writing(self.start.path):
            if self.start.exists():
                remove_folder(self.start.path)
            if not earlier.exists():
                return
            chosen = earlier.checkpoint(which).folder
            with replacing(self.start.path) as draft:
                copy = RunFolder(draft)
                (copy.checkpoints.root / chosen.name).mkdir(parents=True)
                for name in (STATE, WEIGHTS):
                    shutil.copyfile(chosen / name, copy.checkpoints.root / chosen.name / name)
                write_file(draft / CONFIG, loading.to_yaml(loading.apply(earlier.settings(), [])))
                if earlier.start.exists():
                    shutil.copytree(earlier.start.path, copy.start.path)

    def append(self, name: str, lines: Iterable[dict[str, Any]]) -> None:
        with writing(self.path / name), (self.path / name).open("ab") as log:
            log.writelines(json.dumps(line).encode() + b"\n" for line in lines)

    def log_sizes(self) -> dict[str, int]:
        paths = {name: self.path / name for name in LOGS}
        return {name: path.stat().st_size if os.path.exists(path) else 0 for name, path in paths.items()}

    def sync_logs(self) -> None:
        for name in LOGS:
            with writing(self.path / name):
                sync(self.path / name)

    def _check_unused(self) -> None:
        """Refuse a folder without a checkpoint, unless it is empty or holds only the start of an attempt."""
        if self.exists() and all((self.path / name).is_file() for name in LOGS):
            if any(self.log_sizes().values()):
                raise UsageError(
                    f"{self.checkpoints.root} holds no checkpoint to resume. Choose another output."
                )
            return
        for path in sorted(self.path.glob("*")):
            is_own = (
                (path.name in (_LOCK, *LOGS) and path.stat().st_size == 0)
                or (path == self.checkpoints.root and path.is_dir() and not any(path.iterdir()))
                or path.name.startswith(DRAFT_PREFIX)
            )
            if not (is_own or any(fnmatch.fnmatch(path.name, each) for each in _LITTER + _OUTPUTS)):
                raise UsageError(
                    f"{self.path} holds {path.name}, and no run to resume. Choose a new or empty output."
                )

    def _differences(self, config: Config) -> list[str]:
        """The settings that make `config` another run than the stored one."""
        stored = loading.apply(self.settings(), [])
        free = {"model.trust_remote_code"}
        if (
            stored.model.truncate is None
        ):  # so far everything has fitted, and a rule would have changed nothing
            free.add("model.truncate")
        if self.is_legacy and config.algorithm.cut_reply == "end":
            free.add(_CUT_REPLY)
        # Where a file or a model has moved or been copied, the digests say whether it is the same.
        declared, now = loading.path_keys(find_factory(config.env.id)), loading.defining(config)
        for key, path in loading.defining(stored).items():
            if key in declared or (".kwargs." in key and not self.is_legacy):
                free |= {key} if _is_local(path) and _is_local(now.get(key)) else set()
        if os.path.exists(stored.model.name) and not self._started_from(RunFolder(config.model.name), config):
            free.discard("model.name")

        def differing(legacy: bool) -> list[str]:
            old, new = (loading.defining(each, legacy=legacy) for each in (stored, config))
            # The digests also tell one object from another.
            objects = [key for key in old if all(OBJECT.fullmatch(str(each.get(key))) for each in (old, new))]
            ignored = free if self.is_legacy else free.union(objects)
            return [key for key in sorted(old | new) if old.get(key) != new.get(key) and key not in ignored]

        if not (keys := differing(legacy=False)) or not differing(legacy=True):
            return []
        old, new = (dict(flatten(shareable(loading.recorded(each)))) for each in (stored, config))
        return [
            f"{key} differs"
            if WITHHELD in (old.get(key), new.get(key)) or old.get(key) == new.get(key)
            else f"{key}: {old.get(key)!r:.200} -> {new.get(key)!r:.200}"
            for key in keys
        ]

    def _started_from(self, earlier: "RunFolder", config: Config) -> bool:
        """Whether `earlier` has the weights of the run from which this one began, if either is a run."""
        if not (self.start.exists() and earlier.exists()):
            return self.start.exists() == earlier.exists()
        return (
            self.start.checkpoint().state["files"]
            == earlier.checkpoint(config.model.checkpoint).state["files"]
        )


def _is_local(path: Any) -> bool:
    return isinstance(path, str) and (os.path.isabs(path) or os.path.exists(path))


def default_folder(recipe: str, config: Config) -> str:
    """The output folder of a command that names none: the one that it made before, or else a new one.

    Version 0.1 spelt objects out, and its default for `algorithm.cut_reply` was "bootstrap". So a command's
    folder may have one of several names, and a name without that key may hold a run with either value.
    """
    is_set = "cut_reply" in config.algorithm.model_fields_set
    names = [
        loading.folder_name(recipe, config, legacy=legacy, with_cut_reply=with_cut_reply)
        for legacy in (False, True)
        for with_cut_reply in (is_set, not is_set)
    ]
    for name, run in zip(names, map(RunFolder, names), strict=True):
        if run.exists() and (
            run.stored_cut_reply() == config.algorithm.cut_reply or (run.is_legacy and not is_set)
        ):
            return name
    return names[1] if RunFolder(names[0]).exists() else names[0]


def starting_run(config: Config) -> RunFolder | None:
    """The run that `model.name` names, as it was when this one began."""
    kept = [RunFolder(config.output).start] if config.output else []
    return next((run for run in (*kept, RunFolder(config.model.name)) if run.exists()), None)
