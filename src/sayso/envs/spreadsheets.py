"""CSV files as spreadsheets save them: with any separator, a title above the header, and empty rows."""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from sayso.errors import UsageError

_LINES_TO_HEADER = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MESSAGES = re.compile(r"""\[\s*\{(?=.*["'](role|from)["']\s*:)(?=.*["'](content|value)["']\s*:).*\]""", re.S)


def fold(name: object) -> str:
    """A column's name, as it is compared."""
    return str(name).strip().casefold()


def read_csv(text: str, names: tuple[str, ...], file: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with its place, such as "line 3". The header is the line that has one of the `names`."""
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    start, separator = _find_header(lines, names)
    records = _split(lines, start, separator)
    _, header = next(records)
    named = [fold(name) for name in header if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise UsageError(f"its header has the column {twice[0]!r} twice.")
    place, row, unnamed = "", {}, set()
    for line, cells in records:
        if any(cells[max(at for at, name in enumerate(header) if name) + 1 :]):
            raise UsageError(f"{line} has more cells than the header. Quote text that holds {separator!r}.")
        if cells == header:
            raise UsageError(f"{line} repeats the header. Remove it.")
        if any(cells):
            place, pairs = line, list(itertools.zip_longest(header, cells, fillvalue=""))
            row = {name: _value(line, cell) for name, cell in pairs if name}
            unnamed |= {at for at, (name, cell) in enumerate(pairs, 1) if cell and not name}
            yield place, row
    for at in sorted(unnamed):
        logging.getLogger("sayso").warning("Column %d of %s has no name, so it is not read.", at, file)
    if fold(next(iter(row.values()), "")).rstrip(":") in ("total", "totals", "grand total"):
        raise UsageError(f"{place} looks like a spreadsheet's total. Remove it, or move it up if it is data.")


def _value(line: str, cell: str) -> Any:
    """A cell's text, or the messages that it holds, which must not be learned as text."""
    if not _MESSAGES.fullmatch(cell):
        return cell
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{line} holds messages that are not JSON. Save them as JSONL or Parquet."
        ) from error


def _find_header(lines: list[str], names: tuple[str, ...]) -> tuple[int, str]:
    """The first line with a wanted column, and the separator that gives that line the most cells."""
    wanted = set(map(fold, names))
    found = []
    for at, line in enumerate(lines[:_LINES_TO_HEADER]):
        if not line.strip(_SEPARATORS + " \n"):
            continue
        # In a file of one column, a comma is part of the text.
        splits = {each: _cells(line[:10_000], each) for each in _NO_SEPARATOR + _SEPARATORS}
        fits = [each for each, cells in splits.items() if wanted & set(map(fold, cells))]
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
        either = " or ".join(map(repr, names))
        raise UsageError(f"it has no column {either}. Its first line is {first[:200]!r}.")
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
