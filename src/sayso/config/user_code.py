"""Digests of the user's own code, and of the helpers and constants that it reaches.

Code is read as bytecode, so comments, docstrings and line numbers do not count, and no source file is needed.
"""

import dis
import functools
import hashlib
import importlib
import json
import math
import numbers
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from importlib.util import resolve_name
from operator import itemgetter
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from sayso.importing import is_user_code, is_user_file, module_files

_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "move_to_end"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse", "shuffle"),
}
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MANY_PARTS = 64
_DEEPEST = 40  # of helpers that call helpers, or objects that hold objects


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class UserCode:
    """Walks from some values through the user's functions, classes and objects. Libraries count by name.

    Attributes:
        digests: one for each thing reached, under the path that led to it: "reward > helper > LIMIT".
        mutated: what the code itself changes, such as counters and caches, which therefore has no digest.
            A variable is "name", an attribute ".name", and an attribute that methods assign "self.name".
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.mutated: set[str] = set()
        self._mentioned: set[str] = set()  # names and strings in the code
        self._used_whole: set[str] = set()  # variables and attributes that are not only indexed by a literal
        known = None
        # Which attributes count depends on the code that has been found, and they may lead to more code.
        while known != (known := (len(self.mutated), len(self._mentioned), len(self._used_whole))):
            self.digests: dict[str, str] = {}
            self._seen: dict[int, tuple[str, Any]] = {}
            for path, value in roots.items():
                self.digests[path] = digest(self._text(value, path))

    def _add(self, path: str, name: str, value: Any) -> None:
        is_code = isinstance(value, FunctionType | type | ModuleType) or is_user_code(type(value))
        if name in self.mutated and not is_code:
            return
        if isinstance(value, dict) and name.lstrip(".") in self._mentioned and name not in self._used_whole:
            # Of a script's dict of settings, only the entries that this code reads.
            value = {
                key: each for key, each in value.items() if type(key) is not str or key in self._mentioned
            }
        path = f"{path} > {name.lstrip('.')}"
        if path.count(" > ") < _DEEPEST:
            self.digests[path] = digest(self._text(value, path))

    def _text(self, value: Any, path: str) -> str:
        if isinstance(value, Enum):
            return f"{value.name}={self._text(value.value, path)}"
        if isinstance(value, str | bytes | numbers.Number | range | PurePath | None):
            return repr(value)
        if isinstance(value, re.Pattern):
            return repr((value.pattern, value.flags))
        if isinstance(value, set | frozenset):
            return repr(sorted(self._text(each, path) for each in value))
        if type(value) in (list, tuple, dict):
            with suppress(TypeError, ValueError):  # plain data, which may be large, goes quicker in one call
                return json.dumps(value, sort_keys=True)
        if id(value) in self._seen:
            return f"as {self._seen[id(value)][0]}"
        if not isinstance(value, tuple):  # whether equal tuples are one object is the interpreter's choice
            self._seen[id(value)] = path, value
        if isinstance(value, FunctionType):
            return self._function(value, path)
        if isinstance(value, type):
            return self._class(value, path)
        if isinstance(value, ModuleType):
            if is_user_code(value):
                self._attributes(value, path)
            return value.__name__
        return self._object(value, path)

    def _object(self, value: Any, path: str) -> str:
        kind = self._text(type(value), f"{path} > its class")
        if is_user_code(type(value)) or isinstance(value, SimpleNamespace | Namespace):
            self._attributes(value, path)
        parts = self._parts(value, path)
        outer = self.digests
        if len(parts) > _MANY_PARTS:  # one digest for them all
            self.digests = {}
        texts = [self._text(part, f"{path}[{index}]") for index, part in enumerate(parts)]
        inner, self.digests = self.digests, outer
        return kind + repr(texts if inner is outer else [texts, list(inner.values())])

    def _parts(self, value: Any, path: str) -> Sequence[Any]:
        """What a container or a wrapper holds."""
        if isinstance(value, dict):
            # Sorted, since a dict that was built from a set has another order in each process.
            return sorted(((self._text(key, path), each) for key, each in value.items()), key=itemgetter(0))
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            self.mutated.add(f"self.{value.attrname}")
            return [value.func]
        fields = _own_fields(value)
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in fields:
            return [value.__wrapped__]
        if hasattr(type(value), "tolist") and hasattr(type(value), "reshape"):
            return _sample(value, 65_536)
        for network in (value, fields.get("model")):  # a reward model, or a pipeline that holds one
            if network is not None and hasattr(type(network), "named_parameters"):
                return [_sample(weight, 64) for _, weight in network.named_parameters()]
        return [getattr(value, "__name__", None)] if callable(value) else []  # a compiled function has a name

    def _attributes(self, owner: Any, path: str) -> None:
        fields = _own_fields(owner)
        fields |= fields.get("_modules", {})  # where torch keeps a network's layers
        for name in sorted(self._mentioned & fields.keys()):
            assigned = name if isinstance(owner, ModuleType) else f"self.{name}"
            if not name.startswith("__") and assigned not in self.mutated:
                self._add(path, f".{name}", fields[name])

    def _class(self, kind: type, path: str) -> str:
        if not is_user_code(kind):
            return kind.__name__
        members = dict(sorted(vars(kind).items()))
        methods = [name for name, member in members.items() if isinstance(member, FunctionType)]
        for name, member in members.items():
            if name in methods or not name.startswith(("__", "_abc_")):
                self._add(path, f".{name}", member)
        return repr([methods, [self._text(base, f"{path} > {base.__name__}") for base in kind.__bases__]])

    def _function(self, function: FunctionType, path: str) -> str:
        code, captured = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                captured[name] = cell.cell_contents
        if not is_user_code(function):
            # A library's decorator may hold the user's function.
            held = [
                each for each in captured.values() if isinstance(each, FunctionType) and is_user_code(each)
            ]
            return function.__name__ + self._text(held, path)
        instructions = list(self._read(code, code.co_freevars))
        names = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        reached = {name: function.__globals__[name] for name in names if name in function.__globals__}
        arguments = reversed(code.co_varnames[: code.co_argcount])
        reached |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
        reached |= (function.__kwdefaults__ or {}) | captured | _imported(function, instructions)
        for name, value in reached.items():
            if not name.startswith("__"):
                self._add(path, name, value)
        return repr([code.co_argcount, *map(_instruction_text, instructions)])

    def _read(self, code: CodeType, captured: tuple[str, ...]) -> Iterator[dis.Instruction]:
        """The instructions of a function and of those defined in it. Notes what they mention and change."""
        instructions = [
            each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG")
        ]
        # The latest name in each expression, by where the expression starts: `self.cache[key]` has ".cache".
        subjects: dict[object, str] = {}
        for index, each in enumerate(instructions):
            yield each
            name, start = each.argval, each.positions and (each.positions.lineno, each.positions.col_offset)
            if isinstance(name, CodeType):
                yield from self._read(name, captured)
            self._mentioned.update(x for x in (name if type(name) is tuple else [name]) if type(x) is str)
            changed = _changed_by(each, subjects.get(start), captured)
            if changed and not ("." in changed and code.co_name in ("__init__", "__post_init__")):
                self.mutated.add(changed)
            if each.opname in (*_ATTRIBUTE_LOADS, *_VARIABLE_LOADS):
                subjects[start] = f".{name}" if each.opname in _ATTRIBUTE_LOADS else name
                following = [later.opname for later in instructions[index + 1 : index + 3]]
                if following != ["LOAD_CONST", "BINARY_SUBSCR"]:
                    self._used_whole.add(subjects[start])
            elif each.opname.startswith("LOAD_FAST"):  # an argument may hold its default
                self._used_whole.update(name if type(name) is tuple else [name])


def _changed_by(instruction: dis.Instruction, subject: str | None, captured: tuple[str, ...]) -> str | None:
    """What an instruction changes that outlives the call, if anything. `subject` is what it acts on."""
    kind, name = instruction.opname, instruction.argval
    if kind in ("STORE_SUBSCR", "DELETE_SUBSCR") or (kind in _ATTRIBUTE_LOADS and name in _MUTATORS):
        return subject
    if kind == "STORE_ATTR":
        return f"self.{name}" if subject in (None, "self") else f".{name}"
    return name if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in captured) else None


def _sample(array: Any, count: int) -> list[Any]:
    """The shape of an array or a tensor, and about `count` of its numbers, evenly spaced."""
    with suppress(RuntimeError):  # a tensor without dense values
        return [tuple(array.shape), array.reshape(-1)[:: 1 + math.prod(array.shape) // count].tolist()]
    return []


def _own_fields(value: Any) -> dict[str, Any]:
    """An object's attributes, without those of its class."""
    kinds = [kind for kind in type(value).__mro__ if is_user_code(kind)]
    slots = {name: getattr(value, name, None) for kind in kinds for name in vars(kind).get("__slots__", ())}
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


def _imported(function: FunctionType, instructions: list[dis.Instruction]) -> dict[str, ModuleType]:
    """The user's modules that a function imports in its body, whether or not it has run yet."""
    modules = {}
    for level, members, each in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if each.opname != "IMPORT_NAME":
            continue
        for member in ("", *(f".{member}" for member in members.argval or ())):
            with suppress(Exception):  # the function itself reports a module that cannot be imported
                name = resolve_name("." * level.argval + each.argval, function.__globals__.get("__package__"))
                if all(map(is_user_file, module_files(name))):
                    modules[name + member] = importlib.import_module(name + member)
    return modules
