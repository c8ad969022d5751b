"""Writing files and folders so that a reader, or a crash, never finds half of one."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sayso.errors import SaysoError

DRAFT_PREFIX = ".sayso-unfinished-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write, such as a full disk, as one message."""
    try:
        yield
    except OSError as error:
        raise SaysoError(f"cannot write {path}: {error.strerror or error}") from error


def write_file(path: Path, text: str) -> None:
    """Replace a file's content in one step."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a place at which to write a file or a folder, and move it to `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as scratch:
        draft = Path(scratch, path.name)
        yield draft
        for written in (*draft.rglob("*"), draft):
            sync(written)
        if draft.is_dir() and path.is_dir():
            path.rmdir()  # Windows replaces no folder, not even an empty one.
        draft.replace(path)
    sync(path.parent)


def remove_folder(path: Path) -> None:
    """Remove a folder so that a crash leaves all of it under its name, or none."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as scratch:
        path.rename(Path(scratch, path.name))


def sync(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    with suppress(PermissionError):  # Windows opens no folder.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flatten(tree: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, under their joined keys. An empty dict is a leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
