"""The action names and the replaced words of GLAM's ablations and generalisation tests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sayso.envs.babyai.sentences import FRENCH
from sayso.errors import UsageError, one_of

# The last three are useless on purpose.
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
