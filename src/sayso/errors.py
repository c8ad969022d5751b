"""The errors that sayso reports as one message, and the checks that word them."""

import difflib
import sysconfig
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class SaysoError(Exception):
    """A failure whose message names its cause. The command prints it and exits with status 1."""


class UsageError(SaysoError, ValueError):
    """A mistake in the user's input. The command prints it and exits with status 2."""


@contextmanager
def blame(culprit: str) -> Iterator[None]:
    """Report a failure in the user's code as one message that says where it happened."""
    try:
        yield
    except SaysoError as error:
        raise type(error)(f"{culprit}: {error}") from error
    except Exception as error:
        raise UsageError(f"{culprit} raised {type(error).__name__}: {error}{_place(error)}") from error


def _place(error: Exception) -> str:
    """The last line of the user's own files that ran, or else that of a library."""
    ours = (str(Path(__file__).parent), "<")
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)
    ]
    frames = [each for each in frames if not each.filename.startswith(_LIBRARIES)] or frames
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def suggest(name: Any, known: Iterable[Any]) -> str:
    """A sentence, with a space before it, that gives the known names nearest to `name`. It may be empty."""
    spelling = {str(each).lower(): str(each) for each in known}
    near = difflib.get_close_matches(str(name).lower(), spelling)
    return f" Did you mean {' or '.join(repr(spelling[each]) for each in near)}?" if near else ""


def one_of(key: str, value: Any, choices: Collection[Any]) -> Any:
    """Return `value`, or refuse it if it is none of the choices."""
    if value not in list(choices):
        raise UsageError(f"{key} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def whole_number(key: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value`, or refuse it if it is no int within the bounds."""
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{key} must be a whole number {bounds}, not {value!r}.")
    return value
