"""The levels that GLAM adds to minigrid's. They keep its observations, and add `info["descriptions"]`."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import gymnasium as gym
from minigrid.core.constants import COLOR_NAMES
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel
from minigrid.envs.babyai.core.verifier import (
    AfterInstr,
    BeforeInstr,
    GoToInstr,
    Instr,
    ObjDesc,
    OpenInstr,
    PickupInstr,
    PutNextInstr,
)
from minigrid.envs.babyai.goto import GoToLocal

from sayso.envs.babyai.sentences import get_describer
from sayso.errors import UsageError, one_of, whole_number

TASKS = ("goto", "pickup", "putnext", "sequence", "unlock")
HELD_OUT = frozenset(
    {("yellow", "box"), ("red", "key"), ("green", "ball"), ("red", "door"), ("grey", "door")}
)

_OBJECTS = {"goto": 9, "pickup": 9, "putnext": 10, "sequence": 10, "unlock": 8}


class Described(RoomGridLevel):
    """A level that prints nothing and describes each state."""

    def __init__(self, language: str = "en", **kwargs: Any) -> None:
        self.language = language
        self._describer = get_describer(language, "original")
        super().__init__(**kwargs)

    def reset(self, **kwargs: Any) -> Any:
        with redirect_stdout(None):  # minigrid prints a line for each layout that it rejects.
            observation, info = super().reset(**kwargs)
        return observation, info | self._info(observation)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated, truncated, info | self._info(observation)

    def _info(self, observation: dict[str, Any]) -> dict[str, Any]:
        return {"descriptions": self._describer.describe(observation["image"], self.carrying)}


class DescribedGoToLocal(Described, GoToLocal):
    pass


class Mixed(Described):
    """Draws one of `tasks` at each reset. Its missions name only held-out pairs, or none of them."""

    def __init__(
        self,
        tasks: str | Sequence[str] = TASKS,
        held_out: bool = False,
        order: str | None = None,
        second: str = "goto",
        num_dists: int | None = None,
        room_size: int = 8,
        **kwargs: Any,
    ) -> None:
        if not isinstance(tasks, Sequence) or not tasks:
            raise UsageError(f"tasks must name some of {', '.join(TASKS)}, not {tasks!r}.")
        self.tasks = [one_of("tasks", task, TASKS) for task in ([tasks] if isinstance(tasks, str) else tasks)]
        self.task = self.tasks[0]
        self.held_out = one_of("held_out", held_out, (False, True))
        self.order = one_of("order", order, (None, "then", "after"))
        self.second = one_of("second", second, ("goto", "pickup"))
        self.num_dists = None if num_dists is None else whole_number("num_dists", num_dists, least=2)
        super().__init__(room_size=room_size, num_rows=1, num_cols=1, **kwargs)

    def _gen_grid(self, width: int, height: int) -> None:
        # Drawn before minigrid's loop of redraws, where tasks that are often rejected would become rare.
        self.task = self._rand_elem(self.tasks)
        self.num_cols = 2 if self.task == "unlock" else 1
        self.width = (self.room_size - 1) * self.num_cols + 1
        super()._gen_grid(self.width, height)

    def gen_mission(self) -> None:
        count = self.num_dists or _OBJECTS[self.task]
        self.instrs = self._locked_room(count) if self.task == "unlock" else self._one_room(count)
        self.check_objs_reachable()

    def _info(self, observation: dict[str, Any]) -> dict[str, Any]:
        return super()._info(observation) | {"task": self.task}

    def _one_room(self, count: int) -> Instr:
        self.place_agent()
        placed = self.add_distractors(num_distractors=count, all_unique=False)
        pairs = [(thing.color, thing.type) for thing in placed]
        first = self._rand_elem(pairs)
        if self.task in ("goto", "pickup"):
            return self._simple(self.task, first)
        other = self._rand_elem(pairs)
        if self.task == "putnext":  # minigrid rejects objects that are alike or already adjacent.
            return PutNextInstr(self._name(first), self._name(other))
        while other == first and pairs.count(first) < 2:
            other = self._rand_elem(pairs)
        earlier, later = self._simple("pickup", first), self._simple(self.second, other)
        order = self.order or self._rand_elem(["then", "after"])
        return BeforeInstr(earlier, later) if order == "then" else AfterInstr(later, earlier)

    def _locked_room(self, count: int) -> Instr:
        colour = self._rand_elem(c for c in COLOR_NAMES if ((c, "door") in HELD_OUT) == self.held_out)
        start = self._rand_int(0, 2)
        self.add_door(1 - start, 0, color=colour, locked=True)
        self.add_object(start, 0, "key", colour)
        self.add_distractors(start, 0, num_distractors=count, all_unique=False)
        self.place_agent(start, 0)
        return OpenInstr(ObjDesc("door", colour if self.held_out or self._rand_bool() else None))

    def _simple(self, task: str, pair: tuple[str, str]) -> Instr:
        return GoToInstr(self._name(pair)) if task == "goto" else PickupInstr(self._name(pair))

    def _name(self, pair: tuple[str, str]) -> ObjDesc:
        if (pair in HELD_OUT) != self.held_out:
            raise RejectSampling(f"this level's missions never name {pair}")
        colour, kind = pair
        return ObjDesc(kind, colour)


def register_levels() -> None:
    levels: dict[str, tuple[str, dict[str, Any]]] = {
        "MixedTrainLocal": ("Mixed", {}),
        "MixedTrainLocalFrench": ("Mixed", {"language": "fr"}),
        "MixedTestLocal": ("Mixed", {"held_out": True}),
        "PickUpSeqGoToLocal": ("Mixed", {"tasks": "sequence"}),
        "PickUpThenGoToLocal": ("Mixed", {"tasks": "sequence", "order": "then"}),
        "GoToAfterPickUpLocal": ("Mixed", {"tasks": "sequence", "order": "after"}),
        "PickUpSeqPickUpLocal": ("Mixed", {"tasks": "sequence", "second": "pickup"}),
        "GoToLocalS8N16": ("DescribedGoToLocal", {"num_dists": 16}),
        "GoToFrench": ("DescribedGoToLocal", {"language": "fr"}),
    }
    for name, (level, kwargs) in levels.items():
        gym.register(f"BabyAI-{name}-v0", f"{__name__}:{level}", kwargs=kwargs)
