"""What a user names as an agent: a run folder, an export or a bare model."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso.config.loading import Override, apply
from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.runs.checkpoints import WEIGHTS, Checkpoint
from sayso.runs.folder import CONFIG, RunFolder

# What an export needs beyond its weights to act as its run did.
POLICY_FILE = "sayso.json"
POLICY_FORMAT = 1

# Where a run was trained says nothing about the machine that now reads it.
HERE = {
    "workers": 1,
    "model.device": "auto",
    "distributed": {"shard": False, "offload": False, "restarts": 0},
}


@dataclass
class ModelSource:
    config: Config
    checkpoint: Checkpoint | None = None
    which: str | int = "last"

    def catch_up(self) -> Checkpoint | None:
        """The checkpoint to read now. A run that is still training may have replaced the one first found."""
        if self.checkpoint is not None and not self.checkpoint.folder.exists():
            self.checkpoint = RunFolder(self.checkpoint.folder.parents[1]).checkpoint(self.which)
        return self.checkpoint


def find_source(
    source: str | os.PathLike[str], overrides: Sequence[Override] = (), which: str | int = "last"
) -> ModelSource:
    folder = RunFolder(source)
    # Other trainers leave a config.yaml or checkpoints/ beside a model.
    is_model = any(os.path.isfile(folder.path / name) for name in ("config.json", "adapter_config.json"))
    if folder.exists() or (
        not is_model and any(map(os.path.exists, (folder.path / CONFIG, folder.checkpoints.root)))
    ):
        config = folder.config([HERE, *overrides, {"output": folder.path}])
        checkpoint = folder.checkpoint(which)
        checkpoint.verify(WEIGHTS)
        return ModelSource(config, checkpoint, which)
    if which != "last":
        raise UsageError(f"{source} is not a run folder, so it has no checkpoint {which!r}")
    policy = read_policy(folder.path)
    key = "policy.kind" if source in ("random", "bot") else "model.name"
    return ModelSource(apply(policy.get("config", {}), [{key: os.fspath(source)}, *overrides]))


def read_policy(folder: Path) -> dict[str, Any]:
    """An export's policy file. It is empty for any other model."""
    path = folder / POLICY_FILE
    if not os.path.isfile(path):
        return {}
    try:
        policy = json.loads(path.read_bytes())
        version = policy["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    if version != POLICY_FORMAT:
        raise UsageError(f"{path} has format {version}; this sayso reads {POLICY_FORMAT}. Upgrade sayso.")
    return policy
