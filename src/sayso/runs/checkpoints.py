"""The stored form of a run's state. docs/runs.md describes the format."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso.config.schema import FORMAT
from sayso.errors import SaysoError, UsageError
from sayso.files import remove_folder, replacing

if TYPE_CHECKING:
    from torch import Tensor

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
    """A stored snapshot. Its tensors are read, and checked, when they are asked for."""

    folder: Path
    state: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        state = read_json(path := folder / STATE)
        if state.pop("sha256", None) != _state_digest(state):
            raise UsageError(f"{path} is damaged: it does not match its checksum")
        return cls(folder, state)

    @property
    def validated_on_test_rows(self) -> bool:
        """Whether version 0.1 wrote it for a set of prompts. It chose `best` on the rows of `sayso eval`."""
        return "curve" not in self.state and self.state.get("prompts") is not None

    @property
    def was_best(self) -> bool:
        """Whether evaluation during training found it the best so far."""
        return bool(self.state["best"]) and self.state["best"]["update"] == self.state["update"]

    def verify(self, *names: str) -> None:
        for name in names:
            path = self.folder / name
            if not path.is_file():
                raise UsageError(f"{path} is missing")
            if file_digest(path) != self.state["files"][name]:
                raise UsageError(f"{path} is truncated or damaged: it does not match its checksum")

    def tensors(self, name: str) -> dict[str, "Tensor"]:
        from safetensors.torch import load_file

        self.verify(name)
        # Copies, since Windows cannot remove a file while tensors are mapped from it.
        return {key: tensor.clone() for key, tensor in load_file(self.folder / name).items()}


class Checkpoints:
    """The checkpoints of a run. Each has its final name only while it is whole."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def updates(self) -> list[int]:
        names = (re.fullmatch(r"update-(\d{6,})", path.name) for path in self.root.glob("update-*"))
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
        try:
            with replacing(self._folder(update)) as draft:
                _write(draft, snapshot)
        except (OSError, SafetensorError) as error:
            raise SaysoError(
                f"cannot save update {update} in {self.root}: {error}. Earlier ones are kept."
            ) from error
        for old in self.updates()[:-keep]:
            if not best or old != best["update"]:
                with suppress(OSError):  # Windows moves no folder while a reader has one of its files open
                    self.remove(old)

    def remove(self, update: int) -> None:
        """Remove a checkpoint, unless someone has put other files in it."""
        if set(os.listdir(self._folder(update))) <= {STATE, WEIGHTS, MOMENTS}:
            remove_folder(self._folder(update))

    def _folder(self, update: int) -> Path:
        return self.root / f"update-{update:06d}"


def read_json(path: Path) -> dict[str, Any]:
    """Read one of sayso's JSON files, and check the version of its format."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if version != FORMAT:
        raise UsageError(f"{path} has format {version}; this sayso reads {FORMAT}. Upgrade sayso.")
    return content


def _write(folder: Path, snapshot: Snapshot) -> None:
    from safetensors.torch import save_file

    folder.mkdir()
    save_file(snapshot.weights, folder / WEIGHTS)
    save_file(snapshot.moments, folder / MOMENTS)
    files = {name: file_digest(folder / name) for name in (WEIGHTS, MOMENTS)}
    state = {"format": FORMAT, **snapshot.state, "files": files}
    (folder / STATE).write_bytes(json.dumps({**state, "sha256": _state_digest(state)}).encode())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _state_digest(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state).encode()).hexdigest()
