"""Gives every public name of the originals its place: sayso's version of it, or a message.

names.yaml lists the names. This module also finds the methods that a script has overridden, and its hooks.
"""

import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache, partial, partialmethod
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from sayso.errors import UsageError


class NotIncluded(UsageError, ImportError):
    """An original's name that sayso lacks. `from ... import` would drop the text of an AttributeError."""


@cache
def original_names() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))


def _advice(path: str) -> str:
    """What to use in place of a name, such as `trl.DPOTrainer`."""
    choices = original_names()[path.partition(".")[0]]["advice"]
    return next(text for pattern, text in choices.items() if re.search(pattern, path))


def _message(path: str) -> str:
    return f"sayso does not include {path}. {_advice(path)}"


def publish(package: str, sources: Iterable[ModuleType]) -> None:
    """Give a package all its original's modules and names. What works is in the `__all__` of `sources`."""
    library = package.rpartition(".")[2]
    table = original_names()[library]
    provided = {name: getattr(source, name) for source in sources for name in source.__all__}
    for path, names in table["modules"].items():
        module = _module(package + path.removeprefix(library))
        vars(module).update({name: provided[name] for name in names.split() if name in provided})
        vars(module)["__getattr__"] = partial(_refuse_name, path, names.split())
    for owners, names in table.get("lacks", {}).items():
        for owner in owners.split():
            provided[owner]._lacks = f"{library}.{owner}", names.split()
            for name in names.split():
                setattr(provided[owner], name, Lacking(f"{library}.{owner}.{name}"))


class Sealed(ModuleType):
    """A module whose functions may not be replaced, since sayso does not call them as the original does."""

    def __setattr__(self, name: str, value: Any) -> None:
        if inspect.isfunction(own := vars(self).get(name)) and value is not own:
            raise UsageError(
                f"The script replaces {self.__name__.removeprefix('sayso.compat.')}.{name}, which sayso "
                "cannot honour. Override the method that calls it, or use sayso.Algorithm."
            )
        super().__setattr__(name, value)


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent, _, child = name.rpartition(".")
        sys.modules[name] = vars(_module(parent))[child] = Sealed(name)
    return sys.modules[name]


def _refuse_name(path: str, names: list[str], name: str) -> Any:
    if name in names:
        raise NotIncluded(_message(f"{path}.{name}"))
    raise AttributeError(f"module {path!r} has no attribute {name!r}")


class Lacking:
    """Stands for a method or an attribute that a class has only in the original."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError(_message(self.path))

    def __set__(self, instance: Any, value: Any) -> None:
        raise UsageError(f"The script sets {self.path}, which sayso cannot honour. {_advice(self.path)}")


def is_overridden(instance: Any, name: str) -> bool:
    """Whether the method is a script's: from a subclass, or assigned to the instance or to sayso's class."""
    method = inspect.getattr_static(instance, name, None)
    code = getattr(getattr(method, "__func__", method), "__code__", None)
    is_ours = code is not None and Path(code.co_filename).is_relative_to(Path(__file__).parent)
    return not is_ours and (callable(method) or isinstance(method, classmethod | partialmethod))


def is_hooked(module: Any) -> bool:
    """Whether a script has put a forward or backward hook on this very torch module."""
    kinds = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    hooks = [hook for kind in kinds for hook in getattr(module, kind, {}).values()]
    return any(not str(getattr(hook, "__module__", "")).startswith("sayso.") for hook in hooks)


def refuse_overrides(instance: Any, unused: Iterable[str] = ()) -> None:
    """Refuse the overrides of what sayso lacks, and of the methods in `unused`."""
    owner, lacks = getattr(instance, "_lacks", ("", ()))
    if found := sorted(name for name in {*lacks, *unused} if is_overridden(instance, name)):
        raise UsageError(
            f"{type(instance).__name__} overrides {', '.join(found)}, which sayso cannot honour. "
            + _advice(f"{owner}.{found[0]}")
        )
