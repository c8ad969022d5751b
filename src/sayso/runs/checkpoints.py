"""The stored form of a run's state. docs/runs.md describes the format."""

import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso.errors import SaysoError, UsageError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
STATE = "state.json"
WEIGHTS = "weights.safetensors"
MOMENTS = "optimizer.safetensors"


@dataclass(frozen=True)
class Snapshot:
    """A whole run after one update, in memory."""

    state: dict[str, Any]
    weights: dict[str, "Tensor"]
    moments: dict[str, "Tensor"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        path = folder / STATE
        try:
            state = json.loads(path.read_bytes())
            version = state["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged: {error}") from error
        if version != FORMAT:
            raise UsageError(f"{path} has format {version}; this sayso reads {FORMAT}. Upgrade sayso.")
        if state.pop("sha256", None) != _state_digest(state):
            raise UsageError(f"{path} is damaged: it does not match its checksum")
        return cls(folder, state)

    def verify(self, *names: str) -> None:
        for name in names:
            path = self.folder / name
            if not path.is_file():
                raise UsageError(f"{path} is missing")
            if _file_digest(path) != self.state["files"][name]:
                raise UsageError(f"{path} is truncated or damaged: it does not match its checksum")

    def tensors(self, name: str) -> dict[str, "Tensor"]:
        from safetensors.torch import load_file

        self.verify(name)
        return load_file(self.folder / name)


class Checkpoints:
    """A folder has its final name only while it is whole."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def updates(self) -> list[int]:
        names = (re.fullmatch(r"update-(\d+)", path.name) for path in self.root.glob("update-*"))
        return sorted(int(name[1]) for name in names if name)

    def open(self, update: int) -> Checkpoint:
        return Checkpoint.open(self._folder(update))

    def latest(self) -> Checkpoint | None:
        updates = self.updates()
        return self.open(updates[-1]) if updates else None

    def save(self, snapshot: Snapshot, keep: int) -> None:
        """Write the snapshot, then remove all but the last `keep` checkpoints and the best."""
        from safetensors import SafetensorError

        update, best = snapshot.state["update"], snapshot.state["best"]
        draft = self.root / "unfinished"
        try:
            shutil.rmtree(draft, ignore_errors=True)
            _write(draft, snapshot)
            draft.rename(self._folder(update))
            sync(self.root)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise SaysoError(
                f"cannot save update {update} in {self.root}: {error}. Earlier ones are kept."
            ) from error
        for old in self.updates()[:-keep]:
            if not best or old != best["update"]:
                self._folder(old).rename(draft)
                shutil.rmtree(draft)

    def _folder(self, update: int) -> Path:
        return self.root / f"update-{update:06d}"


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(folder: Path, snapshot: Snapshot) -> None:
    from safetensors.torch import save_file

    folder.mkdir()
    save_file(snapshot.weights, folder / WEIGHTS)
    save_file(snapshot.moments, folder / MOMENTS)
    files = {name: _file_digest(folder / name) for name in (WEIGHTS, MOMENTS)}
    state = {"format": FORMAT, **snapshot.state, "files": files}
    (folder / STATE).write_text(json.dumps({**state, "sha256": _state_digest(state)}))
    for path in (*folder.iterdir(), folder):
        sync(path)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state_digest(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
