"""Digests of the rows that a model has trained on, so that `sayso eval` never reports on one of them.

A run also lists the rows that chose its best checkpoint. They count for that checkpoint alone.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from sayso.chat.messages import TextOrMessages
from sayso.config.schema import ModelConfig
from sayso.config.values import digest
from sayso.envs.contract import View, problem_key
from sayso.files import write_file, writing
from sayso.rollouts.transcripts import Transcript

FILE = "trained_rows.txt"  # in a run or an export, with a digest on each line
CHOSE_BEST = "validation_rows.txt"
_OPENING_WORDS = 8


def row_digest(prompt: TextOrMessages) -> str:
    return digest(problem_key(prompt))[:10]


def data_digests(rows: Iterable[Transcript]) -> Iterator[str]:
    """The digests of a data set's prompts. Any short opening of a plain text may serve as a prompt."""
    for row in rows:
        yield from (row_digest(prompt) for prompt in row.prompts() if prompt)
        for turn in row.turns:
            yield row_digest(turn.view.observation or turn.action)  # without its system message
            if not turn.view.observation:
                for word in itertools.islice(re.finditer(r"\w+", turn.action), _OPENING_WORDS):
                    yield row_digest(turn.action[: word.end()])


def read(folder: str | os.PathLike[str] | None, *, best: bool = False) -> set[str]:
    """What a run or an export has trained on and, with `best`, been chosen on. Any other model has none."""
    names = (FILE, CHOSE_BEST) if best else (FILE,)
    return {each for name in names if folder for each in _read(Path(folder, name))}


def of_model(model: ModelConfig) -> set[str]:
    return read(model.name, best=model.checkpoint != "last") | read(model.adapter)


def write(folder: Path, digests: set[str], name: str = FILE) -> None:
    if digests != _read(folder / name):
        with writing(folder / name):
            write_file(folder / name, "".join(f"{each}\n" for each in sorted(digests)))


def note_validation(folder: Path, views: Iterable[View]) -> None:
    """Add the held-out rows among these first views to those that chose the run's best checkpoint."""
    rows = {row_digest(view.prompt) for view in views if view.info.get("held_out") is True}
    write(folder, rows | _read(folder / CHOSE_BEST), CHOSE_BEST)


def _read(file: Path) -> set[str]:
    return set(re.findall(r"(?m)^[0-9a-f]{10}$", file.read_text("latin-1") if os.path.isfile(file) else ""))
