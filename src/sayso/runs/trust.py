"""Reading the settings of a folder that may be a stranger's. Trust comes from the caller alone.

A folder may name the caller's own code. Anything else that it names runs only if the caller types it again.
The same goes for an environment variable to read, and a server to contact.
"""

import functools
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import gymnasium as gym

from sayso.config import loading
from sayso.config.loading import CALLED, Override, Tree
from sayso.config.objects import FROM_ENV, IMPORTABLE, OBJECT, WITHHELD, leaves, record
from sayso.config.schema import Config
from sayso.config.values import digest
from sayso.envs.factory import built_in_factory, find_factory, names_callable
from sayso.envs.tasks import CALLABLES
from sayso.errors import UsageError
from sayso.files import flatten
from sayso.importing import (
    could_import,
    find_callable,
    is_user_code,
    is_user_file,
    module_files,
    package_folders,
)

_NO_SAY = {"model.trust_remote_code": False, "accept_changes": False, "output": None, "rollout.server": None}
# Under these names in kwargs, sayso's environments import a string. Under others, the user's own code may.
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
        addresses = check_addresses(config) if section == "env" else []
        prefix, kwargs = f"{section}.kwargs.", getattr(config, section).kwargs
        kwargs = {key: value for key, value in kwargs.items() if key not in outputs or prefix + key in typed}
        config = loading.replaced(config, f"{section}.kwargs", kwargs)
        for key, value in flatten(kwargs, prefix=prefix):
            if key in typed and record(typed[key]) == record(value):
                continue
            for each in callables_named(config, key, value):
                _check_name(each, key, folder)
            if key in addresses and value != WITHHELD and not _secrets_consent(stored, section).exists():
                raise UsageError(
                    f"{folder} would contact the server {value!r:.200}, which only you can allow. "
                    f"If you trust it, give its address again, as {key}."
                )
            if _reads_secret(key, value) and not _secrets_consent(stored, section).exists():
                raise UsageError(
                    f"{folder} reads an environment variable, which only you can allow. "
                    f"If you trust it, give the setting again: {key}={value}"
                )
    factory = find_factory(config.env.id) if "env" in runs else built_in_factory(config.env.id)
    return loading.with_env_defaults(config, factory)


def check_addresses(config: Config) -> list[str]:
    """The keys that name a server for the environment. A URL with a secret is refused: it would be stored."""
    declared = getattr(find_factory(config.env.id).creator, "address_kwargs", ())
    keys = [f"env.kwargs.{name}" for name in declared]
    for key in keys:
        if isinstance(url := loading.lookup(config, key), str) and {*"@?#"} & {*url}:
            raise UsageError(
                f"{key} has a password or a query, which would be stored with the run. "
                f"Put the URL in an environment variable, and give {key}.from_env=NAME."
            )
    return keys


def remember_consent(config: Config) -> None:
    """Note the code, variables and servers that the user trains with. A folder may then name them."""
    tree = loading.recorded(config)
    notes = [_code_consent(name) for name in names_in(config)]
    notes += [_secrets_consent(tree, section) for section in CALLED if _reads_secret("", tree[section])]
    notes += [_secrets_consent(tree, "env")] if check_addresses(config) else []
    with suppress(OSError):  # the user will then be asked for the setting
        for note in notes:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def names_in(config: Config) -> list[str]:
    """All the code that the settings name."""
    tree, names = loading.recorded(config), []
    for section, name_key in CALLED.items():
        names += [name for name in [tree[section][name_key]] if ":" in name]
        names += callables_named(config, f"{section}.kwargs", tree[section]["kwargs"])
    return names


def callables_named(config: Config, key: str, value: Any) -> list[str]:
    """The names in a recorded setting that sayso, or the user's own code, may import as `module:callable`."""
    is_built_in = key.startswith("env.") and built_in_factory(config.env.id) is not None
    names = []
    for place, text in leaves(key, value):
        if not isinstance(text, str):
            continue
        if marked := OBJECT.fullmatch(text):
            names += [marked[1]] if IMPORTABLE.fullmatch(marked[1]) else []
        elif ":" in text and place.rpartition(".")[2] in _CALLABLE_KWARGS:
            names += [text] if _is_findable(text.partition(":")[0]) else []
        elif not is_built_in and IMPORTABLE.fullmatch(text) and could_import(text):
            names.append(text)
    return names


def user_note(kind: str, subject: Any) -> Path:
    """The file in which sayso keeps a note for this user on this machine. It may not exist."""
    home = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(home, "sayso", kind, digest(json.dumps(subject, default=str)))


def _reads_secret(key: str, value: Any) -> bool:
    return any(name.endswith(f".{FROM_ENV}") for name, _ in leaves(key, value))


def _secrets_consent(tree: Tree, section: str) -> Path:
    return user_note("allowed", [tree.get(section, {}).get(key) for key in (CALLED[section], "kwargs")])


def _code_consent(name: str) -> Path:
    return user_note("allowed", [name, _files(name)])


def _files(name: str) -> list[str]:
    module = name.partition(":")[0]
    return [] if module == "__main__" else module_files(module)


def _is_findable(module: str) -> bool:
    return module.partition(".")[0] in sys.modules or bool(module_files(module))


def _check_name(name: str, key: str, folder: Path) -> None:
    """Refuse a `module:callable` or `module:Id-v0` that is not the caller's own code."""
    if name in CALLABLES or _code_consent(name).exists():
        return
    module = name.rpartition(":")[0]
    is_own = all(map(is_user_file, _files(name))) and not _came_with(folder, name)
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


def _came_with(folder: Path, name: str) -> bool:
    """Whether the code lies in the folder, or in a package around it, such as an unpacked archive."""
    module, home = name.partition(":")[0], folder.resolve()
    if not (files := [Path(file).resolve() for file in _files(name) if file[0] != "<"]):
        return False
    around = [] if module in sys.modules else [Path(each).resolve() for each in package_folders(module)]
    return any(file.is_relative_to(home) for file in files) or any(map(home.is_relative_to, around))


def _is_own_callable(found: Any) -> bool:
    """Whether the user wrote it. A module also holds all that it has imported."""
    if isinstance(found, functools.partial):
        return _is_own_callable(found.func)
    if isinstance(found, MethodType):
        return _is_own_callable(found.__func__)
    if is_user_code(found if isinstance(found, FunctionType | type) else type(found)):
        return True
    return hasattr(found, "__wrapped__") and _is_own_callable(found.__wrapped__)
