"""From a recipe and `key=value` overrides to a checked Config, and back to YAML."""

import difflib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from sayso.config import yaml_text
from sayso.config.objects import describe
from sayso.config.schema import FORMAT, PROMPTS_ENV, Config, LoraConfig, template_of
from sayso.errors import UsageError

Tree = dict[str, Any]
Override = str | Mapping[str, Any]

RECIPES = Path(__file__).parents[1] / "recipes"

# Settings that may change while a run stays the same run.
INCIDENTAL = (
    "output",
    "updates",
    "workers",
    "model.device",
    "model.token_budget",
    "model.gradient_checkpointing",
    "env.parallel",
    "checkpoint",
    "eval",
    "distributed",
    "log",
)
# A command line's value for these is taken as typed. YAML would cut it at a # and read 010 as 8.
_TEXTS = ("output", "model.name", "model.adapter", "data.path", "prompt.template", "prompt.system")


def load_config(recipe: str | os.PathLike[str], overrides: Sequence[Override] = ()) -> Config:
    """Read a built-in recipe, a YAML file or a run folder's config, and name its output folder."""
    path = _find_recipe(str(recipe))
    tree = read_yaml(path)
    if path.name == "config.yaml" and any(path.parent.glob("checkpoints/update-*/state.json")):
        tree["output"] = str(path.parent)  # the run may have moved, and so may the working directory
    config = apply(tree, overrides)
    prompt = config.prompt.model_copy(update={"template": template_of(config)})
    return config.model_copy(update={"output": config.output or _folder_name(path, config), "prompt": prompt})


def apply(base: Tree, overrides: Sequence[Override]) -> Config:
    changes: Tree = {}
    for override in overrides:
        changes = _merge(changes, _parse(override))
    old_env, new_env = base.get("env"), changes.get("env")
    if isinstance(old_env, dict) and isinstance(new_env, dict) and "id" in new_env:
        # A recipe's arguments belong to the recipe's environment.
        kept = old_env.get("kwargs", {}) if new_env["id"] == old_env.get("id") else {}
        base = {**base, "env": {**old_env, "kwargs": kept}}
    return _validate(_merge(base, changes))


def changed_keys(overrides: Sequence[Override]) -> set[str]:
    return {key for override in overrides for key, _ in flatten(_parse(override))}


def read_yaml(path: Path) -> Tree:
    try:
        tree = yaml_text.parse(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if not isinstance(tree, dict) or not tree:
        raise UsageError(f"{path} holds no settings. Write them as `key: value` lines.")
    if tree.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{path} has format {tree['format']}; this sayso reads {FORMAT}. Upgrade sayso.")
    return _parse(tree)


def to_yaml(config: Config) -> str:
    return yaml_text.render(plain(config.model_dump()))


def differences(stored: Config, requested: Config) -> list[str]:
    """The settings that would make `requested` another run."""
    old, new = _defining(stored.model_dump()), _defining(requested.model_dump())
    # Where a file or a model has moved, the checkpoint's digests say whether it is the same.
    free = {key for key, path in _paths(stored).items() if os.path.isabs(path) and not os.path.exists(path)}
    if stored.model.truncate is None:  # so far everything has fitted, and a rule would have changed nothing
        free.add("model.truncate")
    return [
        f"{key}: {old.get(key)!r:.200} -> {new.get(key)!r:.200}"
        for key in sorted(old | new)
        if old.get(key) != new.get(key) and not (key in free and new.get(key))
    ]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def known_keys() -> list[str]:
    keys = [key for key, _ in flatten(Config().model_dump())]
    return keys + [f"model.lora.{name}" for name in LoraConfig.model_fields]


def _find_recipe(name: str) -> Path:
    built_in = {path.stem: path for path in RECIPES.glob("*.yaml")}
    for path in (built_in.get(name), Path(name), Path(name, "config.yaml")):
        if path is not None and path.is_file():
            return path
    raise UsageError(f"{name!r} is neither a file nor a built-in recipe ({', '.join(sorted(built_in))})")


def _parse(override: Override) -> Tree:
    if not isinstance(override, str):
        tree: Tree = {}
        for key, value in override.items():
            for part in reversed(str(key).split(".")):
                value = {part: value}
            tree = _merge(tree, value)
        return tree
    if "=" not in override:
        raise UsageError(f"{override!r} is not a setting. Write it as key=value.")
    key, _, text = override.partition("=")
    if key in _TEXTS and text not in ("", "null") and not (text[0] in "\"'" and text[0] == text[-1]):
        return _parse({key: text})
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.from_dotlist([override]), resolve=False))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(
            f"cannot read {override!r}. Put text with : {{ or [ in quotes: key='\"text\"'"
        ) from error


def _merge(base: Tree, changes: Mapping[str, Any]) -> Tree:
    # omegaconf's merge cannot carry the functions and tables that Python callers put in env.kwargs.
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if nested else value
    return merged


def _validate(tree: Tree) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UsageError(_explain(error)) from None
    # A run is also read from other working directories.
    homes = {key: os.path.expanduser(path) for key, path in _paths(config).items()}
    found = {key: os.path.abspath(path) for key, path in homes.items() if os.path.exists(path)}
    output = config.output and os.path.expanduser(config.output)
    return Config.model_validate(_merge(tree, _parse({**found, "output": output})))


def _paths(config: Config) -> dict[str, str]:
    """The settings that may name a file or a folder."""
    given = {
        "model.name": config.model.name,
        "model.adapter": config.model.adapter,
        "data.path": config.data.path,
    }
    if config.env.id == PROMPTS_ENV:
        given |= {f"env.kwargs.{key}": config.env.kwargs.get(key) for key in ("prompts", "eval_prompts")}
    return {key: os.fspath(path) for key, path in given.items() if isinstance(path, str | os.PathLike)}


def _explain(error: ValidationError) -> str:
    keys = known_keys()
    problems: dict[str, str] = {}
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            key = next(flatten({key: problem["input"]}))[0]
            same_name = [known for known in keys if known.endswith("." + key.rpartition(".")[2])]
            near = difflib.get_close_matches(key, keys, 1, 0.8) or same_name
            problems[key] = f"unknown key {key}" + (f" (did you mean {near[0]}?)" if near else "")
        elif problem["type"] == "value_error":
            problems[key] = f"{key}.{problem['ctx']['error']}"
        else:
            # A union reports once for each of its members, under the member's name.
            key = max((known for known in keys if f"{key}.".startswith(f"{known}.")), key=len, default=key)
            wanted = problem["msg"].removeprefix("Input should be ")
            if problem["type"] == "model_type":
                wanted = f"a section, set as {key}.KEY=VALUE"
            start = (
                f"{problems[key]}, or" if key in problems else f"{key}={problem['input']!r:.200}: expected"
            )
            problems[key] = f"{start} {wanted}"
    return "; ".join(problems.values())


def plain(tree: Tree) -> Tree:
    """Objects from a Python caller are recorded by a description."""

    def name(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return value.tolist() if hasattr(value, "tolist") else describe(value)

    def convert(value: Any) -> Any:
        # Keys that are numbers stay so, since evaluation hands the recorded ones to the environment.
        if isinstance(value, dict):
            return {
                key if type(key) in (int, float, bool) else str(key): convert(each)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [convert(each) for each in value]
        return json.loads(json.dumps(value, default=name))

    return convert(tree)


def _defining(tree: Tree) -> Tree:
    skipped = tuple(f"{key}." for key in INCIDENTAL)
    recorded = json.loads(json.dumps(plain(tree)))  # keys as text, so that they can be sorted
    return {
        key: value for key, value in flatten(recorded) if not f"{key}.".startswith(skipped) and value != {}
    }


def _folder_name(recipe: Path, config: Config) -> str:
    # Defaults are left out, so that a key added by a later release renames no folder.
    defaults = _defining(Config().model_dump())
    chosen = {
        key: value for key, value in _defining(config.model_dump()).items() if value != defaults.get(key)
    }
    chosen.pop("seed", None)
    # A project that moves keeps its folders' names.
    chosen |= {key: os.path.relpath(path) for key, path in _paths(config).items() if os.path.isabs(path)}
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    return os.path.join("runs", f"{recipe.stem}-{digest}-seed{config.seed}")
