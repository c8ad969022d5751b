"""What a run depends on besides its settings: the user's code, the data, and its starting model."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from sayso.config import loading
from sayso.config.objects import OBJECT, record, revived
from sayso.config.schema import FORMAT, LANGUAGE_KINDS, Config
from sayso.config.user_code import UserCode, digest
from sayso.envs.batch import EnvBatch
from sayso.envs.factory import built_in_factory, find_factory
from sayso.errors import UsageError
from sayso.files import write_file, writing
from sayso.importing import find_callable
from sayso.runs.checkpoints import Checkpoint, file_digest, read_json
from sayso.runs.folder import EPISODES, IDENTITY, RunFolder
from sayso.runs.trust import callables_named

Digests = dict[str, str]
TRAINING_ROWS = "the training rows in env.kwargs"
GO_ON = "add accept_changes=true to go on regardless"

_PROBE = "  Go left; don't STOP!\n\tÉté 12345 ½ 日本語 🙂 "


@dataclass
class Identity:
    """The content of a run's identity.json. Digests are kept under the names that messages give them."""

    code: dict[str, str | None] = field(default_factory=dict)  # None for a value that training itself changes
    inputs: Digests = field(default_factory=dict)
    failed: bool = False  # the run stopped on an error in the user's code
    changes: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, run: RunFolder) -> "Identity":
        """A run's identity. That of a run of version 0.1 is empty."""
        stored = {} if run.is_legacy else read_json(run.path / IDENTITY)
        return cls(**{key: stored[key] for key in asdict(cls()) if key in stored})

    def write(self, run: RunFolder) -> None:
        with writing(run.path / IDENTITY):
            write_file(run.path / IDENTITY, json.dumps({"format": FORMAT, **asdict(self)}, indent=1))

    def changed_inputs(self, inputs: Digests) -> list[str]:
        return [name for name, value in inputs.items() if self.inputs.get(name, value) != value]


def continued(run: RunFolder, config: Config, checkpoint: Checkpoint, now: Identity) -> Identity:
    """The identity with which a run goes on, its changes noted. Refuses those that were not accepted."""
    stored = Identity.read(run)
    code = [
        f"the code of {path}"
        for path, value in now.code.items()
        if stored.code.get(path) not in (None, value)
    ]
    inputs = stored.changed_inputs(now.inputs)
    if run.is_legacy and checkpoint.state.get("prompts") not in (None, now.inputs.get(TRAINING_ROWS)):
        inputs.append(TRAINING_ROWS)
    if (refused := inputs if stored.failed else inputs + code) and not config.accept_changes:
        raise UsageError(
            f"{_listing(refused)} changed since {run.path} was trained. Choose another output to train anew, "
            f"or {GO_ON}."
        )
    changed = inputs + code
    if (before := run.stored_cut_reply()) != config.algorithm.cut_reply:
        changed.append(f"algorithm.cut_reply (from {before} to {config.algorithm.cut_reply})")
    change = {"update": checkpoint.state["update"], "changed": changed, "accepted": config.accept_changes}
    return Identity(
        {path: stored.code.get(path, value) and value for path, value in now.code.items()},
        now.inputs,
        changes=[*stored.changes, change]
        if changed or (run.is_legacy and config.accept_changes)
        else stored.changes,
    )


def announce_changes(run: RunFolder, identity: Identity) -> None:
    """Log the changes that `identity` adds to the stored one."""
    for change in identity.changes[len(Identity.read(run).changes) :]:
        if change["changed"]:
            message = "%s changed after update %d. %s records it."
            logging.getLogger("sayso").warning(
                message, _listing(change["changed"]), change["update"], IDENTITY
            )


def check_base_model(run: RunFolder, config: Config, start: RunFolder | None) -> None:
    """Refuse a run whose starting model now has other weights, another tokenizer or another template."""
    if run.is_legacy or config.accept_changes:
        return
    if changed := Identity.read(run).changed_inputs(model_digests(config, start)):
        raise UsageError(
            f"{_listing(changed)} changed since {run.path} was trained. Restore the model, or {GO_ON}."
        )


def waive_accepted(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """Drop a checkpoint's own fingerprint of the starting model, once the user has accepted a change."""
    changes = Identity.read(RunFolder(checkpoint.folder.parents[1])).changes
    if config.accept_changes or any(change["accepted"] for change in changes):
        return Checkpoint(checkpoint.folder, checkpoint.state | {"starting_model": None})
    return checkpoint


def code_digests(config: Config) -> dict[str, str | None]:
    """Digests of the user's environment and algorithm, and of the functions and objects in their kwargs."""
    roots: dict[str, Any] = {}
    if built_in_factory(config.env.id) is None:
        factory = find_factory(config.env.id)
        roots["env.id"] = factory.creator
        if isinstance(spec := factory.source, EnvSpec):
            roots["env.id > its registration"] = spec.kwargs, spec.max_episode_steps
    if ":" in config.algorithm.name:
        roots["algorithm.name"] = find_callable(config.algorithm.name, "algorithm.name")
    for section in loading.CALLED:
        for name, value in getattr(config, section).kwargs.items():
            key = f"{section}.kwargs.{name}"
            for index, text in enumerate(callables_named(key, value)):
                with suppress(UsageError):  # the user's own environment may mean something else by the text
                    roots[f"{key}[{index}]" if index else key] = find_callable(text, key)
            if OBJECT.search(json.dumps(description := record(value))):
                roots[f"{key} > its objects" if key in roots else key] = revived(value, key, secrets=False)
                roots[f"{key} > its arguments"] = description
    return dict(UserCode(roots).digests)


def environment_digests(envs: EnvBatch) -> Digests:
    """Digests of the rows that an environment reports, through `fingerprint()` and `problems()`."""
    training, held_out = envs.fingerprint(), [problem.text for problem in envs.problems() if problem.held_out]
    digests = {TRAINING_ROWS: training, "the held-out rows in env.kwargs": digest(repr(held_out))}
    return {name: value for name, value in digests.items() if value is not None}


def data_digests(config: Config) -> Digests:
    """Digests of the files of rows that the settings name, and of the local models in their kwargs."""
    digests = {}
    for key in loading.path_keys(find_factory(config.env.id)):
        path = loading.lookup(config, key)
        if not key.startswith("model.") and isinstance(path, str) and os.path.exists(path):
            digests[f"the rows of {key}"] = _rows_digest(Path(path))
    for section in loading.CALLED:
        for name, value in getattr(config, section).kwargs.items():
            if folders := list(_model_folders(value)):
                files = [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]
                digests[f"the model in {section}.kwargs.{name}"] = digest(
                    repr([file_digest(path) for path in files if path.suffix != ".md"])
                )
    return digests


def model_digests(config: Config, start: RunFolder | None) -> Digests:
    """Digests of the starting model. Where `start` is a run, they are of the model that it began from."""
    if config.policy.kind not in LANGUAGE_KINDS:
        return {}
    from sayso.model import hub

    model = config.model
    while start and start.exists():
        model, start = loading.apply(start.settings(), []).model, start.start
    base = hub.adapter_base(model.name)
    homes = [name for name in (model.adapter, model.name, base) if name]
    weighted = homes if model.pretrained else [name for name in (model.adapter, base and model.name) if name]
    digests = {"the starting weights": digest(repr([_weights_digests(name) for name in weighted]))}
    if home := next(filter(hub.has_tokenizer, homes), None):
        tokenizer = hub.read_tokenizer(home, config.model.trust_remote_code)
        # What it does, since its files differ with the version of transformers that saved them.
        vocabulary = sorted(tokenizer.get_vocab().items())
        text = _PROBE + tokenizer.decode([token for _, token in vocabulary[:: 1 + len(vocabulary) // 4096]])
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id
        digests["the tokenizer"] = digest(repr([vocabulary, ends, tokenizer(text, verbose=False).input_ids]))
        if config.prompt.chat:
            digests["the chat template"] = digest(repr(tokenizer.chat_template))
    return digests


def _weights_digests(name: str) -> list[str]:
    """The SHA-256 of each file of weights that loading a model or an adapter would read."""
    from transformers.utils import cached_file

    from sayso.model.hub import reading

    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    def sha256(path: str) -> str:
        file = Path(path).resolve()  # the hub's cache names a large file by this very digest
        return file.name if file.parent.name == "blobs" and len(file.name) == 64 else file_digest(file)

    with reading("model", name):
        for file in ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"):
            if path := find(file):
                return [sha256(path)]
            if index := find(f"{file}.index.json"):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                return [sha256(cached_file(name, shard)) for shard in shards]
    return []


def _rows_digest(path: Path) -> str:
    """Line ends and empty lines do not count."""
    if (path / EPISODES).is_file():
        path /= EPISODES
    if path.is_dir():  # datasets keeps its caches beside a saved table
        files = [
            each for each in sorted(path.rglob("*")) if each.is_file() and not each.name.startswith("cache-")
        ]
        return digest(repr([file_digest(each) for each in files]))
    total = hashlib.sha256()
    with path.open("rb") as file:
        for line in filter(None, map(bytes.strip, file)):
            total.update(line + b"\n")
    return total.hexdigest()[:16]


def _model_folders(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _model_folders(each)
    elif isinstance(value, str | os.PathLike) and value and os.path.isdir(value):
        names = os.listdir(value)
        if "config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names):
            yield Path(value)


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
