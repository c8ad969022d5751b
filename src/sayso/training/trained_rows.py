"""Digests of the rows that a model has trained on, so that `sayso eval` never reports on one of them."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sayso.config.user_code import digest
from sayso.envs.contract import problem_key
from sayso.files import write_file, writing
from sayso.rollouts.transcripts import Transcript

FILE = "trained_rows.txt"  # in a run or an export, with a digest on each line
_OPENING_WORDS = 8


def row_digest(prompt: str) -> str:
    return digest(problem_key(prompt))[:10]


def data_digests(rows: Iterable[Transcript]) -> Iterator[str]:
    """The digests of a data set's prompts. Any short opening of a plain text may serve as a prompt."""
    for turn in (turn for row in rows for turn in row.turns):
        yield row_digest(turn.view.observation or turn.action)
        if not turn.view.observation:
            for word in itertools.islice(re.finditer(r"\w+", turn.action), _OPENING_WORDS):
                yield row_digest(turn.action[: word.end()])


def read(*folders: str | os.PathLike[str] | None) -> set[str]:
    """What these runs or exports have trained on. Other models, and None, add nothing."""
    files = [Path(folder, FILE) for folder in folders if folder and os.path.isfile(Path(folder, FILE))]
    return {line for file in files for line in re.findall(r"(?m)^[0-9a-f]{10}$", file.read_text("latin-1"))}


def write(folder: Path, digests: set[str]) -> None:
    if digests or (folder / FILE).exists():
        with writing(folder / FILE):
            write_file(folder / FILE, "".join(f"{each}\n" for each in sorted(digests)))
