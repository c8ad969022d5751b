"""Python objects in `env.kwargs`, which a run folder can record only by describing them."""

import functools
import inspect
import re
from enum import Enum
from typing import Any

from sayso.config.schema import EnvConfig
from sayso.errors import UsageError
from sayso.importing import find_callable

_MARK = re.compile(r"<python (.*)>", re.DOTALL)
_IMPORTABLE = re.compile(r"[\w.]+:[\w.]+")


def describe(value: Any) -> str:
    """Text that tells the members of a sweep apart, and that is the same in every process."""
    return f"<python {_name(value)}>"


def env_arguments(settings: EnvConfig) -> dict[str, Any]:
    """The environment's arguments, with each recorded function or class imported again."""
    return revived(settings.kwargs, "env.kwargs")


def revived(value: Any, key: str) -> Any:
    """Recorded settings, with each function or class imported again."""
    if type(value) is dict:
        return {name: revived(each, f"{key}.{name}") for name, each in value.items()}
    if type(value) is list:
        return [revived(each, key) for each in value]
    if not (isinstance(value, str) and (marked := _MARK.fullmatch(value))):
        return value
    if not _IMPORTABLE.fullmatch(marked[1]):
        raise UsageError(
            f"{key} was the Python object {marked[1]:.200}, which a run folder cannot hold. "
            f"Give it again, from Python: {{{key!r}: ...}}."
        )
    return find_callable(marked[1], key)


def _name(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _name(value.func) + _arguments(dict(enumerate(value.args)) | value.keywords)
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_brief, value))) + "}"
    if isinstance(value, Enum):
        return f"{_name(type(value))}({value.name})"
    if inspect.ismethod(value) and not isinstance(value.__self__, type):
        return f"{_name(value.__self__)}.{value.__name__}"
    if not hasattr(value, "__qualname__"):
        code = getattr(type(value).__init__, "__code__", None)
        given = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()
        return _name(type(value)) + _arguments({k: getattr(value, k) for k in given if hasattr(value, k)})
    name = f"{value.__module__}:{value.__qualname__}"
    if not inspect.isfunction(value) or _IMPORTABLE.fullmatch(name):
        return name
    captured = inspect.getclosurevars(value).nonlocals
    return name + _arguments(dict(enumerate(value.__defaults__ or ())) | dict(captured))


def _arguments(values: dict[Any, Any]) -> str:
    return "(" + ", ".join(f"{name}={_brief(value)}" for name, value in values.items()) + ")"


def _brief(value: Any) -> str:
    """Anything larger may be a counter or a cache, which would make a resumed run seem another."""
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
