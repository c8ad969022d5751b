"""Checks of the options that environments take."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from sayso.errors import UsageError


def suggest(name: Any, known: Iterable[Any]) -> str:
    """A sentence, with a space before it, that gives the known names nearest to `name`. It may be empty."""
    spelling = {str(each).lower(): str(each) for each in known}
    near = difflib.get_close_matches(str(name).lower(), spelling)
    return f" Did you mean {' or '.join(repr(spelling[each]) for each in near)}?" if near else ""


def one_of(key: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        raise UsageError(f"{key} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def whole_number(key: str, value: Any, least: int, most: int | None = None) -> int:
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{key} must be a whole number {bounds}, not {value!r}.")
    return value
