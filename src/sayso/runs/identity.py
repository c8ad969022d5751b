"""What a run depends on besides its settings: the user's code, the data, and its starting model."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from sayso.config import loading
from sayso.config.objects import leaves, record
from sayso.config.schema import FORMAT, LANGUAGE_KINDS, Config, ModelConfig
from sayso.config.user_code import UserCode
from sayso.config.values import digest
from sayso.envs.batch import EnvBatch
from sayso.envs.factory import built_in_factory, find_factory
from sayso.envs.tables import rows_digest
from sayso.errors import UsageError
from sayso.files import write_file, writing
from sayso.importing import find_callable
from sayso.runs.checkpoints import Checkpoint, file_digest, read_json
from sayso.runs.folder import IDENTITY, RunFolder
from sayso.runs.named_files import content_digest
from sayso.runs.trust import callables_named

Digests = dict[str, str]
TRAINING_ROWS = "the training rows in env.kwargs"
GO_ON = "add accept_changes=true to go on regardless"

# Entries of a model's config files that say where and how it was saved, or that training overrides.
_INCIDENTAL = {
    *("transformers_version", "peft_version", "_name_or_path", "base_model_name_or_path"),
    *("dtype", "torch_dtype", "use_cache", "inference_mode"),
}
_PROBE = "  Go left; don't STOP!\n\tÉté 12345 ½ 日本語 🙂 "


@dataclass
class Identity:
    """The content of a run's identity.json. Digests are kept under the names that messages give them."""

    code: Digests = field(default_factory=dict)
    files: dict[str, str | None] = field(default_factory=dict)  # None for one that the run itself writes
    inputs: Digests = field(default_factory=dict)
    failed: bool = False  # the run stopped on an error, so its code and files may be mended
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

    def changed_code(self, now: "Identity") -> list[str]:
        """The code that differs, and the files that it reads."""
        code = [
            f"the code of {path}" for path, value in now.code.items() if self.code.get(path, value) != value
        ]
        return code + [name for name, value in now.files.items() if self.files.get(name) not in (None, value)]


def continued(run: RunFolder, config: Config, checkpoint: Checkpoint, now: Identity) -> Identity:
    """The identity with which a run goes on, its changes noted. Refuses those that were not accepted."""
    stored = Identity.read(run)
    code, inputs = stored.changed_code(now), stored.changed_inputs(now.inputs)
    if run.is_legacy and checkpoint.state.get("prompts") not in (None, now.inputs.get(TRAINING_ROWS)):
        inputs.append(TRAINING_ROWS)
    may_mend = stored.failed and checkpoint.state["update"] < config.updates
    if (refused := inputs if may_mend else inputs + code) and not config.accept_changes:
        raise UsageError(
            f"{_listing(refused)} changed since {run.path} was trained. Choose another output to train anew, "
            f"or {GO_ON}."
        )
    changed = inputs + code
    if (before := run.stored_cut_reply()) != config.algorithm.cut_reply:
        changed.append(f"algorithm.cut_reply (from {before} to {config.algorithm.cut_reply})")
    change = {"update": checkpoint.state["update"], "changed": changed, "accepted": config.accept_changes}
    # A file that was not there at the start is the run's own work, unless new code has named it.
    is_input = bool(code) or run.is_legacy
    return Identity(
        now.code,
        {name: value if stored.files.get(name, is_input) else None for name, value in now.files.items()},
        now.inputs,
        changes=[*stored.changes, change]
        if changed or (run.is_legacy and config.accept_changes)
        else stored.changes,
    )


def note_failure(run: RunFolder, now: Identity) -> None:
    """Record that the run's own code has failed, so that it resumes once that is mended."""
    if not run.is_legacy and not (stored := Identity.read(run)).changed_code(now):
        stored.failed = True
        stored.write(run)


def note_written(run: RunFolder, names: Collection[str]) -> None:
    """Leave files that the run has written, such as a log of the user's, out of its identity."""
    stored = Identity.read(run)
    stored.files |= dict.fromkeys(names)
    stored.write(run)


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


def user_code(config: Config, sections: Collection[str] = loading.CALLED) -> UserCode:
    """The user's environment and algorithm, and the functions and objects in their kwargs."""
    roots: dict[str, Any] = {}
    if built_in_factory(config.env.id) is None:
        factory = find_factory(config.env.id)
        roots["env.id"] = factory.creator
        if isinstance(spec := factory.source, EnvSpec):
            roots["env.id > its registration"] = spec.kwargs, spec.max_episode_steps
    if "algorithm" in sections and ":" in config.algorithm.name:
        roots["algorithm.name"] = find_callable(config.algorithm.name, "algorithm.name")
    for section in sections:
        for name, value in getattr(config, section).kwargs.items():
            key, found = f"{section}.kwargs.{name}", []
            # A name and the function itself must give the same digests, since a resume may get either.
            for place, each in leaves(key, value):
                if names := callables_named(config, place, record(each) if callable(each) else each):
                    with suppress(UsageError):  # the user's own environment may mean something else by it
                        found.append(each if callable(each) else find_callable(names[0], key))
                elif not isinstance(each, str | int | float | os.PathLike | None) and not _is_array(each):
                    found.append(each)
            if len(found) > 16:  # the cells of a table, which are not worth a name each
                found = [found]
            elif found:  # a library's client shows only in these
                roots[f"{key} > its arguments"] = list(map(record, found))
            roots |= {f"{key}[{index}]" if index else key: each for index, each in enumerate(found)}
    return UserCode(roots)


def _is_array(value: Any) -> bool:
    """Whether config.yaml holds it in full, as a list."""
    return hasattr(type(value), "tolist")


def environment_digests(envs: EnvBatch) -> Digests:
    """Digests of the rows that an environment reports, through `fingerprint()` and `problems()`."""
    training, held_out = envs.fingerprint(), [problem.text for problem in envs.problems() if problem.held_out]
    digests = {TRAINING_ROWS: training, "the held-out rows in env.kwargs": digest(repr(held_out))}
    return {name: value for name, value in digests.items() if value is not None}


def data_digests(config: Config) -> Digests:
    """Digests of the rows that the settings name."""
    digests = {}
    for key in loading.path_keys(find_factory(config.env.id)):
        path = loading.lookup(config, key)
        if key.startswith("model.") or not isinstance(path, str):
            continue
        if os.path.exists(path):
            digests[f"the rows of {key}"] = content_digest(Path(path))
        elif key.startswith("data."):  # an environment reports the rows of a data set itself
            with suppress(UsageError):  # a source of the user's own may read it in its own way
                digests[f"the rows of {key}"] = rows_digest(path)
    return digests


def first_model(config: Config, start: RunFolder | None) -> ModelConfig:
    """The settings of the model with which a chain of runs began, of which `start` is the last."""
    model = config.model
    while start and start.exists():
        model, start = loading.apply(start.settings(), []).model, start.start
    return model


def model_digests(config: Config, start: RunFolder | None) -> Digests:
    """Digests of the starting model. Where `start` is a run, they are of the model that it began from."""
    if config.policy.kind not in LANGUAGE_KINDS:
        return {}
    from sayso.model import hub

    model = first_model(config, start)
    source = hub.at_revision(model.name, model.revision)
    base = hub.adapter_base(source)
    homes = [name for name in (model.adapter, source, base) if name]
    weighted = homes if model.pretrained else [name for name in (model.adapter, base and source) if name]
    digests = {"the starting weights": digest(repr([_weights_digests(name) for name in weighted]))}
    digests["the model's config.json"] = digest(
        json.dumps([_settings(name) for name in homes], sort_keys=True)
    )
    if home := next(filter(hub.has_tokenizer, homes), None):
        tokenizer = hub.read_tokenizer(home, config.model.trust_remote_code)
        # What it does, since its files differ with the version of transformers that saved them.
        vocabulary = sorted(tokenizer.get_vocab().items())
        text = _PROBE + tokenizer.decode([token for _, token in vocabulary[:: 1 + len(vocabulary) // 4096]])
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id
        digests["the tokenizer"] = digest(repr([vocabulary, ends, tokenizer(text, verbose=False).input_ids]))
        if config.prompt.chat:
            digests["the chat template"] = digest(
                repr([tokenizer.chat_template, getattr(tokenizer, "response_template", None)])
            )
    return digests


def _settings(name: str) -> dict[str, Any]:
    """What a model's or an adapter's config files say about the network, and about the end of a reply."""
    from sayso.model.hub import find, reading

    def read(file: str) -> dict[str, Any]:
        return json.loads(Path(path).read_bytes()) if (path := find(name, file)) else {}

    with reading("model", name):
        settings = read("config.json") | read("adapter_config.json")
        ends = read("generation_config.json").get("eos_token_id")
    return {key: value for key, value in settings.items() if key not in _INCIDENTAL} | {"ends": ends}


def _weights_digests(name: str) -> list[str]:
    """The SHA-256 of each file of weights that loading a model or an adapter would read."""
    from sayso.model.hub import find, reading

    def sha256(path: str) -> str:
        file = Path(path).resolve()  # the hub's cache names a large file by this very digest
        return file.name if file.parent.name == "blobs" and len(file.name) == 64 else file_digest(file)

    with reading("model", name):
        for file in ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin"):
            if path := find(name, file):
                return [sha256(path)]
            if index := find(name, f"{file}.index.json"):
                shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
                return [sha256(find(name, shard) or shard) for shard in shards]
    return []


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more
