"""What a user names as an agent: a run folder, an export or a bare model."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sayso.config.loading import Override
from sayso.config.schema import Config
from sayso.config.values import digest
from sayso.errors import UsageError
from sayso.files import write_file
from sayso.runs.checkpoints import WEIGHTS, Checkpoint, read_json
from sayso.runs.folder import CONFIG, EPISODES, RunFolder, starting_run
from sayso.runs.identity import check_base_model, waive_accepted
from sayso.runs.trust import stored_config, user_note

# What an export needs beyond its weights to act as its run did.
POLICY_FILE = "sayso.json"

# Where a run was trained says nothing about the machine that now reads it.
_HERE = {
    "workers": 1,
    "model.device": "auto",
    "distributed": {"shard": False, "offload": False, "restarts": 0},
}


@dataclass
class ModelSource:
    """An agent's settings, and for a run the checkpoint with its weights."""

    config: Config
    checkpoint: Checkpoint | None = None
    which: str | int = "last"

    def current_checkpoint(self) -> Checkpoint | None:
        """The checkpoint to read now. A run that is still training may have replaced the one first found."""
        if self.checkpoint is not None and not self.checkpoint.folder.exists():
            self.checkpoint = RunFolder(self.checkpoint.folder.parents[1]).checkpoint(self.which)
        return self.checkpoint and waive_accepted(self.checkpoint, self.config)

    @property
    def is_best(self) -> bool:
        """Whether the checkpoint is the one that evaluation during training chose."""
        return self.checkpoint is not None and self.which != "last" and self.checkpoint.was_best

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the settings name, as the run showed them. This imports nothing."""
        return self._state().get("tools", []) if self.config.env.kwargs.get("tools") else []

    @property
    def is_reward_model(self) -> bool:
        return self._state().get("agent", {}).get("is_reward_model", False)

    def _state(self) -> dict[str, Any]:
        return self.checkpoint.state if self.checkpoint else read_policy(Path(self.config.model.name))

    def first_episode(self) -> dict[str, Any]:
        """The first line of a run's episodes.jsonl. It is empty where there is none."""
        with suppress(OSError, ValueError), Path(str(self.config.output), EPISODES).open("rb") as lines:
            return json.loads(lines.readline())
        return {}

    def tensor_names(self) -> list[str]:
        """The names of the checkpoint's weights."""
        if (checkpoint := self.current_checkpoint()) is None:
            return []
        with safe_open(checkpoint.folder / WEIGHTS, "numpy") as weights:
            return list(weights.keys())


def find_source(
    source: str | os.PathLike[str],
    overrides: Sequence[Override] = (),
    which: str | int = "last",
    *,
    plays: bool = False,
) -> ModelSource:
    """Read and check what `source` names. Its environment is imported only if the caller `plays` it."""
    folder, runs = RunFolder(source), ["env"] if plays else []
    # Other trainers leave a config.yaml or checkpoints/ beside a model.
    is_model = any(os.path.isfile(folder.path / name) for name in ("config.json", "adapter_config.json"))
    if folder.exists() or (
        not is_model and any(map(os.path.exists, (folder.path / CONFIG, folder.checkpoints.root)))
    ):
        config = stored_config(
            folder.path, folder.settings(), [_HERE, *overrides, {"output": folder.path}], runs
        )
        checkpoint = folder.checkpoint(which)
        checkpoint.verify(WEIGHTS)
        check_base_model(folder, config, starting_run(config))
        return ModelSource(config, checkpoint, which)
    if which != "last":
        raise UsageError(f"{source} is not a run folder, so it has no checkpoint {which!r}")
    key = "policy.kind" if source in ("random", "bot") else "model.name"
    policy = read_policy(folder.path)
    stored = policy_settings(policy.get("config", {}))
    if plays and (env := _own_environment(policy)):
        stored["env"] = env
    return ModelSource(stored_config(folder.path, stored, [{key: os.fspath(source)}, *overrides], runs))


def remember_export(folder: Path, run: RunFolder) -> None:
    """Note which run this user has made an export from, since that has the settings which are not shared."""
    note = {"run": os.path.abspath(run.path), "env": digest(repr(run.settings()["env"]))}
    with suppress(OSError):  # the user will then be asked for them
        write_file(user_note("exports", read_policy(folder)), json.dumps(note))


def _own_environment(policy: dict[str, Any]) -> dict[str, Any] | None:
    """The whole `env` section of an export that this user has made, while its run is there and unchanged."""
    with suppress(OSError, ValueError):
        note = json.loads(user_note("exports", policy).read_bytes())
        env = RunFolder(note["run"]).settings()["env"]
        return env if digest(repr(env)) == note["env"] else None
    return None


def policy_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """The part of a run's settings that an export holds."""
    kept: dict[str, Any] = {
        section: tree[section] for section in ("env", "prompt", "policy") if section in tree
    }
    model = {
        key: value for key, value in tree.get("model", {}).items() if key in ("special_tokens", "truncate")
    }
    return {"model": model, **kept}


def read_policy(folder: Path) -> dict[str, Any]:
    """An export's policy file. It is empty for any other model."""
    return read_json(folder / POLICY_FILE) if os.path.isfile(folder / POLICY_FILE) else {}
