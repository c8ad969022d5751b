"""Keeping evaluation's problems apart from training's, where a library generates them from a number."""

import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from sayso.envs.contract import EVALUATION_SEEDS, VALIDATION_SEEDS, problem_key
from sayso.errors import SaysoError, UsageError, suggest

DRAWS = 100  # in search of a problem of the right use
_FAILURES = 10  # in a row, after which a generator counts as broken
_ALIKE = 20  # problems with one text, after which a search expects no other
# Stored runs were trained on these shares, so they must never change.
_USES = (*["training"] * 7, "test", "test", "validation")


class Draw(NamedTuple):
    number: int  # from which the library generates the problem
    digest: str  # of its text
    use: str | None  # None where nothing is held out

    @property
    def held_out(self) -> bool:
        return self.use in ("test", "validation")

    def fits(self, text: str) -> bool:
        """Whether a problem with this text may serve the same use."""
        return self.use in (None, _use(digest_of(text)))


class Split:
    """Gives each seed a problem. A hash of its text alone says whether a problem is for training.

    `text` gives the text of the problem that a number generates. Where there are too few texts to
    spare any, nothing is held out. With `keeps_seeds`, the first number to be tried is the seed itself.
    """

    def __init__(self, text: Callable[[int], str], keeps_seeds: bool = False) -> None:
        self._text, self._keeps_seeds = text, keeps_seeds
        self._search = functools.lru_cache(maxsize=4096)(self._find)  # a group's episodes share a seed

    @functools.cached_property
    def holds_out(self) -> bool:
        return bool(self._search("training", 0) and self._search("test", 0))

    def draw(self, seed: int) -> Draw:
        if not self.holds_out:
            return Draw(*self._search(None, seed) or (0, ""), None)
        use = "training" if seed < EVALUATION_SEEDS else "test" if seed < VALIDATION_SEEDS else "validation"
        if use == "validation" and not self._search(use, 0):
            use = "training"  # the best checkpoint is never chosen on test problems
        return Draw(*self._search(use, seed) or self._search(use, 0) or (0, ""), use)

    def first(self) -> int:
        """A number from which the library does generate a problem."""
        return (self._search(None, 0) or (0,))[0]

    def _find(self, use: str | None, seed: int) -> tuple[int, str] | None:
        """The first of a seed's numbers whose problem has this use, with the problem's digest."""
        drawn = map(random.Random(seed).getrandbits, [31] * DRAWS)
        failures, digests = 0, []
        for number in itertools.chain([seed] * self._keeps_seeds, drawn):
            try:
                digest, failures = digest_of(self._text(number)), 0
            except Exception as error:  # some generators give up on a number now and then
                if isinstance(error, SaysoError) or (failures := failures + 1) == _FAILURES:
                    raise
                continue
            if use in (None, _use(digest)):
                return number, digest
            digests.append(digest)
            if digests == [digest] * _ALIKE:
                break
        return None


def digest_of(text: str) -> str:
    return hashlib.sha256(problem_key(text).encode(errors="replace")).hexdigest()[:16]


def _use(digest: str) -> str:
    return _USES[int(digest, 16) % len(_USES)]


def check_settings(name: str, settings: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a setting that a library's task or game does not have."""
    for key in settings:
        if key not in known:
            hint = suggest(key, known) or f" Its settings: {', '.join(known) or 'none'}."
            raise UsageError(f"env.kwargs has {key!r}, which {name} does not take.{hint}")
