"""Refusing settings by name."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable
from typing import Any

from sayso.errors import UsageError


def refuse_unknown(names: Iterable[str], known: Collection[str], where: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Supported: {', '.join(known)}."
            raise UsageError(f"{where} does not support {name!r}. {hint}")


def field_names(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


def require_one_of(value: Any, choices: Collection[Any], name: str) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Choose from {', '.join(map(repr, choices))}.")


def require_counts(config: Any, *names: str, prefix: str = "") -> None:
    for name in names:
        value = getattr(config, name)
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise UsageError(f"{prefix}{name} is {value!r}. It must be a whole number, 1 or more.")
