"""Limits on the loops of minigrid's level generator and bot, which could otherwise run for ever."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel
from minigrid.utils.baby_ai_bot import BabyAIBot

from sayso.errors import UsageError, whole_number

# How many random numbers one layout may draw, and how many a whole reset may. A valid reset with sixteen
# objects in a room draws some 50,000, since they are seldom all reachable.
_DRAWS_TO_REDRAW = 50_000
_DRAWS_TO_GIVE_UP = 3_000_000
_SEARCHES_PER_STEP = 200

_SIZES = {
    "num_dists": (0, 1000),
    "room_size": (3, 64),
    "num_rows": (1, 16),
    "num_cols": (1, 16),
    "agent_view_size": (3, 63),
    "max_steps": (1, None),
}


def check_sizes(kwargs: Mapping[str, Any]) -> None:
    """Refuse a size that is out of range. minigrid would fail later, without naming it."""
    for key, (least, most) in _SIZES.items():
        if kwargs.get(key) is not None:
            whole_number(key, kwargs[key], least, most)


@contextmanager
def bounded_reset(level: Any) -> Iterator[None]:
    """Keep a reset quiet, redraw a layout that has no place for the agent, and refuse impossible options."""
    draw, counter = level._rand_int, itertools.count(1)
    grid, layout_start = level.grid, 0

    def counted(low: int, high: int) -> int:
        nonlocal grid, layout_start
        draws = next(counter)
        if level.grid is not grid:
            grid, layout_start = level.grid, draws
        if draws >= _DRAWS_TO_GIVE_UP:
            raise UsageError("no layout fits the level's options. Ask for fewer objects or a larger room.")
        if draws - layout_start > _DRAWS_TO_REDRAW and isinstance(level, RoomGridLevel):
            raise RecursionError("stuck")  # minigrid's own signal to start the layout again
        return draw(low, high)

    level._rand_int = counted
    try:
        with redirect_stdout(None):
            yield
    finally:
        del level._rand_int


class BoundedBot(BabyAIBot):
    """BabyAI's planner, which raises where it would plan in circles."""

    searches = 0

    def replan(self, action_taken: Any = None) -> Any:
        self.searches = 0
        return super().replan(action_taken)

    def _breadth_first_search(self, *args: Any, **kwargs: Any) -> Any:
        self.searches += 1
        if self.searches > _SEARCHES_PER_STEP:
            raise RuntimeError("its plan goes in circles")
        return super()._breadth_first_search(*args, **kwargs)
