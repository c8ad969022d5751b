"""What `env.kwargs` and `algorithm.kwargs` may hold that a file cannot: Python objects, and secrets."""

import functools
import inspect
import json
import os
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from sayso.config.schema import EnvConfig
from sayso.config.user_code import as_started, captured
from sayso.config.values import Scalar, digest, environment_keys, init_arguments, scalar_text
from sayso.errors import UsageError
from sayso.importing import find_callable, is_user_code

WITHHELD = "<withheld>"  # stands for a value in what is made for sharing
FROM_ENV = "from_env"  # {from_env: NAME} stands for the value of an environment variable
OBJECT = re.compile(r"<python (.*)>", re.DOTALL)
IMPORTABLE = re.compile(r"[\w.]+:[\w.]+")

_NAME = re.compile(r"[\w.]+:[\w.<>]+")
_CONCEALED = re.compile(r"\S+ sha256=\w+")


def record(value: Any, *, legacy: bool = False) -> Any:
    """`value` as plain data. An object becomes `<python NAME sha256=DIGEST>`, or its importable name.

    With `legacy`, an object is spelt out as version 0.1 did, which serves only to find that version's runs.
    """
    if type(value) is str and not value.startswith("<python "):
        return value
    is_object = not legacy and (callable(value) or hasattr(value, "_fields"))
    if isinstance(value, dict) and not is_object:
        # Keys that are numbers stay so, since evaluation hands the recorded ones to the environment.
        return {
            key if type(key) in (int, float, bool) else str(key): record(each, legacy=legacy)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple) and not is_object:
        return [record(each, legacy=legacy) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return record(value.tolist(), legacy=legacy)
    if not isinstance(value, str | int | float | None):
        value = f"<python {_describe(value, legacy)}>"
    marked = isinstance(value, str) and OBJECT.fullmatch(value)
    if marked and not (legacy or IMPORTABLE.fullmatch(marked[1]) or _CONCEALED.fullmatch(marked[1])):
        return f"<python {object_name(marked[1])} sha256={digest(marked[1])}>"
    return json.loads(json.dumps(value))  # a subclass of str or int becomes the plain value


def object_name(description: str) -> str:
    """The `module:name` with which an object's description starts."""
    return name[0] if (name := _NAME.match(description)) else "object"


def is_secret(value: Any) -> bool:
    return type(value) is dict and value.keys() == {FROM_ENV}


def env_arguments(settings: EnvConfig) -> dict[str, Any]:
    """The environment's arguments, ready to be passed."""
    return revived(settings.kwargs, "env.kwargs")


def revived(value: Any, key: str) -> Any:
    """Recorded settings, with functions and classes imported again and secrets read from their variables."""
    if is_secret(value):
        if (secret := os.environ.get(str(value[FROM_ENV]))) is None:
            raise UsageError(
                f"{key} is read from the environment variable {value[FROM_ENV]}, which is not set."
            )
        return secret
    if type(value) is dict:
        return {name: revived(each, f"{key}.{name}") for name, each in value.items()}
    if type(value) is list:
        return [revived(each, key) for each in value]
    if isinstance(value, str) and value == WITHHELD:
        raise UsageError(
            f"{key} was left out of this export, since it may be private. Give it again: {key}=..."
        )
    if not (isinstance(value, str) and (marked := OBJECT.fullmatch(value))):
        return value
    if not IMPORTABLE.fullmatch(marked[1]):
        raise UsageError(
            f"{key} was the Python object {object_name(marked[1])}, which a folder cannot hold. "
            f"Give it again, from Python: {{{key!r}: ...}}."
        )
    return find_callable(marked[1], key)


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The values in a setting's dicts and lists, each with its dotted key."""
    if type(value) is dict:
        for name, each in value.items():
            yield from leaves(f"{key}.{name}", each)
    elif type(value) in (list, tuple):
        for each in value:
            yield from leaves(key, each)
    else:
        yield key, value


def _describe(value: Any, legacy: bool) -> str:
    """An object's name, with the numbers and strings that it was built from. Folders' names hash this."""
    if isinstance(value, functools.partial):
        given = dict(enumerate(value.args)) | value.keywords
        return _describe(value.func, legacy) + _arguments(
            {name: (value, given[name]) for name in given}, legacy
        )
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_brief, value))) + "}"
    if isinstance(value, Enum):
        return f"{_describe(type(value), legacy)}({value.name})"
    if inspect.ismethod(value) and not isinstance(value.__self__, type):
        return f"{_describe(value.__self__, legacy)}.{value.__name__}"
    if not hasattr(value, "__qualname__"):
        names = getattr(value, "_fields", init_arguments(type(value)))
        if not legacy and init_arguments(type(value)) and is_user_code(type(value)):
            # Its constructor may keep an argument under another name.
            names = [*names, *type(value).__init__.__code__.co_names]
        fields = {name: (value, getattr(value, name)) for name in names if hasattr(value, name)}
        return _describe(type(value), legacy) + _arguments(fields, legacy)
    name = f"{value.__module__}:{value.__qualname__}"
    if not inspect.isfunction(value) or IMPORTABLE.fullmatch(name):
        return name
    defaults = {at: (value, each) for at, each in enumerate(value.__defaults__ or ())}
    return name + _arguments(defaults | captured(value), legacy)


def _arguments(values: dict[Any, tuple[Any, Any]], legacy: bool) -> str:
    """Values as they were before training. Each comes with the object or the cell that keeps it."""
    if legacy:
        return "(" + ", ".join(f"{name}={_brief(each)}" for name, (_, each) in values.items()) + ")"
    starts = {
        name: as_started(owner, name, digest(scalar_text(each, Path.cwd(), environment_keys())))
        for name, (owner, each) in values.items()
        if isinstance(each, Scalar)
    }
    # None may become something larger, such as a model that loads on first use.
    return repr({name: start for name, start in starts.items() if start not in (None, digest("None"))})


def _brief(value: Any) -> str:
    """A number or a string itself, and the type of anything larger, which may be a cache."""
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
