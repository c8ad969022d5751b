"""Digests of the user's own code, and of the helpers and constants that it reaches.

Code is read as bytecode, so comments, docstrings and line numbers do not count, and no source file is needed.
A value that the code changes as it runs, such as a counter or an annealed weight, counts as it started.
"""

import dis
import functools
import importlib
import json
import os
import re
import sys
import weakref
from argparse import Namespace
from collections import UserDict
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from enum import Enum
from importlib.util import resolve_name
from operator import itemgetter
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from sayso.config.values import (
    Scalar,
    digest,
    environment_keys,
    is_empty,
    is_resource,
    library_parts,
    scalar_text,
)
from sayso.importing import is_user_code, is_user_file, module_files

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAME = re.compile(r"[A-Za-z_]{1,24}")  # a key that may stand in a message, since it looks like no secret
_MANY_PARTS = 64
_DEEPEST = 40  # of helpers that call helpers, or objects that hold objects
# A setting may name one of their functions, or hold one of their objects. They still count by name.
_FRAMEWORKS = {
    *("sayso", "torch", "transformers", "peft", "datasets", "gymnasium", "minigrid", "omegaconf"),
    *("numpy", "pandas", "polars", "pyarrow", "sklearn", *sys.stdlib_module_names),
}

Place = tuple[int, str]  # where a value is kept: the id of a namespace, an object or a dict, and the name


class _Reading(NamedTuple):
    owner: Any
    found: str  # the digest of the value as it is
    start: str | None  # that of the value as it started, or None if the code's running has made it
    is_empty: bool


class _Change(NamedTuple):
    start: str | None
    left: str | None  # what running the code left there. A counter or a cache has None, for anything
    owner: Any  # kept alive, where it allows no weak reference, so that no other object gets its id


_CHANGES: dict[Place, _Change] = {}


def as_started(owner: Any, name: str, found: str) -> str | None:
    """The digest with which a value started, given the one that it has now."""
    change = _CHANGES.get((id(owner), name))
    return change.start if change and change.left in (None, found) else found


class UserCode:
    """Walks from some values through the user's functions, classes and objects.

    A callable root's package is the user's too, wherever it is installed. Other libraries count by name.

    Attributes:
        digests: one for each thing reached, under the path that led to it: "reward > helper > LIMIT".
        files: the files that the code and its constants name.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._packages = {_package(root) for root in roots.values() if callable(root)} - _FRAMEWORKS
        self._mentioned: set[str] = set()  # names and strings in the code
        # Each variable and attribute that is read, with the one entry that is taken from it, if any.
        self._uses: set[tuple[str, Any]] = set()
        self._keys = environment_keys()
        known = None
        # Which attributes count depends on the code that has been found, and they may lead to more code.
        while known != (known := (len(self._mentioned), len(self._uses))):
            self.digests: dict[str, str] = {}
            self.files: set[str] = set()
            self._readings: dict[Place, _Reading] = {}
            self._seen: dict[int, tuple[str, Any]] = {}
            self._home = Path.cwd()  # the folder of the code that was read last
            for path, value in roots.items():
                self._note(path, value, "", value)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround a use of the code. What it changes meanwhile keeps its digest, in this process."""
        try:
            yield
        finally:
            for place, after in UserCode(self._roots)._readings.items():
                before = self._readings.get(place)
                if before and before.start == after.start:
                    continue
                owner = after.owner
                with suppress(TypeError):
                    weakref.finalize(owner, _CHANGES.pop, place, None)
                    owner = None
                left = None if before and before.is_empty else after.found
                _CHANGES[place] = _Change(before.start if before else None, left, owner)

    def _is_own(self, thing: Any) -> bool:
        if isinstance(thing, FunctionType):  # a wrapper has the __module__ of what it wraps
            return (
                is_user_code(thing) or thing.__globals__.get("__name__", "").split(".")[0] in self._packages
            )
        return is_user_code(thing) or _package(thing) in self._packages

    def _has_entries(self, value: Any) -> bool:
        """Whether it is a mapping to read. One that the user wrote from scratch may compute its entries."""
        if not isinstance(value, Mapping) or is_resource(value):
            return False
        return isinstance(value, dict | UserDict) or not self._is_own(type(value))

    def _note(self, path: str, owner: Any, name: str, value: Any) -> None:
        found = digest(self._text(value, path))
        if start := as_started(owner, name, found):
            self.digests[path] = start
        self._readings.setdefault((id(owner), name), _Reading(owner, found, start, is_empty(value)))

    def _add(self, path: str, owner: Any, name: str, value: Any) -> None:
        """Note a variable or, where `name` starts with a dot, an attribute."""
        label = name.lstrip(".")
        if (path := f"{path} > {label}").count(" > ") >= _DEEPEST:
            return
        if not self._has_entries(value):
            self._note(path, owner, label, value)
            return
        # The entries that the code names count one by one. Of a script's settings, it may read no others.
        entries = _entries(value)
        named = sorted(key for key in self._mentioned & entries.keys() if _NAME.fullmatch(key))
        if id(value) not in self._seen:
            self._seen[id(value)] = path, value
            for key in named:
                self._note(f"{path} > {key}", value, key, entries[key])
            if self._is_own(type(value)):
                self._note(f"{path} > its class", value, "__class__", type(value))
                self._attributes(value, path)
        taken = {key for each, key in self._uses if each == name}
        counted = taken if taken and taken <= entries.keys() else entries.keys()
        rest = {key: entries[key] for key in counted - {*named}}
        self._note(path, owner, label, rest)

    def _text(self, value: Any, path: str) -> str:
        if isinstance(value, Enum):
            return f"{value.name}={self._text(value.value, path)}"
        if isinstance(value, Scalar):
            self._note_file(value)
            return scalar_text(value, self._home, self._keys)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if isinstance(value, Set):
            return repr(sorted(self._text(each, path) for each in value))
        if type(value) in (list, tuple, dict) and len(value) > _MANY_PARTS:
            with suppress(TypeError, ValueError):  # plain data, which may be large, goes quicker in one call
                return digest(json.dumps(value, sort_keys=True))
        if id(value) in self._seen:
            return f"as {self._seen[id(value)][0]}"
        if not isinstance(value, tuple):  # whether equal tuples are one object is the interpreter's choice
            self._seen[id(value)] = path, value
        if isinstance(value, FunctionType):
            return self._function(value, path)
        if isinstance(value, type):
            return self._class(value, path)
        if isinstance(value, ModuleType):
            if self._is_own(value):
                self._attributes(value, path)
            return value.__name__
        return self._object(value, path)

    def _note_file(self, value: Any) -> None:
        if isinstance(value, str | PurePath) and not str(value).endswith(".py") and os.path.isfile(value):
            self.files.add(os.path.abspath(value))

    def _object(self, value: Any, path: str) -> str:
        is_own = self._is_own(type(value))
        kind = self._text(type(value), f"{path} > its class") if is_own else type(value).__name__
        if is_own or isinstance(value, SimpleNamespace | Namespace):
            self._attributes(value, path)
        parts: Any = []
        if self._has_entries(value):
            # Sorted, since a dict that was built from a set has another order in each process.
            parts = [(self._text(key, path), each) for key, each in _entries(value).items()]
            parts.sort(key=itemgetter(0))
        else:
            with suppress(Exception):  # a lazy or closed object may not be readable
                parts = library_parts(value, is_own)
        outer = self.digests
        if len(parts) > _MANY_PARTS:  # one digest for them all
            self.digests = {}
        texts = [self._text(part, f"{path}[{index}]") for index, part in enumerate(parts)]
        inner, self.digests = self.digests, outer
        return kind + repr(texts if inner is outer else [texts, list(inner.values())])

    def _attributes(self, owner: Any, path: str) -> None:
        fields = _own_fields(owner)
        fields |= fields.get("_modules", {})  # where torch keeps a network's layers
        for name in sorted(self._mentioned & fields.keys()):
            if not name.startswith("__"):
                self._add(
                    path, vars(owner) if isinstance(owner, ModuleType) else owner, f".{name}", fields[name]
                )

    def _class(self, kind: type, path: str) -> str:
        if not self._is_own(kind):
            return kind.__name__
        members = dict(sorted(vars(kind).items()))
        methods = [name for name, member in members.items() if isinstance(member, FunctionType)]
        for name, member in members.items():
            if name in methods or not name.startswith(("__", "_abc_")):
                self._add(path, kind, f".{name}", member)
        return repr([methods, [self._text(base, f"{path} > {base.__name__}") for base in kind.__bases__]])

    def _function(self, function: FunctionType, path: str) -> str:
        code, cells = function.__code__, captured(function)
        if not self._is_own(function):
            # A library's decorator may hold the user's functions, as singledispatch does in its registry.
            held = [*(each for _, each in cells.values()), *getattr(function, "registry", {}).values()]
            own = [each for each in held if isinstance(each, FunctionType) and self._is_own(each)]
            return function.__name__ + self._text(own, path)
        namespace, instructions = function.__globals__, list(self._read(code))
        home = Path(namespace["__file__"]).absolute().parent if namespace.get("__file__") else Path.cwd()
        names = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        reached: dict[str, tuple[Any, Any]]
        reached = {name: (namespace, namespace[name]) for name in names if name in namespace}
        arguments = reversed(code.co_varnames[: code.co_argcount])
        own_values = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        own_values |= (function.__kwdefaults__ or {}) | _imported(function, instructions, self._packages)
        reached |= {name: (function, value) for name, value in own_values.items()} | cells
        for name, (owner, value) in reached.items():
            if not name.startswith("__"):
                self._home = home
                self._add(path, owner, name, value)
        self._home = home
        for each in instructions:
            if each.opname == "LOAD_CONST" and isinstance(each.argval, str):
                self._note_file(each.argval)
                self._note_file(home / each.argval)
        return repr([code.co_argcount, *map(_instruction_text, instructions)])

    def _read(self, code: CodeType) -> Iterator[dis.Instruction]:
        """The instructions of a function and of those defined in it. Notes what they mention."""
        instructions = [
            each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")
        ]
        for index, each in enumerate(instructions):
            yield each
            name = each.argval
            if isinstance(name, CodeType):
                yield from self._read(name)
            self._mentioned.update(x for x in (name if type(name) is tuple else [name]) if type(x) is str)
            if each.opname in _ATTRIBUTE_LOADS:
                self._uses.add((f".{name}", _entry_taken(instructions[index + 1 : index + 3])))
            elif each.opname in _VARIABLE_LOADS:
                self._uses.add((name, _entry_taken(instructions[index + 1 : index + 3])))


def _entry_taken(following: list[dis.Instruction]) -> Any:
    """The literal key or the attribute that these instructions take from what was just loaded."""
    kinds = [each.opname for each in following]
    is_one = kinds == ["LOAD_CONST", "BINARY_SUBSCR"] or kinds[0] == "LOAD_ATTR"
    return following[0].argval if is_one else ...


def captured(function: FunctionType) -> dict[Any, tuple[Any, Any]]:
    """A closure's variables, each as its cell and its value."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            cells[name] = cell, cell.cell_contents
    return cells


def _package(thing: Any) -> str:
    if isinstance(thing, functools.partial):
        return _package(thing.func)
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else "builtins"


def _entries(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    entries = {}
    for key in list(mapping):
        with suppress(Exception):  # such as a value of OmegaConf's that is still missing
            entries[key] = mapping[key]
    return entries


def _own_fields(value: Any) -> dict[str, Any]:
    """An object's attributes, without those of its class."""
    names = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    slots = {name: getattr(value, name, None) for name in names}
    return dict(getattr(value, "__dict__", {})) | slots


def _instruction_text(instruction: dis.Instruction) -> str:
    value = instruction.argval
    if isinstance(value, frozenset):
        value = sorted(map(repr, value))
    elif isinstance(value, CodeType):
        value = value.co_argcount
    elif instruction.opcode in dis.hasjrel:
        value = instruction.arg
    return f"{instruction.opname} {value!r}"


def _imported(
    function: FunctionType, instructions: list[dis.Instruction], packages: set[str]
) -> dict[str, ModuleType]:
    """The user's modules that a function imports in its body, whether or not it has run yet."""
    modules = {}
    for level, members, each in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if each.opname != "IMPORT_NAME":
            continue
        for member in ("", *(f".{member}" for member in members.argval or ())):
            with suppress(Exception):  # the function itself reports a module that cannot be imported
                name = resolve_name("." * level.argval + each.argval, function.__globals__.get("__package__"))
                if name.partition(".")[0] in packages or all(map(is_user_file, module_files(name))):
                    modules[name + member] = importlib.import_module(name + member)
    return modules
