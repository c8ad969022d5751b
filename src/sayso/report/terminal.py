"""The parts of an episode, drawn for a terminal. All are rich `Text`, in which markup means nothing."""

import re
from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from sayso.report.text import printable

BAR = 20  # columns for a probability of 1

_GRID = re.compile(r"grid1 (\S+) (\d+),(\d+),([0-3]) (\S\S)")
_ARROWS = "▶▼◀▲"
_COLOURS = {"r": "red", "g": "green", "b": "blue", "p": "purple", "y": "yellow", "e": "grey58"}
_THINGS = {
    "..": "· ",
    "##": "██",
    **{"k": "F ", "o": "● ", "x": "□ ", "O": "/ ", "D": "+ ", "L": "× ", "f": "░░", "g": "▒▒", "v": "~~"},
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def scene(observation: str, snapshot: Any) -> RenderableType:
    """The observation, beside BabyAI's grid where there is one."""
    picture = grid(snapshot)
    if picture is None:
        return plain(observation)
    table = Table.grid(padding=(0, 3))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row(picture, plain(observation))
    return table


def grid(snapshot: Any) -> Text | None:
    found = _GRID.fullmatch(snapshot) if isinstance(snapshot, str) else None
    if found is None:
        return None
    rows = [[_cell(cell) for cell in re.findall("..", row)] for row in found[1].split("/")]
    x, y, direction = map(int, found.group(2, 3, 4))
    if y >= len(rows) or x >= len(rows[y]):
        return None
    rows[y][x] = Text(f"{_ARROWS[direction]} ", "bold red")
    if found[5] != "..":
        rows.append([Text("carrying ", "dim"), _cell(found[5])])
    return Text("\n").join(Text().join(row) for row in rows)


def candidates(actions: Sequence[str], probabilities: Sequence[float], chosen: int) -> Table:
    """A numbered row for each action. An agent that is no policy, such as a bot, has no probabilities."""
    table = Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True)
    for index, action in enumerate(actions):
        cells = [Text(f"{'>' if index == chosen else ' '} {index + 1}"), plain(action)]
        if probabilities:
            share = probabilities[index]
            cells += [Text(f"{share:.1%}"), Text("█" * round(share * BAR))]
        table.add_row(*cells, style="bold cyan" if index == chosen else "")
    return table


def _cell(cell: str) -> Text:
    return Text(_THINGS.get(cell) or _THINGS.get(cell[0], "? "), _COLOURS.get(cell[1], "dim"))
