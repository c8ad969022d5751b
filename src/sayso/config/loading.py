"""From a recipe and `key=value` overrides to a checked Config, and from a Config to what a run records."""

import difflib
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from sayso.config.objects import record
from sayso.config.schema import FORMAT, Config, known_keys
from sayso.envs.factory import Factory, built_in_factory, find_factory
from sayso.envs.tables import split_name
from sayso.errors import UsageError
from sayso.files import flatten
from sayso.importing import name_callable

Tree = dict[str, Any]
Override = str | Mapping[str, Any]

RECIPES = Path(__file__).parents[1] / "recipes"

# Settings that may change while a run stays the same run.
INCIDENTAL = (
    *("output", "updates", "workers", "checkpoint", "eval", "distributed", "log"),
    *("model.device", "model.token_budget", "model.gradient_checkpointing", "env.parallel"),
    *("model.cache_mb", "model.layout", "env.concurrency", "rollout.max_gap"),
)
# The sections that have `kwargs`, each with its key that names what takes them.
CALLED = {"env": "id", "algorithm": "name"}

PATHS = ("model.name", "model.adapter", "data.path", "data.eval_path")
# A command line's value for these is taken as typed. YAML would cut it at a # and read 010 as 8.
_TEXTS = ("output", *PATHS, "model.revision", "prompt.template", "prompt.system")


class _Loader(yaml.SafeLoader):
    """Files go through PyYAML, since omegaconf would take `${` in a prompt for an interpolation."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {twice[0]} is given twice")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 reads 1e-4 as text.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d[eE][-+]?\d+$"), None)


def find_recipe(name: str | os.PathLike[str]) -> Path:
    built_in = {path.stem: path for path in RECIPES.glob("*.yaml")}
    for path in (built_in.get(str(name)), Path(name), Path(name, "config.yaml")):
        if path is not None and os.path.isfile(path):
            return path
    raise UsageError(f"{str(name)!r} is neither a file nor a built-in recipe ({', '.join(sorted(built_in))})")


def read_yaml(path: Path) -> Tree:
    """The settings in a recipe or in a run's config.yaml, as nested dicts. They are not checked yet."""
    try:
        tree = yaml.load(path.read_bytes(), _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if not isinstance(tree, dict) or not tree:
        raise UsageError(f"{path} holds no settings. Write them as `key: value` lines.")
    if tree.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{path} has format {tree['format']}; this sayso reads {FORMAT}. Upgrade sayso.")
    return _parse(tree)


def to_yaml(config: Config) -> str:
    return yaml.dump(recorded(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def listed(overrides: Sequence[Override | list[str]], settings: Mapping[str, Any]) -> list[Override]:
    """A Python caller's positional settings, lists of them and keyword arguments, as one list."""
    return [
        x for each in (*overrides, settings) for x in (each if isinstance(each, list | tuple) else [each])
    ]


def combine(overrides: Sequence[Override]) -> Tree:
    """The overrides as one nested dict. A later one wins."""
    changes: Tree = {}
    for override in overrides:
        changes = _merge(changes, _parse(override))
    for section, key in CALLED.items():
        if isinstance(given := changes.get(section), dict) and callable(value := given.get(key)):
            if not hasattr(value, "__qualname__"):
                raise UsageError(
                    f"{section}.{key} takes a class or a function, and {section}.kwargs its arguments."
                )
            changes[section] = given | {key: name_callable(value)}
    return changes


def apply(base: Tree, overrides: Sequence[Override]) -> Config:
    """Check `base` with the overrides applied. This imports nothing that the settings name."""
    changes = combine(overrides)
    for section, name in CALLED.items():
        old, new = base.get(section), changes.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            before = old.get(name, getattr(getattr(Config(), section), name))
            if new.get(name, before) != before:  # a recipe's kwargs are for its own environment and algorithm
                base = {**base, section: {**old, "kwargs": {}}}
    try:
        config = Config.model_validate(_merge(base, changes))
    except ValidationError as error:
        raise UsageError(_explain(error)) from None
    output = config.output and os.path.expanduser(config.output)
    return _with_absolute_paths(config.model_copy(update={"output": output}), PATHS)


def with_env_defaults(config: Config, factory: Factory | None) -> Config:
    """Fill in what the environment's family declares: its template, and which of its kwargs are paths."""
    if config.prompt.template == "auto":
        template = getattr(factory and factory.creator, "default_template", "plain")
        config = replaced(config, "prompt.template", template)
    if factory is None:
        return config
    if config.policy.kind == "symbolic" and "symbolic" in factory.options:  # that agent reads the grid
        config = replaced(config, "env.kwargs", {"symbolic": True} | config.env.kwargs)
    return _with_absolute_paths(config, path_keys(factory))


def path_keys(factory: Factory) -> list[str]:
    """The settings that may name a file or a folder to read."""
    return [*PATHS, *(f"env.kwargs.{name}" for name in getattr(factory.creator, "path_kwargs", ()))]


def lookup(config: Any, key: str) -> Any:
    """The value of a dotted key, or None for a keyword argument that is not set."""
    for name in key.split("."):
        config = config.get(name) if isinstance(config, dict) else getattr(config, name)
    return config


def replaced(config: Any, key: str, value: Any) -> Any:
    """A copy with another value for a dotted key. The value is not checked."""
    name, _, rest = key.partition(".")
    update = {name: replaced(lookup(config, name), rest, value) if rest else value}
    return config | update if isinstance(config, dict) else config.model_copy(update=update)


def recorded(config: Config, *, legacy: bool = False) -> Tree:
    """The settings as plain data. With `legacy`, objects are spelt out as version 0.1 did."""
    tree = config.model_dump()
    if not legacy:  # pydantic has replaced each dataclass by its values
        for section in CALLED:
            tree[section]["kwargs"] = getattr(config, section).kwargs
    return record(tree, legacy=legacy)


def is_incidental(key: str) -> bool:
    return f"{key}.".startswith(tuple(f"{each}." for each in INCIDENTAL))


def defining(config: Config, *, legacy: bool = False) -> Tree:
    """The settings that make a run what it is, by dotted key."""
    tree = json.loads(json.dumps(recorded(config, legacy=legacy)))  # keys as text, so that they can be sorted
    return {key: value for key, value in flatten(tree) if not is_incidental(key) and value != {}}


def folder_name(recipe: str, config: Config, *, legacy: bool, with_cut_reply: bool) -> str:
    """The default output folder, named by a hash of the settings that differ from the defaults."""
    # Defaults are left out, so that a key added by a later release renames no folder.
    defaults = defining(Config())
    chosen = {
        key: value for key, value in defining(config, legacy=legacy).items() if value != defaults.get(key)
    }
    for key in ("seed", "algorithm.cut_reply"):
        chosen.pop(key, None)
    if with_cut_reply:
        chosen["algorithm.cut_reply"] = config.algorithm.cut_reply
    declared, here = path_keys(find_factory(config.env.id)), os.path.join(os.getcwd(), "")
    for key, path in chosen.items():
        is_path = isinstance(path, str) and os.path.isabs(path)
        if is_path and (key in declared or (not legacy and path.startswith(here))):
            with suppress(ValueError):  # on Windows, a path on another drive
                chosen[key] = os.path.relpath(path)  # a project that moves keeps its folders' names
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]
    return os.path.join("runs", f"{recipe}-{digest}-seed{config.seed}")


def relocated(tree: Tree, folder: Path) -> Tree:
    """Stored settings, with each path that is gone found again in the project around the run's `folder`."""
    homes = [*folder.absolute().parents[:-1], Path.cwd()]
    factory = built_in_factory(str(dict(flatten(tree)).get("env.id")))
    declared = path_keys(factory) if factory else PATHS

    def find(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: find(f"{key}.{name}".lstrip("."), each) for name, each in value.items()}
        if not (isinstance(value, str) and os.path.isabs(value)) or os.path.exists(
            name := split_name(value)[0]
        ):
            return value
        # The user's own environment may be about to create the file.
        if key not in declared and (".kwargs." not in key or os.path.exists(os.path.dirname(name))):
            return value
        parts = Path(name).parts
        places = (home.joinpath(*parts[start:]) for start in range(1, len(parts)) for home in homes)
        return str(next(filter(os.path.exists, places), name)) + value.removeprefix(name)

    return find("", tree)


def _with_absolute_paths(config: Config, keys: Sequence[str]) -> Config:
    # A run is also read from other working directories.
    for key in keys:
        if isinstance(path := lookup(config, key), str | os.PathLike):
            text = os.path.expanduser(path)
            if os.path.exists(name := split_name(text)[0]):  # a folder of data may be followed by its split
                config = replaced(config, key, os.path.abspath(name) + text.removeprefix(name))
    return config


def _parse(override: Override) -> Tree:
    if not isinstance(override, str):
        return _nested(override)
    if "=" not in override:
        raise UsageError(f"{override!r} is not a setting. Write it as key=value.")
    key, _, text = override.partition("=")
    if key in _TEXTS and text not in ("", "null") and not (text[0] in "\"'" and text[0] == text[-1]):
        return _parse({key: text})
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.from_dotlist([override]), resolve=False))
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UsageError(
            f"cannot read the value of {key}. Put text with : {{ or [ in quotes: {key}='\"text\"'"
        ) from None


def _nested(settings: Mapping[str, Any], section: str = "") -> Tree:
    """Split dotted keys, in every section. Those of a value, such as `env.kwargs`, are the user's own."""
    tree: Tree = {}
    for key, value in settings.items():
        inner = f"{section}{key}."
        if isinstance(value, Mapping) and any(known.startswith(inner) for known in known_keys()):
            value = _nested(value, inner)
        for part in reversed(str(key).split(".")):
            value = {part: value}
        tree = _merge(tree, value)
    return tree


def _merge(base: Tree, changes: Mapping[str, Any]) -> Tree:
    # omegaconf's merge cannot carry the functions and tables that Python callers put in env.kwargs.
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if nested else value
    return merged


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
            given = f"{key}={record(problem['input'])!r:.200}: expected"
            problems[key] = f"{f'{problems[key]}, or' if key in problems else given} {wanted}"
    return "; ".join(problems.values())
