"""Rows of data from a list, a file, a folder, or a data set of the Hub."""

import gzip
import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sayso.envs.contract import SURROGATE, show
from sayso.envs.spreadsheets import fold, read_csv
from sayso.envs.tasks import PREFIX, built_in_rows
from sayso.errors import UsageError, blame, suggest
from sayso.importing import import_extra

MAX_BYTES = 2**30
_SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_DATA_SET = re.compile(r"(?P<name>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[^@/\\]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")

_Records = Iterator[tuple[str, Any]]  # where a record stands ("line 3"), and the record


def read_rows(
    source: Any, column: str | tuple[str, ...] = "prompt", renamed: Mapping[str, str] | None = None
) -> list[dict[str, Any]]:
    """Every row that is not empty. Each has a value under `column`, or under one of several names.

    Names match in any letter case, and come back as they were asked for. A name with dots reaches into a
    nested column. Bare text gets the first name. `renamed` maps a new name to the column that takes it.
    """
    names, renamed = (column,) if isinstance(column, str) else tuple(column), renamed or {}
    is_named = isinstance(source, str | os.PathLike)
    with blame(str(source)[:200] if is_named else "the data"):
        records = _read_named(str(source), (*names, *renamed.values())) if is_named else _read_object(source)
        rows = [_to_row(place, record, names, renamed) for place, record in records if not _is_empty(record)]
        if not rows:
            raise UsageError("it is empty: there is no row of data.")
    return rows


def rows_digest(source: str) -> str:
    """A digest of the rows of a data set, a Parquet file or a built-in table, however they are stored."""
    total = hashlib.sha256()
    with blame(source[:200]):
        for _, record in _read_named(source, ()):
            total.update(json.dumps(record, sort_keys=True, default=lambda _: None).encode())
    return total.hexdigest()[:16]


def split_name(source: str) -> tuple[str, str | None, str | None]:
    """The three parts of NAME[:CONFIG][@SPLIT]. A path that exists is taken whole."""
    parts = None if os.path.exists(os.path.expanduser(source)) else _DATA_SET.fullmatch(source)
    return (parts["name"], parts["config"], parts["split"]) if parts else (source, None, None)


def show_names(names: Iterable[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, 20))


# From a record to a row


def _to_row(place: str, record: Any, names: tuple[str, ...], renamed: Mapping[str, str]) -> dict[str, Any]:
    if half := _surrogate_in(record):
        raise UsageError(f"{place} holds {half!a}, which is half of a character. Remove it.")
    if isinstance(record, str):
        return {names[0]: record}
    if isinstance(record, list) and all(isinstance(each, Mapping) and "role" in each for each in record):
        return {"messages" if "messages" in names else names[0]: record}
    if not isinstance(record, Mapping):
        raise UsageError(f"{place} must be a string or an object with named fields, not {show(record)}.")
    taken = {fold(old) for old in renamed.values()}
    row = {str(key): value for key, value in record.items() if fold(key) not in taken}
    for new, old in renamed.items():
        if not (found := _cells(place, record, old)):
            raise UsageError(f"{place} has no column {old!r}. It has {show_names(_paths(record))}.")
        row[new] = found[0]
    for name in names:
        if name not in row and (found := _cells(place, row, name)):
            row = {name if fold(key) == fold(name) else key: value for key, value in row.items()}
            row[name] = found[0]
    either = " or ".join(map(repr, names))
    if not any(name in row for name in names):
        raise UsageError(f"{place} has no column {either}. It has {show_names(_paths(record))}.")
    if all(_is_empty(row.get(name)) for name in names):
        raise UsageError(f"{place} has nothing in its column {either}.")
    return row


def _cells(place: str, record: Any, name: str) -> list[Any]:
    """The value under a name, such as `question` or `turns.0.text`, in a list that is empty without one."""
    if isinstance(record, list):
        record = {str(at): each for at, each in (*enumerate(record), *enumerate(record, -len(record)))}
    if not isinstance(record, Mapping):
        return []
    keys = [name] if name in record else [key for key in record if fold(key) == fold(name)]
    if len(keys) > 1:
        raise UsageError(f"{place} has the column {name!r} twice: {show_names(keys)}.")
    if keys or "." not in name:
        return [record[key] for key in keys]
    outer, _, inner = name.partition(".")
    return [cell for part in _cells(place, record, outer) for cell in _cells(place, part, inner)]


def _paths(record: Mapping[Any, Any]) -> Iterator[str]:
    """The names of a record's columns, with those of nested ones."""
    for key, value in record.items():
        nested = isinstance(value, Mapping) and value
        yield from (f"{key}.{inner}" for inner in _paths(value)) if nested else [key]


def _is_empty(value: Any) -> bool:
    if isinstance(value, Mapping | list):
        return all(map(_is_empty, value.values() if isinstance(value, Mapping) else value))
    return value is None or (isinstance(value, str) and not value.strip())


def _surrogate_in(value: Any) -> str | None:
    if isinstance(value, str):
        return found[0] if (found := SURROGATE.search(value)) else None
    parts = value.items() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return next(filter(None, map(_surrogate_in, parts)), None)


# Lists, and the tables of `datasets`


def _read_object(source: Any) -> _Records:
    if isinstance(source, Mapping):  # the splits of a data set
        if "train" not in source:
            raise UsageError(f"give a list of rows, or splits with a 'train'. It has {show_names(source)}.")
        source = source["train"]
    if hasattr(source, "iloc"):  # A pandas frame would iterate over its column names.
        raise UsageError('give a pandas frame as frame.to_dict("records").')
    if not isinstance(source, Iterable) or isinstance(source, bytes | set | frozenset):
        raise UsageError(f"give a list, a file's path or a datasets table, not {show(source)}.")
    features = getattr(source, "features", None)
    return ((f"row {number}", _unfilled(record, features)) for number, record in enumerate(source, 1))


def _unfilled(value: Any, feature: Any, in_chat: bool = False) -> Any:
    """Remove the nulls with which Arrow gives all messages, calls and tools the same fields.

    A chat template would print them, or take a message with `tool_calls: None` for a call.
    """
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_unfilled(each, feature.feature, in_chat) for each in value]
    if not (isinstance(value, dict) and isinstance(feature, dict)):
        return value
    in_chat = in_chat or feature.keys() >= {"role", "content"} or feature.keys() >= {"from", "value"}
    return {
        key: _unfilled(each, feature.get(key), in_chat or key == "tools")
        for key, each in value.items()
        if each is not None or not in_chat
    }


def _read_named(source: str, names: tuple[str, ...]) -> _Records:
    if source.startswith(PREFIX):
        return _read_object(built_in_rows(source))
    name, config, split = split_name(source)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _read_data_set(os.path.abspath(path), config, split)
    if os.path.isfile(path):
        if config or split:
            raise UsageError("a file has neither configs nor splits.")
        return _read_file(path, names)
    if _HUB_NAME.fullmatch(name) and not name.lower().endswith((*_SUFFIXES, ".gz")):
        return _read_data_set(name, config, split)
    raise UsageError("there is no such file or folder. A data set of the Hub is named OWNER/NAME.")


def _read_data_set(name: str, config: str | None, split: str | None) -> _Records:
    datasets = import_extra("datasets", "datasets")
    is_saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
    try:
        table = (
            datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config, split=split)
        )
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        cause = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
        if "Config name is missing" in cause:
            raise UsageError(f"{cause}. Name it as {name}:CONFIG.") from error
        what = "this folder" if os.path.isdir(name) else "there is no such folder, and the Hub's data set"
        raise UsageError(f"{what} cannot be read: {cause}") from error
    if is_saved and (config or (split and not isinstance(table, Mapping))):
        raise UsageError(f"this saved table has no {'configs' if config else 'splits'}.")
    if isinstance(table, Mapping):
        split = split or ("train" if len(table) > 1 else next(iter(table), "train"))
        if split not in table:
            hint = suggest(split, table) or f" It has {show_names(table)}."
            raise UsageError(f"it has no split {split!r}.{hint} Name one as {name}@SPLIT.")
        table = table[split]
    if hasattr(table, "data"):
        _check_size(table.data.nbytes)
    return _read_object(table)


# Files


def _read_file(path: Path, names: tuple[str, ...]) -> _Records:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _SUFFIXES:
        raise UsageError("a file's name must end in .txt, .csv, .tsv, .jsonl, .json or .parquet.")
    if suffix == ".parquet":
        return _read_parquet(path)
    text = _read_text(path)
    if suffix in (".csv", ".tsv"):
        return read_csv(text, names, path.name)
    is_one_value = text.lstrip().startswith(("[", "{\n")) and not re.match(r"\s*\[.*\] *\n\s*\[", text)
    if suffix != ".txt" and is_one_value:
        return _read_object(_parse_json(text, first_line=1))
    lines = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    return ((f"line {at}", line if suffix == ".txt" else _parse_json(line, at)) for at, line in lines)


def _read_parquet(path: Path) -> _Records:
    datasets, parquet = (import_extra(module, "datasets") for module in ("datasets", "pyarrow.parquet"))
    try:
        with parquet.ParquetFile(path) as file:
            _check_size(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
            table = file.read()
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"it cannot be read as Parquet: {error}") from error
    _check_size(table.nbytes)
    # `datasets` decodes the columns that it stored as JSON. Without a fingerprint it would hash the table.
    return _read_object(datasets.Dataset(table, fingerprint="unused"))


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError("it is larger than 1 GiB. Give a part of it.")


def _read_text(path: Path) -> str:
    _check_size(path.stat().st_size)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError as error:
        raise UsageError(f"it is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (OSError, EOFError) as error:
        raise UsageError(f"it cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    _check_size(len(text))
    if "\0" in text:
        raise UsageError("it holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise UsageError("it is wrapped in a Markdown fence. Remove the first and the last line of ```.")
    return text


def _parse_json(text: str, first_line: int) -> Any:
    def once_each(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(fields)) < len(fields):
            ((twice, _),) = Counter(key for key, _ in fields).most_common(1)
            place = "an object" if "\n" in text or text[0] == "[" else f"line {first_line}"
            raise UsageError(f"{place} has the field {twice!r} twice.")
        return found

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UsageError(f"line {line} is not valid JSON: {error.msg}, column {error.colno}.") from error
