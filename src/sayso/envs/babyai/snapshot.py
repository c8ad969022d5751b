"""The whole grid as one short string, for a page to draw. docs/babyai.md gives the format."""

from typing import Any

_TYPES = {"key": "k", "ball": "o", "box": "x", "floor": "f", "goal": "g", "lava": "v"}
_COLOURS = {"red": "r", "green": "g", "blue": "b", "purple": "p", "yellow": "y", "grey": "e"}


def grid_string(level: Any) -> str:
    grid = level.grid
    rows = ("".join(_cell(grid.get(x, y)) for x in range(grid.width)) for y in range(grid.height))
    x, y = level.agent_pos
    return f"grid1 {'/'.join(rows)} {x},{y},{level.agent_dir} {_cell(level.carrying)}"


def _cell(thing: Any) -> str:
    if thing is None:
        return ".."
    if thing.type == "wall":
        return "##"
    if thing.type == "door":
        return ("O" if thing.is_open else "L" if thing.is_locked else "D") + _COLOURS[thing.color]
    return _TYPES[thing.type] + _COLOURS[thing.color]
