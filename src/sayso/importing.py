"""Importing what a user names, and telling the user's own code from that of libraries."""

import functools
import importlib
import os
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from sayso.errors import UsageError, blame

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), os.path.dirname(__file__))
]
# Classes and functions that cannot be imported by their names: local ones, and in a worker those of __main__.
GIVEN: dict[str, Callable[..., Any]] = {}


def name_callable(given: Any) -> str:
    """The `module:callable` under which `find_callable` gives a class or a function back in this process."""
    name = f"{given.__module__}:{re.sub('[<>]', '', given.__qualname__)}"
    GIVEN[name] = given
    with suppress(AttributeError, KeyError):
        if attrgetter(given.__qualname__)(sys.modules[given.__module__]) is given:
            del GIVEN[name]  # so that a notebook may define it again
    return name


def only_here(names: Iterable[str]) -> dict[str, Callable[..., Any]]:
    """Those of these callables that another process could not import."""
    found = {}
    for name in names:
        if name in GIVEN or name.startswith("__main__:"):
            with suppress(UsageError):  # the job may not need it
                found[name] = find_callable(name, name)
    return found


def find_callable(name: str, key: str) -> Callable[..., Any]:
    """Import `module:callable`, also from the working directory. `key` is the setting that named it."""
    if name in GIVEN:
        return GIVEN[name]
    if ":" not in name:  # pkgutil would take module.callable, which no check of a folder's names looks for
        raise UsageError(f"{key}: write {name!r} as module:callable.")
    _search_working_directory()
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        if name.startswith("__main__:") or ".locals." in name:
            raise UsageError(
                f"{key}: {name} is not defined here. Define it in your script or notebook, or give it again, "
                f"from Python: {{{key!r}: ...}}."
            ) from error
        raise UsageError(f"{key}: cannot import {name!r}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise UsageError(f"{key}: {name!r} is not a function or class. Write it as module:callable.")
    return found


def import_module(name: str, key: str) -> ModuleType:
    """Import a module, also from the working directory. `key` is the setting that named it."""
    _search_working_directory()
    with blame(f"{key}: importing {name!r}"):
        return importlib.import_module(name)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of sayso's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{module} is missing. Install sayso with its [{extra}] extra.") from error


def module_files(name: str) -> list[str]:
    """The files that importing a module would run, its packages' first. This runs none of them."""
    files: list[str] = []
    spec: ModuleSpec | None = None
    for depth, part in enumerate(name.split(".")):
        if not part or (depth == 0 and part in sys.modules and not sys.modules[part].__spec__):
            break
        folders = list(spec.submodule_search_locations or ()) if spec else [os.getcwd()]
        spec = (None if depth else find_spec(part)) or PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if spec.origin:
            files.append(spec.origin if spec.has_location else "<frozen>")
    return files


def package_folders(name: str) -> list[str]:
    """The folders of the top-level package that a module is in. This runs none of it."""
    package = name.partition(".")[0]
    spec = find_spec(package) or PathFinder.find_spec(package, [os.getcwd()])
    return list(spec.submodule_search_locations or ()) if spec else []


def could_import(name: str) -> bool:
    """Whether `module:callable` names something that a module has. This runs none of it."""
    module, _, member = name.partition(":")
    member = member.partition(".")[0]
    if module in sys.modules:
        return hasattr(sys.modules[module], member)
    if not (files := module_files(module)) or not files[-1].endswith(".py"):
        return bool(files)
    try:
        return member in compile(Path(files[-1]).read_bytes(), files[-1], "exec").co_names
    except (OSError, SyntaxError, ValueError):
        return False


@functools.cache
def is_user_file(file: str) -> bool:
    """Whether code comes from neither Python itself, an installed library nor sayso."""
    if file.startswith("<"):  # typed at a prompt, or built into Python
        return not file.startswith("<frozen")
    path = Path(file).resolve()
    return not (
        {"site-packages", "dist-packages"} & {*path.parts} or any(map(path.is_relative_to, _LIBRARIES))
    )


def is_user_code(thing: Any) -> bool:
    """Whether the user wrote this function, class or module."""
    if isinstance(thing, FunctionType):
        return is_user_file(thing.__code__.co_filename)
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    if name == "__main__":
        return True
    if file := getattr(thing if isinstance(thing, ModuleType) else sys.modules.get(name), "__file__", None):
        return is_user_file(file)
    # Without a file it was made at run time, or is compiled. Its package tells which.
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and all(map(is_user_file, module_files(package)))


def _search_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
