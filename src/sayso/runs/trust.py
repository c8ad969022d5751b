"""Reading the settings of a folder that may be a stranger's. Trust comes from the caller alone.

A folder may name the caller's own code. Anything else that it names runs only if the caller types it again.
"""

import functools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym

from sayso.config import loading
from sayso.config.loading import CALLED, Override, Tree
from sayso.config.objects import FROM_ENV, IMPORTABLE, OBJECT, record
from sayso.config.schema import Config
from sayso.config.user_code import digest
from sayso.envs.factory import built_in_factory, find_factory, names_callable
from sayso.errors import UsageError
from sayso.files import flatten
from sayso.importing import find_callable, is_user_code, is_user_file, module_files

_NO_SAY = {"model.trust_remote_code": False, "accept_changes": False, "output": None}
# Under these names in kwargs, sayso's environments import a string that is `module:callable`.
_CALLABLE_KWARGS = ("reward", "tools")


def stored_config(folder: Path, stored: Tree, overrides: Sequence[Override], runs: Sequence[str]) -> Config:
    """A folder's settings under the caller's overrides.

    `runs` are the sections, "env" and "algorithm", whose code the command will run. They are checked.
    Nothing is imported for any other section.
    """
    config = loading.apply(stored, [_NO_SAY, *overrides])
    typed = dict(flatten(loading.combine(overrides)))
    for section in runs:
        name_key = f"{section}.{CALLED[section]}"
        name = loading.lookup(config, name_key)
        if ":" in name and typed.get(name_key) != name:
            _check_name(name, name_key, folder)
        outputs = getattr(find_factory(name).creator, "output_kwargs", ()) if section == "env" else ()
        prefix, kwargs = f"{section}.kwargs.", getattr(config, section).kwargs
        kwargs = {key: value for key, value in kwargs.items() if key not in outputs or prefix + key in typed}
        config = loading.replaced(config, f"{section}.kwargs", kwargs)
        for key, value in flatten(kwargs, prefix=prefix):
            if key in typed and record(typed[key]) == record(value):
                continue
            for each in (*callables_named(key, value), *_objects_named(value)):
                _check_name(each, key, folder)
            if _reads_secret(key, value) and not _consent(stored, section).exists():
                raise UsageError(
                    f"{folder} reads an environment variable, which only you can allow. "
                    f"If you trust it, give the setting again: {key}={value}"
                )
    factory = find_factory(config.env.id) if "env" in runs else built_in_factory(config.env.id)
    return loading.with_env_defaults(config, factory)


def remember_secrets(config: Config) -> None:
    """Note that the user has passed environment variables with these very settings, and need not again."""
    tree = loading.recorded(config)
    for section in CALLED:
        if any(_reads_secret(key, value) for key, value in flatten(tree[section])):
            with suppress(OSError):  # the user will then be asked for the setting
                _consent(tree, section).parent.mkdir(parents=True, exist_ok=True)
                _consent(tree, section).touch()


def callables_named(key: str, value: Any) -> list[str]:
    """The strings in a setting that an environment would import as `module:callable`."""
    return [
        text
        for name, text in _leaves(key, value)
        if name.rpartition(".")[2] in _CALLABLE_KWARGS and isinstance(text, str) and ":" in text
        if not OBJECT.fullmatch(text) and _is_findable(text.partition(":")[0])
    ]


def _objects_named(value: Any) -> list[str]:
    marks = [OBJECT.fullmatch(text) for _, text in _leaves("", value) if isinstance(text, str)]
    return [mark[1] for mark in marks if mark and IMPORTABLE.fullmatch(mark[1])]


def _reads_secret(key: str, value: Any) -> bool:
    return any(name.endswith(f".{FROM_ENV}") for name, _ in _leaves(key, value))


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(f"{key}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(key, each)
    else:
        yield key, value


def _consent(tree: Tree, section: str) -> Path:
    called = [tree.get(section, {}).get(key) for key in (CALLED[section], "kwargs")]
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(home, "sayso", "allowed", digest(json.dumps(called, default=str)))


def _is_findable(module: str) -> bool:
    return module.partition(".")[0] in sys.modules or bool(module_files(module))


def _check_name(name: str, key: str, folder: Path) -> None:
    """Refuse a `module:callable` or `module:Id-v0` that is not the caller's own code."""
    module = name.rpartition(":")[0]
    files = [] if module == "__main__" else module_files(module.partition(":")[0])
    shipped = [
        file for file in files if file[0] != "<" and Path(file).resolve().is_relative_to(folder.resolve())
    ]
    is_own = not shipped and all(map(is_user_file, files))
    if key == "env.id" and not names_callable(name):
        allowed = is_own or module in sys.modules  # importing it again does nothing
    elif key == "env.id" and any(spec.entry_point == name for spec in gym.registry.values()):
        allowed = True
    else:
        allowed = is_own and _is_own_callable(find_callable(name, key))
    if not allowed:
        raise UsageError(
            f"{folder} names {name} as {key}, which is not code of your own, so it was not run. "
            f"If you trust it, give it again: {key}={name}"
        )


def _is_own_callable(found: Any) -> bool:
    """Whether the user wrote it. A module also holds all that it has imported."""
    if isinstance(found, functools.partial):
        return _is_own_callable(found.func)
    if isinstance(found, MethodType):
        return _is_own_callable(found.__func__)
    if is_user_code(found if isinstance(found, FunctionType | type) else type(found)):
        return True
    return hasattr(found, "__wrapped__") and _is_own_callable(found.__wrapped__)
