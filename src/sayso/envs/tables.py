"""Rows of data from a list, a text, CSV or JSON file, or a `datasets` table."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sayso.envs.contract import SURROGATE, show
from sayso.errors import UsageError, blame
from sayso.importing import import_extra

MAX_BYTES = 2**30
_LINES_TO_HEADER = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"

_Records = Iterator[tuple[str, Any]]  # where a record stands ("line 3"), and the record


def read_rows(source: Any, column: str | tuple[str, ...] = "prompt") -> list[dict[str, Any]]:
    """Every row that is not empty. Each has a value under `column`, or under one of several names.

    Names match in any letter case, and come back as they were asked for. Bare text gets the first name.
    """
    names = (column,) if isinstance(column, str) else tuple(column)
    is_path = isinstance(source, str | os.PathLike)
    with blame(str(source)[:200] if is_path else "the data"):
        records = _read_path(Path(source).expanduser(), names) if is_path else _read_object(source)
        rows = [_to_row(place, record, names) for place, record in records if not _is_empty(record)]
        if not rows:
            raise UsageError("it is empty: there is no row of data.")
    return rows


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, str) and not value.strip())


def _fold(name: Any) -> str:
    return str(name).strip().casefold()


def _to_row(place: str, record: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if half := _surrogate_in(record):
        raise UsageError(f"{place} holds {half!a}, which is half of a character. Remove it.")
    if isinstance(record, str):
        return {names[0]: record}
    if not isinstance(record, Mapping):
        raise UsageError(f"{place} must be a string or an object with named fields, not {show(record)}.")
    asked = {_fold(name): name for name in names if name not in record}
    row = {asked.get(_fold(key), str(key)): value for key, value in record.items()}
    if not any(name in row for name in names):
        raise UsageError(f"{place} has no column {_either(names)}. It has {show_names(record)}.")
    if all(_is_empty(row.get(name)) for name in names):
        raise UsageError(f"{place} has nothing in its column {_either(names)}.")
    return row


def _surrogate_in(value: Any) -> str | None:
    if isinstance(value, str):
        return found[0] if (found := SURROGATE.search(value)) else None
    parts = value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next(filter(None, map(_surrogate_in, parts)), None)


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(map(repr, names))


def show_names(names: Iterable[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, 20))


def _read_object(source: Any) -> _Records:
    if isinstance(source, Mapping):  # the splits of a data set
        if "train" not in source:
            raise UsageError(f"give a list of rows, or splits with a 'train'. It has {show_names(source)}.")
        source = source["train"]
    if hasattr(source, "iloc"):  # A pandas frame would iterate over its column names.
        raise UsageError('give a pandas frame as frame.to_dict("records").')
    if not isinstance(source, Iterable) or isinstance(source, bytes | set | frozenset):
        raise UsageError(f"give a list, a file's path or a datasets table, not {show(source)}.")
    return ((f"row {number}", record) for number, record in enumerate(source, 1))


def _read_path(path: Path, names: tuple[str, ...]) -> _Records:
    if not os.path.exists(path):
        raise UsageError("there is no such file or folder.")
    if path.is_dir():
        if not any((path / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            raise UsageError("this folder holds no table from the save_to_disk of datasets.")
        return _read_object(import_extra("datasets", "datasets").load_from_disk(str(path)))
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json"):
        raise UsageError("a file's name must end in .txt, .csv, .tsv, .jsonl or .json.")
    text = _read_text(path)
    if suffix in (".csv", ".tsv"):
        return _read_csv(text, names)
    if suffix != ".txt" and text.lstrip().startswith(("[", "{\n")):  # one value over several lines
        return _read_object(_parse_json(text, first_line=1))
    lines = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return ((f"line {at}", line if suffix == ".txt" else _parse_json(line, at)) for at, line in lines)


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError("it is larger than 1 GiB. Give a part of it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"it is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}.") from error
    if "\0" in text:
        raise UsageError("it holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise UsageError("it is wrapped in a Markdown fence. Remove the first and the last line of ```.")
    return text


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UsageError(f"line {line} is not valid JSON: {error.msg}, column {error.colno}.") from error


def _read_csv(text: str, names: tuple[str, ...]) -> _Records:
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    start, separator = _find_header(lines, names)
    records = _split(lines, start, separator)
    _, header = next(records)
    named = [_fold(name) for name in header if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise UsageError(f"its header has the column {twice[0]!r} twice.")
    place, row = "", {}
    for line, cells in records:
        if any(cells[max(at for at, name in enumerate(header) if name) + 1 :]):
            raise UsageError(f"{line} has more cells than the header. Quote text that holds {separator!r}.")
        if cells == header:
            raise UsageError(f"{line} repeats the header. Remove it.")
        if any(cells):
            place, pairs = line, itertools.zip_longest(header, cells, fillvalue="")
            row = {name: cell for name, cell in pairs if name}
            yield place, row
    if _fold(next(iter(row.values()), "")).rstrip(":") in ("total", "totals", "grand total"):
        raise UsageError(f"{place} looks like a spreadsheet's total. Remove it, or move it up if it is data.")


def _find_header(lines: list[str], names: tuple[str, ...]) -> tuple[int, str]:
    """The first line with a wanted column, and the separator that gives that line the most cells."""
    wanted = set(map(_fold, names))
    found = []
    for at, line in enumerate(lines[:_LINES_TO_HEADER]):
        if not line.strip(_SEPARATORS + " \n"):
            continue
        # In a file of one column, a comma is part of the text.
        splits = {each: _cells(line[:10_000], each) for each in _NO_SEPARATOR + _SEPARATORS}
        fits = [each for each, cells in splits.items() if wanted & set(map(_fold, cells))]
        if fits:
            separator = max(fits, key=lambda each: len(splits[each]))
            found.append((at, separator))
            # A lone "Prompt" may be a title, with the real header next.
            if sum(map(bool, splits[separator])) > 1:
                break
        elif found:
            break
    if not found:
        first = next(line for line in lines if line.strip()).strip()
        raise UsageError(f"it has no column {_either(names)}. Its first line is {first[:200]!r}.")
    return found[-1]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _split(lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield f"line {line}", [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line} is not valid CSV: {error}. Check its quotes.") from error
