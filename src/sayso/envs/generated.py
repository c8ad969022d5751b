"""Keeping evaluation's problems apart from training's, where a library generates them from a number."""

import functools
import hashlib
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from sayso.envs.contract import EVALUATION_SEEDS, VALIDATION_SEEDS, problem_key
from sayso.errors import SaysoError, UsageError, suggest

DRAWS = 100  # in search of a problem of the right use
_FAILURES = 10  # in a row, after which a generator counts as broken
# Stored runs were trained on these shares, so they must never change.
_USES = (*["training"] * 7, "test", "test", "validation")


class Draw(NamedTuple):
    number: int  # from which the library generates the problem
    digest: str  # of its text
    held_out: bool


class Split:
    """Gives each seed a problem. A hash of its text alone says whether a problem is for training.

    `text` gives the text of the problem that a number generates. Where there are too few texts to
    spare any, nothing is held out.
    """

    def __init__(self, text: Callable[[int], str]) -> None:
        self._text = text
        self._search = functools.lru_cache(maxsize=4096)(self._find)  # a group's episodes share a seed

    @functools.cached_property
    def holds_out(self) -> bool:
        return bool(self._search("training", 0) and self._search("test", 0))

    def draw(self, seed: int) -> Draw:
        use = "training" if seed < EVALUATION_SEEDS else "test" if seed < VALIDATION_SEEDS else "validation"
        if use == "validation" and not self._search(use, 0):
            use = "training"  # the best checkpoint is never chosen on test problems
        wanted = use if self.holds_out else None
        number, digest = self._search(wanted, seed) or self._search(wanted, 0) or (0, "")
        return Draw(number, digest, wanted in ("test", "validation"))

    def first(self) -> int:
        """A number from which the library does generate a problem."""
        return (self._search(None, 0) or (0,))[0]

    def _find(self, use: str | None, seed: int) -> tuple[int, str] | None:
        """The first of a seed's numbers whose problem has this use, with the problem's digest."""
        numbers, failures = random.Random(seed), 0
        for _ in range(DRAWS):
            try:
                text, failures = self._text(number := numbers.getrandbits(31)), 0
            except Exception as error:  # some generators give up on a number now and then
                if isinstance(error, SaysoError) or (failures := failures + 1) == _FAILURES:
                    raise
                continue
            digest = hashlib.sha256(problem_key(text).encode(errors="replace")).hexdigest()[:16]
            if use in (None, _USES[int(digest, 16) % len(_USES)]):
                return number, digest
        return None


def check_settings(name: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a setting that a library's task or game does not have."""
    for key in settings:
        if key not in known:
            hint = suggest(key, known) or f" Its settings: {', '.join(known) or 'none'}."
            raise UsageError(f"env.kwargs has {key!r}, which {name} does not take.{hint}")
