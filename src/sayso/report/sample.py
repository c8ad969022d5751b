"""Choosing the episodes that a page has room for."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from jinja2.utils import htmlsafe_json_dumps

from sayso.errors import UsageError
from sayso.report.runs import parse_line
from sayso.report.text import printable, shortened

MOST_EPISODES = 300
LONGEST_TEXT = 20_000
FEWEST_EPISODES = 6  # an episode that needs more than a sixth of the room loses its later steps


@dataclass(frozen=True)
class Sample:
    episodes: list[dict[str, Any]]
    logged: int

    @property
    def note(self) -> str:
        if not self.logged:
            return "No episode is logged: none has ended yet, or the run learns from a data set."
        if len(self.episodes) == self.logged:
            return f"Showing every logged episode ({self.logged:,})."
        return (
            f"A sample of {len(self.episodes):,} of the {self.logged:,} logged episodes, "
            "evenly spaced from the first to the last, whatever their result."
        )


def as_script(value: Any) -> str:
    """JSON that no text in it can end a <script> element with."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def sample_episodes(path: Path, room: int) -> Sample:
    """As many episodes as fit into `room` bytes of a page. Only those are parsed."""
    if not path.exists():
        return Sample([], 0)
    with path.open("rb") as log:
        starts, numbers = _index(log, path)
        if not starts:
            return Sample([], 0)
        share = room // FEWEST_EPISODES
        usual = min(log.tell() / len(starts), share)
        count = min(len(starts), MOST_EPISODES, int(room / usual))
        while True:
            episodes = []
            for place in _spaced(len(starts), count):
                log.seek(starts[place])
                if episode := _read_episode(log.readline(), path, numbers[place], share):
                    episodes.append({"number": place + 1, **episode})
            size = len(as_script(episodes))
            if size <= room or count == 1:
                return Sample(episodes, len(starts))
            count = max(count * room // size, 1)


def _index(log: BinaryIO, path: Path) -> tuple["array[int]", "array[int]"]:
    """Each whole episode's offset and line number."""
    starts, numbers, offset = array("q"), array("q"), 0
    for number, line in enumerate(log, 1):
        whole = line.endswith(b"\n")
        if not line.isspace() and (whole or parse_line(line, path, number)):
            starts.append(offset)
            numbers.append(number)
        if not whole:  # a running trainer may add its rest, which is no line of its own
            break
        offset += len(line)
    return starts, numbers


def _spaced(total: int, count: int) -> list[int]:
    if count == 1:
        return [total - 1]
    return [place * (total - 1) // (count - 1) for place in range(count)]


def _read_episode(line: bytes, path: Path, number: int, room: int) -> dict[str, Any] | None:
    episode = parse_line(line, path, number)
    if episode is None:  # a resumed run has just dropped it
        return None
    steps = episode.pop("steps", None)
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise UsageError(f'{path} is damaged: line {number} has no list of "steps"')
    return {**_shown(episode), "length": len(steps), "steps": list(_fitting(steps, room))}


def _fitting(steps: list[dict[str, Any]], room: int) -> Iterator[dict[str, Any]]:
    for step in steps:
        if not isinstance(step.get("snapshot", ""), str):
            step["snapshot"] = json.dumps(step["snapshot"], ensure_ascii=False, indent=1)
        shown = _shown(step)
        room -= len(as_script(shown))
        if room < 0:
            return
        yield shown


def _shown(value: Any) -> Any:
    if isinstance(value, str):
        return printable(shortened(value, LONGEST_TEXT))
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items()}
    return [_shown(each) for each in value] if isinstance(value, list) else value
