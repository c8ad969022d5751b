"""Refusing settings by name."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

from sayso.errors import UsageError, suggest


def refuse_unknown(names: Iterable[str], known: Collection[str], where: str) -> None:
    for name in names:
        if name not in known:
            hint = suggest(name, known) or f" Supported: {', '.join(known)}."
            raise UsageError(f"{where} does not support {name!r}.{hint}")


def field_names(config: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(config)]


def require_counts(config: Any, *names: str, prefix: str = "") -> None:
    for name in names:
        value = getattr(config, name)
        if not isinstance(value, int | float) or value < 1 or value % 1:
            raise UsageError(f"{prefix}{name} is {value!r}. It must be a whole number, 1 or more.")
