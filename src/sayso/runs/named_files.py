"""The files that the user's kwargs and code name, and digests of what they hold."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sayso.config import loading
from sayso.config.objects import leaves
from sayso.config.schema import Config
from sayso.config.values import digest
from sayso.envs.factory import built_in_factory, find_factory
from sayso.runs.checkpoints import file_digest
from sayso.runs.folder import EPISODES, RunFolder

MOST_FILES = 10_000  # of one folder, in the order of their names
_TEXTS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")


def named_files(config: Config, in_code: Iterable[str]) -> dict[str, list[Path]]:
    """The files and folders that a run may read, under the names that messages give them."""
    factory, output = find_factory(config.env.id), Path(str(config.output)).absolute()
    outputs = [f"env.kwargs.{name}" for name in getattr(factory.creator, "output_kwargs", ())]
    found: dict[str, list[Path]] = {}
    for section in loading.CALLED:
        for name, value in getattr(config, section).kwargs.items():
            key = f"{section}.kwargs.{name}"
            is_choice = section == "env" and built_in_factory(config.env.id) and name != "reward"
            if not (is_choice or key in outputs or key in loading.path_keys(factory)):
                paths = [
                    each for _, each in leaves(key, value) if each and isinstance(each, str | os.PathLike)
                ]
                found[f"the content of {key}"] = [Path(os.path.expanduser(each)) for each in paths]
    for file in map(Path, sorted(in_code)):
        found.setdefault(f"the file {file.name}", []).append(file)

    def is_input(path: Path) -> bool:
        whole = Path(os.path.abspath(path))
        around = (
            whole.is_relative_to(output) or output.is_relative_to(whole) or Path.cwd().is_relative_to(whole)
        )
        return (os.path.isfile(path) or os.path.isdir(path)) and not around

    return {name: kept for name, paths in found.items() if (kept := list(filter(is_input, paths)))}


def file_digests(files: Mapping[str, list[Path]]) -> dict[str, str | None]:
    def content(path: Path) -> object:
        run = RunFolder(path)  # a run serves as a reward model
        with suppress(OSError):
            return run.checkpoint().state["files"] if run.exists() else content_digest(path)
        return None

    return {name: digest(repr(list(map(content, paths)))) for name, paths in files.items()}


def names_holding(files: Mapping[str, list[Path]], paths: Iterable[str]) -> set[str]:
    """The names of those of `files` that are one of these paths, or a folder above one."""
    found = {Path(os.path.realpath(path)) for path in paths}
    found |= {folder for path in found for folder in path.parents}
    return {name for name, own in files.items() if any(path.resolve() in found for path in own)}


def stamp(paths: Iterable[Path]) -> list[tuple[int, int]]:
    """Sizes and times, which tell quickly that something has written these files."""
    found = []
    for file in itertools.chain.from_iterable(map(_files_in, paths)):
        with suppress(OSError):
            status = file.stat()
            found.append((status.st_size, status.st_mtime_ns))
    return found


def content_digest(path: Path) -> str:
    """A digest of a file, a folder or a run's episodes. In a text, the kind of line end does not count."""
    if (path / EPISODES).is_file():
        path /= EPISODES
    if path.is_dir():
        return digest(
            repr([(each.relative_to(path).parts, content_digest(each)) for each in _files_in(path)])
        )
    if path.suffix.lower() not in _TEXTS:
        return file_digest(path)[:16]
    total = hashlib.sha256()
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            total.update(line.rstrip(b"\r\n") + b"\n")
    return total.hexdigest()[:16]


def _files_in(path: Path) -> Iterator[Path]:
    """A file itself, or a folder's files, less the READMEs and the caches of git, Python and datasets."""

    def walk(entry: Path) -> Iterator[Path]:
        if entry.is_file():
            yield entry
        elif entry.is_dir() and (entry == path or not entry.is_symlink()):
            for each in sorted(entry.glob("*")):
                if not each.name.startswith((".", "cache-", "__pycache__", "README")):
                    yield from walk(each)

    return itertools.islice(walk(path), MOST_FILES)
