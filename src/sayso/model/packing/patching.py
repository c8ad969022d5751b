"""Changing a model's attributes for the length of a pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # an object, the name of an attribute, and its temporary value
_ABSENT = object()


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set attributes for the length of the block."""
    undo = []
    try:
        for owner, name, value in patches:
            attributes = owner.__dict__
            undo.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(undo):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value
