"""Choosing the episodes that a page has room for."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from sayso.errors import UsageError
from sayso.report.runs import Run, parse_line
from sayso.report.text import as_script, as_text, shown

T = TypeVar("T")

MOST_EPISODES = 2000
FEWEST_EPISODES = 6  # an episode that needs more than a sixth of the room loses its later steps


@dataclass(frozen=True)
class Sample:
    episodes: list[dict[str, Any]] = field(default_factory=list)
    # For each span with episodes: its `first` and `last` update, and its logged `episodes` and `successes`.
    spans: list[dict[str, int]] = field(default_factory=list)
    returns: dict[bool, tuple[float, float]] = field(default_factory=dict)  # lowest and highest, by success


class _Entry(NamedTuple):
    """An episode in the log, and the little that choosing it takes."""

    number: int
    line: int
    offset: int
    update: int
    group: int | None
    success: bool
    reward: float | None


def sample_episodes(run: Run, ends: Sequence[int], room: int) -> Sample:
    """As many of a run's episodes as fit into `room` bytes of a page. Only those are parsed whole.

    `ends` are the last updates of the spans that the curves' points stand for.
    """
    path = run.path / "episodes.jsonl"
    if not path.exists():
        return Sample()
    with path.open("rb") as log:
        entries = list(_index(log, path))
        if not entries:
            return Sample()
        groups, spans, by_success = defaultdict(list), defaultdict(list), defaultdict(list)
        for entry in entries:
            groups[_group_key(entry)].append(entry)
            spans[bisect_left(ends, entry.update)].append(entry)
            by_success[entry.success].append(entry)

        def with_groups(order: Iterable[_Entry]) -> Iterator[_Entry]:
            return chain.from_iterable(groups[key] for key in dict.fromkeys(map(_group_key, order)))

        rare = _spread(min(by_success.values(), key=len)) if run.has_success and len(by_success) > 1 else []
        rounds = zip_longest(*map(_spread, _spread(list(spans.values()))))
        evenly = [entry for entries in rounds for entry in entries if entry]
        page = _Page(log, path, room)
        page.fill(with_groups(entries[-1:]), 1 / 3)
        page.fill(chain(rare, with_groups(rare)), 1 / 2)
        page.fill(evenly[: len(spans)], 2 / 3)
        page.fill(with_groups(evenly), 1)
    episodes = [
        {**page.episodes[entry], "number": entry.number, "members": len(groups[_group_key(entry)])}
        for entry in sorted(page.episodes)
    ]
    counts = [
        {
            "first": own[0].update,
            "last": own[-1].update,
            "episodes": len(own),
            "successes": sum(e.success for e in own),
        }
        for own in spans.values()
    ]
    returns = {
        won: [each.reward for each in own if each.reward is not None] for won, own in by_success.items()
    }
    return Sample(episodes, counts, {won: (min(own), max(own)) for won, own in returns.items() if own})


def _group_key(entry: _Entry) -> tuple[int, ...]:
    return (entry.number,) if entry.group is None else (entry.update, entry.group)


def _spread(items: list[T]) -> list[T]:
    """The last item, the first, and then the others in an order of which any start is evenly spread."""
    inner = items[-2:0:-1]
    order = sorted(range(len(inner)), key=lambda place: f"{place + 1:032b}"[::-1])
    return items[-1:] + items[:-1][:1] + [inner[place] for place in order]


def _index(log: BinaryIO, path: Path) -> Iterator[_Entry]:
    offset = count = 0
    for number, line in enumerate(log, 1):
        if not line.isspace() and (head := _head(line, path, number)) is not None:
            update, group, reward = head.get("update"), head.get("group"), head.get("return")
            if not (
                isinstance(update, int)
                and isinstance(group, int | None)
                and isinstance(reward, int | float | None)
            ):
                raise UsageError(f"{path} is damaged: line {number} is not an episode")
            count += 1
            yield _Entry(count, number, offset, update, group, bool(head.get("success")), reward)
        if not line.endswith(b"\n"):  # a running trainer may add its rest, which is no line of its own
            return
        offset += len(line)


def _head(line: bytes, path: Path, number: int) -> dict[str, Any] | None:
    """An episode's own fields. sayso writes them before the steps, which take long to parse."""
    if line.endswith(b"\n"):
        with suppress(UsageError):
            head = parse_line(line[: line.find(b', "steps": [')] + b"}\n", path, number)
            if head and head.keys() >= {"update", "group", "return", "success"}:
                return head
    return parse_line(line, path, number)


class _Page:
    """The episodes that have been chosen so far."""

    def __init__(self, log: BinaryIO, path: Path, room: int) -> None:
        self.log, self.path, self.room = log, path, room
        self.episodes: dict[_Entry, dict[str, Any]] = {}
        self.used = 0

    def fill(self, entries: Iterable[_Entry], share: float) -> None:
        """Take these episodes in order, until this share of the page is full."""
        for entry in entries:
            if len(self.episodes) >= share * MOST_EPISODES:
                return
            if entry not in self.episodes and (episode := self._read(entry)):
                size = _size(episode)
                if self.used + size > share * self.room:
                    return
                self.episodes[entry] = episode
                self.used += size

    def _read(self, entry: _Entry) -> dict[str, Any] | None:
        self.log.seek(entry.offset)
        episode = parse_line(self.log.readline(), self.path, entry.line)
        if episode is None:  # a resumed run has just dropped it
            return None
        steps = episode.pop("steps", None)
        if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
            raise UsageError(f'{self.path} is damaged: line {entry.line} has no list of "steps"')
        episode["columns"] = {name: as_text(value) for name, value in episode.get("columns", {}).items()}
        if tools := episode.pop("tools", None):
            episode["columns"]["tools"] = ", ".join(tool.get("function", tool)["name"] for tool in tools)
        episode = _part(episode, "final_snapshot") | {"length": len(steps), "steps": []}
        room = self.room // FEWEST_EPISODES - _size(episode)
        for step in steps:
            if "pieces" in step:
                step.pop("tokens", None)
            part = _part(step, "snapshot")
            if (room := room - _size(part)) < 0:
                break
            episode["steps"].append(part)
        return episode


def _part(fields: dict[str, Any], snapshot: str) -> dict[str, Any]:
    if fields.get(snapshot) is not None:
        fields[snapshot] = as_text(fields[snapshot], indent=1)
    return shown(fields)


def _size(value: Any) -> int:
    return len(as_script(value).encode())
