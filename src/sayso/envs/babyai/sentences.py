"""BabyAI's words: sentences for what the agent sees, the names of its actions, and GLAM's replacements."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

from sayso.errors import UsageError, one_of

LANGUAGES = ("en", "fr")
WORDINGS = ("original", "corrected")

FRENCH = {
    **{"forward": "devant", "left": "à gauche", "right": "à droite"},
    **{"door": "porte", "key": "clef", "ball": "balle", "box": "boîte"},
    **{"floor": "sol", "goal": "but", "lava": "lave"},
    **{"red": "rouge", "green": "verte", "blue": "bleue"},
    **{"purple": "violette", "yellow": "jaune", "grey": "grise"},
    **{"open": "ouverte", "closed": "fermée", "locked": "fermée à clef"},
}
_MASCULINE_TYPES = ("floor", "goal")
_MASCULINE_COLOURS = {"green": "vert", "blue": "bleu", "purple": "violet", "grey": "gris"}
_DOOR_STATES = ("open", "closed", "locked")
_NOTHING = ("unseen", "empty")


def describe(env: Any, language: str = "en", wording: str = "original") -> list[str]:
    """What the agent of a minigrid environment carries and sees, as BabyAI-Text's sentences."""
    level = env.unwrapped
    return get_describer(language, wording).describe(level.gen_obs()["image"], level.carrying)


@dataclass(frozen=True)
class English:
    """Describes a view of the grid in English. A subclass changes the words, not what is described."""

    corrected: bool  # False keeps the original's faults of grammar

    def describe(self, image: Any, carrying: Any) -> list[str]:
        """A sentence for what the agent carries, for each wall in line with it, and for each object.

        `image[x][y]` is (type, colour, state). The agent faces y=0 from the middle of the last row.
        """
        cells = image.tolist()
        kinds = [[IDX_TO_OBJECT[cell[0]] for cell in column] for column in cells]
        middle, last = len(cells) // 2, len(cells) - 1
        sentences = [self.carrying(carrying.color, carrying.type)] if carrying else []
        lines_of_sight = {
            "forward": kinds[middle][:last][::-1],
            "left": [column[last] for column in kinds[:middle][::-1]],
            "right": [column[last] for column in kinds[middle + 1 :]],
        }
        for direction, line in lines_of_sight.items():
            things = [(steps, kind) for steps, kind in enumerate(line, 1) if kind not in _NOTHING]
            if things and things[0][1] == "wall":
                sentences.append(self.wall(self.offset(things[0][0], direction)))
        for x, column in enumerate(cells):
            for y, (_, colour, state) in enumerate(column):
                if kinds[x][y] not in (*_NOTHING, "wall") and (x, y) != (middle, last):
                    door = _DOOR_STATES[state] if kinds[x][y] == "door" else None
                    offsets = [(abs(x - middle), "left" if x < middle else "right"), (last - y, "forward")]
                    place = [self.offset(steps, direction) for steps, direction in offsets if steps]
                    sentences.append(self.thing(IDX_TO_COLOR[colour], kinds[x][y], door, place))
        return sentences

    def carrying(self, colour: str, kind: str) -> str:
        return f"You carry a {colour} {kind}"

    def wall(self, offset: str) -> str:
        return f"You see a wall {offset}"

    def thing(self, colour: str, kind: str, state: str | None, offsets: list[str]) -> str:
        article = "an" if self.corrected and state == "open" else "a"
        return " ".join(filter(None, ["You see", article, state, colour, kind, " and ".join(offsets)]))

    def offset(self, steps: int, direction: str) -> str:
        return f"{steps} {'step' if steps == 1 else 'steps'} {direction}"

    def goal(self, mission: str) -> str:
        return mission


class French(English):
    def carrying(self, colour: str, kind: str) -> str:
        return f"Tu portes {self._noun(colour, kind) if self.corrected else f'une {kind} {colour}'}"

    def wall(self, offset: str) -> str:
        return f"Tu vois un mur à {offset}"

    def thing(self, colour: str, kind: str, state: str | None, offsets: list[str]) -> str:
        words = ["Tu vois", self._noun(colour, kind), state and FRENCH[state], " et ".join(offsets)]
        return " ".join(filter(None, words))

    def offset(self, steps: int, direction: str) -> str:
        return f"{steps} pas {FRENCH[direction]}"

    def goal(self, mission: str) -> str:
        """Only missions of the form "go to the red ball" have a translation."""
        parts = re.fullmatch(r"go to (the|a) (\w+) (\w+)", mission)
        if not parts or parts[2] not in FRENCH or parts[3] not in FRENCH:
            return mission
        indefinite = parts[1] == "a" if self.corrected else "a" in mission
        return f"aller à {'une' if indefinite else 'la'} {FRENCH[parts[3]]} {FRENCH[parts[2]]}"

    def _noun(self, colour: str, kind: str) -> str:
        if self.corrected and kind in _MASCULINE_TYPES:
            return f"un {FRENCH[kind]} {_MASCULINE_COLOURS.get(colour, FRENCH[colour])}"
        return f"une {FRENCH[kind]} {FRENCH[colour]}"


def get_describer(language: str, wording: str) -> English:
    corrected = one_of("wording", wording, WORDINGS) == "corrected"
    return French(corrected) if one_of("language", language, LANGUAGES) == "fr" else English(corrected)


# The last three actions do nothing: they are GLAM's distractors.
_ACTIONS = {
    "en": "turn left, turn right, go forward, pick up, drop, toggle, sleep, do nothing, think",
    "fr": "tourner à gauche, tourner à droite, aller tout droit, attraper, lâcher, basculer, "
    "dormir, ne rien faire, penser",
}
_SYNONYMS = {
    "synonyms": "rotate left, rotate right, move ahead, take, release, switch",
    "second-synonyms": "shift left, shift right, go ahead, take, release, turn",
}

# Each word's replacements: unseen in English, unseen in French, invented.
_NOUNS = {
    "key": ("chair", "chaise", "dax"),
    "ball": ("table", "table", "xolo"),
    "box": ("car", "voiture", "afze"),
}
_ADJECTIVES = {
    "red": ("vermilion", "vermilion", "faze"),
    "green": ("jade", "jade", "jatu"),
    "blue": ("cyan", "cyan", "croh"),
    "purple": ("violet", "mauve", "vurst"),
    "yellow": ("golden", "dorée", "gakul"),
    "grey": ("silver", "argente", "sil"),
}
_WORD_SETS = {
    origin + suffix: table
    for origin in ("unseen", "invented")
    for suffix, table in [("-nouns", _NOUNS), ("-adjectives", _ADJECTIVES), ("", _NOUNS | _ADJECTIVES)]
}


def action_names(actions: int | str | Sequence[str], language: str) -> tuple[str, ...]:
    """The names that the `actions` option stands for. A name's position decides its effect."""
    if isinstance(actions, Sequence) and not isinstance(actions, str):
        named = all(isinstance(name, str) and name.strip() for name in actions)
        if not actions or not named or len(set(actions)) < len(actions):
            raise UsageError(f"actions must list names that all differ, not {actions!r}.")
        return tuple(actions)
    one_of("actions, if not a list of names,", actions, (3, 6, 9, *_SYNONYMS))
    if not isinstance(actions, str):
        return tuple(_ACTIONS[language].split(", ")[: int(actions)])
    if language != "en":
        raise UsageError(f"actions={actions!r} exists only in English. List your own names instead.")
    return tuple(_SYNONYMS[actions].split(", "))


@dataclass(frozen=True)
class Replacer:
    """Replaces nouns and adjectives in a text."""

    changes: dict[str, str]
    whole_words: bool  # The original replaces substrings, and so the "verte" in "ouverte".

    def __call__(self, text: str) -> str:
        if not self.changes:
            return text
        pattern = "|".join(self.changes)
        if self.whole_words:
            pattern = rf"(?<!fermée à )\b(?:{pattern})\b"
        return re.sub(pattern, lambda found: self.changes[found[0]], text)


def word_replacer(words: str | None, language: str, corrected: bool) -> Replacer:
    one_of("words", words, (None, *_WORD_SETS))
    if words is None:
        return Replacer({}, corrected)
    french = language == "fr"
    column = 2 if words.startswith("invented") else int(french)
    changes = {FRENCH[word] if french else word: row[column] for word, row in _WORD_SETS[words].items()}
    if corrected and changes.get("grise") == "argente":
        changes["grise"] = "argent"
    return Replacer(changes, corrected)
