"""Finding what a user names as `module:callable`, and the modules that extras bring."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sayso.errors import UsageError


def find_callable(name: str, key: str) -> Callable[..., Any]:
    """Import `module:callable`, also from the working directory. `key` is the setting that named it."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(f"{key}: cannot import {name!r}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise UsageError(f"{key}: {name!r} is not a function or class. Write it as module:callable.")
    return found


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of sayso's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{module} is missing. Install sayso with its [{extra}] extra.") from error
