"""From the agent's view of the grid to sentences, in English or French."""

import re
from dataclasses import dataclass
from typing import Any

from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

from sayso.errors import one_of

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
    return get_speaker(language, wording).describe(level.gen_obs()["image"], level.carrying)


@dataclass(frozen=True)
class English:
    corrected: bool  # False keeps the original's faults of grammar

    def describe(self, image: Any, carrying: Any) -> list[str]:
        """`image[x][y]` is (type, colour, state). The agent faces y=0 from the middle of the last row."""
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
                sentences.append(self.wall(self.leg(things[0][0], direction)))
        for x, column in enumerate(cells):
            for y, (_, colour, state) in enumerate(column):
                if kinds[x][y] not in (*_NOTHING, "wall") and (x, y) != (middle, last):
                    door = _DOOR_STATES[state] if kinds[x][y] == "door" else None
                    legs = [(abs(x - middle), "left" if x < middle else "right"), (last - y, "forward")]
                    place = [self.leg(steps, direction) for steps, direction in legs if steps]
                    sentences.append(self.thing(IDX_TO_COLOR[colour], kinds[x][y], door, place))
        return sentences

    def carrying(self, colour: str, kind: str) -> str:
        return f"You carry a {colour} {kind}"

    def wall(self, leg: str) -> str:
        return f"You see a wall {leg}"

    def thing(self, colour: str, kind: str, state: str | None, legs: list[str]) -> str:
        article = "an" if self.corrected and state == "open" else "a"
        return " ".join(filter(None, ["You see", article, state, colour, kind, " and ".join(legs)]))

    def leg(self, steps: int, direction: str) -> str:
        return f"{steps} {'step' if steps == 1 else 'steps'} {direction}"

    def goal(self, mission: str) -> str:
        return mission


class French(English):
    def carrying(self, colour: str, kind: str) -> str:
        return f"Tu portes {self._noun(colour, kind) if self.corrected else f'une {kind} {colour}'}"

    def wall(self, leg: str) -> str:
        return f"Tu vois un mur à {leg}"

    def thing(self, colour: str, kind: str, state: str | None, legs: list[str]) -> str:
        words = ["Tu vois", self._noun(colour, kind), state and FRENCH[state], " et ".join(legs)]
        return " ".join(filter(None, words))

    def leg(self, steps: int, direction: str) -> str:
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


def get_speaker(language: str, wording: str) -> English:
    corrected = one_of("wording", wording, WORDINGS) == "corrected"
    return French(corrected) if one_of("language", language, LANGUAGES) == "fr" else English(corrected)
