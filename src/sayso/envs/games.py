"""Two small games, for a first run and for tests: one of chosen actions, one of written ones."""

import re
from typing import Any

from sayso.envs.contract import TextEnv, Transition
from sayso.errors import one_of, whole_number

# Each names its colour once, and they differ in length.
_DOORS = {"red": "red", "green": "green door", "blue": "the blue door", "yellow": "open the yellow door"}


class NamedDoor(TextEnv):
    """Each room names one of its doors. A wrong door ends the episode, and the last right one pays 1."""

    success_means = "the agent opens the named door of every room"

    def __init__(self, doors: int = 3, rooms: int = 1) -> None:
        self._doors = whole_number("doors", doors, least=2, most=len(_DOORS))
        self._rooms = whole_number("rooms", rooms, least=1)
        self._rooms_left = 0
        self._named = ""
        self._offered: list[str] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._rooms_left = self._rooms
        observation, info = self._enter_room()
        return observation, info | {"problem_id": seed}  # Rooms that look alike are separate draws.

    def step(self, action: str) -> Transition:
        if one_of("the action", action, self._offered) != self.expert_action():
            return "The door is locked.", 0.0, True, False, {"success": False}
        self._rooms_left -= 1
        if not self._rooms_left:
            return "You are outside.", 1.0, True, False, {"success": True}
        observation, info = self._enter_room()
        return observation, 0.0, False, False, info

    def expert_action(self) -> str:
        return _DOORS[self._named]

    def _enter_room(self) -> tuple[str, dict[str, Any]]:
        colours = self.np_random.permutation(list(_DOORS))[: self._doors].tolist()
        self._named = colours[self.np_random.integers(self._doors)]
        self._offered = [_DOORS[colour] for colour in colours]
        return f"You see {self._named}", {"goal": "open the door", "actions": list(self._offered)}


class GuessNumber(TextEnv):
    """The agent writes guesses, and reads which numbers are still possible. A reply's first number counts."""

    success_means = "the agent guesses the number within its turns"

    def __init__(self, size: int = 7, turns: int | None = None) -> None:
        self._size = whole_number("size", size, least=2, most=10**9)
        # By default, just the turns that halving the range needs.
        self._turns = size.bit_length() if turns is None else whole_number("turns", turns, least=1)
        self._secret = self._low = self._high = self._turns_left = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self._secret = int(self.np_random.integers(1, self._size + 1))
        self._low, self._high, self._turns_left = 1, self._size, self._turns
        return self._hint(), {"goal": "guess my number"}

    def step(self, action: str) -> Transition:
        self._turns_left -= 1
        number = re.search("[0-9]{1,12}", action)
        guess = int(number[0]) if number else None
        if guess == self._secret:
            return "Right.", 1.0, True, False, {"success": True}
        if guess is not None and guess < self._secret:
            self._low = max(self._low, guess + 1)
        elif guess is not None:
            self._high = min(self._high, guess - 1)
        if not self._turns_left:
            return f"It was {self._secret}.", 0.0, True, False, {"success": False}
        return self._hint(), 0.0, False, False, {}

    def expert_action(self) -> str:
        return str((self._low + self._high) // 2)

    def _hint(self) -> str:
        return f"It is from {self._low} to {self._high}."
