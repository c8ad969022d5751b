"""What counts of a value that the user's code reads, for the digests of a run's identity.

A constant may be made anew by each process: a key from the environment, the project's folder, a temporary
folder or the time. Those are read in a form that stays the same.
"""

import datetime
import functools
import hashlib
import logging
import math
import numbers
import operator
import os
import re
import tempfile
import time
from collections import UserList, deque
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path, PurePath
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import psutil

Scalar = (
    str | bytes | numbers.Number | range | PurePath | None
    | datetime.date | datetime.timedelta | operator.itemgetter | operator.attrgetter
)  # fmt: skip

_HOLDS_KEY = re.compile(r"(?i)(key|token|secret|pass(word)?|credentials?|auth|job_?id)(_|$)")
_STARTED = psutil.Process().create_time() - 60  # the system gives it only roughly
_TEMPORARY = re.compile(re.escape(os.path.join(tempfile.gettempdir(), "")) + r"[^/\\]*[a-z0-9_]{8}[^/\\]*")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def environment_keys() -> list[str]:
    """The values of the environment variables whose names say that they hold a key, or a job's number."""
    return [value for name, value in os.environ.items() if _HOLDS_KEY.search(name) and len(value) > 2]


def scalar_text(value: Any, home: Path, keys: Sequence[str]) -> str:
    """A scalar's repr, less what differs from one process to the next. `home` is the folder of the code."""
    if not isinstance(value, str | PurePath):
        return "the time" if _is_recent_time(value) else repr(value)
    text = _portable(str(value), home)
    for key in keys:
        if key == text or len(key) >= 6:  # a shorter one may be part of a text by chance
            text = text.replace(key, "$KEY")
    return repr(text)


def _portable(text: str, home: Path) -> str:
    """A path as seen from the code, where it moves with the code, or without its random part."""
    if not os.path.isabs(text) or text == home.anchor:
        return text
    temporary = _TEMPORARY.match(text)
    # tempfile makes its files and folders private.
    if temporary and not home.is_relative_to(temporary[0]) and _is_private(temporary[0]):
        return "$TEMPORARY" + text[temporary.end() :]
    if home.is_relative_to(text) or Path(text).is_relative_to(home.parent if home.parents[1:] else home):
        return os.path.relpath(text, home)
    return text


def _is_private(path: str) -> bool:
    return os.path.exists(path) and (os.name == "nt" or not os.stat(path).st_mode & 0o077)


def _is_recent_time(value: Any) -> bool:
    """Whether a clock has shown this value since the process began."""
    now = time.time()
    if isinstance(value, datetime.datetime):
        return value.year > 1970 and _STARTED <= value.timestamp() <= now
    if not isinstance(value, int | float):
        return False
    if _STARTED <= value <= now or _STARTED * 1e9 <= value <= now * 1e9:
        return True
    # Soon after a boot, this clock shows numbers that a user might type, but with far more digits.
    since = time.monotonic()
    return max(60, since - (now - _STARTED)) <= value <= since and value != round(value, 5)


def is_resource(value: Any) -> bool:
    """Whether it stands for something outside the program, as a file, a client or a progress bar does."""
    return hasattr(type(value), "__exit__") or isinstance(value, logging.Logger | type(os.environ))


def library_parts(value: Any, is_own: bool) -> Sequence[Any]:
    """What a library's container, table, network or wrapper holds. The user's class may extend one."""
    kind, fields = type(value), getattr(value, "__dict__", {})
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinMethodType):
        return value.__name__, value.__self__
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod) or "__wrapped__" in fields:
        return [value.__wrapped__]
    if isinstance(value, list | tuple | deque | UserList) or (isinstance(value, Sequence) and not is_own):
        return list(value)
    if hasattr(kind, "with_format") and hasattr(kind, "num_rows"):  # a Dataset, which may exceed the memory
        return [digest(repr(rows.to_pydict())) for rows in value.with_format("arrow").iter(1000)]
    if hasattr(kind, "to_pylist"):  # Arrow
        return [value.to_pylist()]
    if hasattr(kind, "to_numpy"):  # pandas and polars
        return [value.to_numpy(), *(list(getattr(value, axis, ())) for axis in ("columns", "index"))]
    if hasattr(kind, "tolist") and hasattr(kind, "reshape"):
        return _sample(value, 2**22)
    for network in (value, fields.get("model")):  # a reward model, or a pipeline that holds one
        if network is not None and hasattr(type(network), "named_parameters"):
            return [_sample(weight, 64) for _, weight in network.named_parameters()]
    if is_resource(value) or is_own:
        return []
    # Any other object counts by the arguments that it has kept, and by the functions that it holds.
    given = init_arguments(kind)
    kept = [each for name, each in fields.items() if name in given or isinstance(each, FunctionType)]
    return [getattr(value, "__name__", None) if callable(value) else None, *kept]


def init_arguments(kind: type) -> tuple[str, ...]:
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    return code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount] if code else ()


def is_empty(value: Any) -> bool:
    """Whether it is what a counter or a cache starts as."""
    return value is None or (isinstance(value, numbers.Number | Mapping | Sequence | Set) and not value)


def _sample(array: Any, count: int) -> list[Any]:
    """The shape of an array or a tensor, and at most `count` of its numbers, evenly spaced."""
    with suppress(RuntimeError):  # a tensor without dense values
        return [tuple(array.shape), array.reshape(-1)[:: 1 + math.prod(array.shape) // count].tolist()]
    return []
