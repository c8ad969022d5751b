"""The remembered levels, sorted by the form of their goals, with what each form can be learned from."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from statistics import fmean

from sayso.algorithms.graph_imitation.graph import Edge
from sayso.algorithms.graph_imitation.hindsight import (
    Level,
    Names,
    Parts,
    Rule,
    learn_rules,
    parse_goal,
    readings,
    words_of,
)

RECENT_LEVELS = 400  # that hindsight searches, and that say which forms are lost
MOST_SEARCHES = 20 * RECENT_LEVELS  # of a level for a form's goals. More forms search fewer levels each.
RECENT_WINS = 100  # of each form. Older ones are clumsier.
FULL_POOL = 400  # achievements. Fewer get a smaller share of the draws, or they would be learned by heart.
FEW_LEVELS = 8  # of a form, that are played before any is explored
ENOUGH_LEVELS = 32  # in which a form's goals were achieved, to stop exploring for it
WON_WEIGHT = 0.1  # of a form for each level that its first episode won, where a lost one gives 1


@dataclass(eq=False)
class Achievement:
    """The steps that achieved a goal in a level. Without a goal, they won the level."""

    level: Level
    last_steps: list[Edge]
    goal: str | None = None
    names: Names = ()


class KnownNames:
    """The names of real goals. Relabelled goals use no others, so that held-out names stay held out."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self.names = {name for level in levels for name in level.names}
        self.words = set(words_of(" ".join(self.names)))
        self._lengths = sorted(set(map(len, self.names)), reverse=True)
        self._endings: dict[str, list[str]] = {}

    def ending(self, phrase: str) -> list[str]:
        """Those with which a phrase ends: a "locked red door" is a "red door" and a "door"."""
        if phrase not in self._endings:
            ends = (phrase[-length:] for length in self._lengths if length <= len(phrase))
            whole = (end for end in ends if f" {phrase}".endswith(f" {end}"))
            self._endings[phrase] = [end for end in whole if end in self.names]
        return self._endings[phrase]


@dataclass(eq=False)
class Form:
    """Goals that differ only in their names."""

    levels: Sequence[Level]  # whose real goals have this form
    first_tries: Sequence[bool]  # whether each recent one was won in its first episode
    rules: Sequence[Rule]
    relabelled: list[Achievement]  # the goals of this form that hindsight has found, in levels of any form

    @cached_property
    def wins(self) -> list[Achievement]:
        won = [level for level in self.levels if level.wins]
        return [Achievement(level, level.wins) for level in won[-RECENT_WINS:]]

    @property
    def is_mostly_lost(self) -> bool:
        return fmean(self.first_tries) < 0.5

    @cached_property
    def unknown(self) -> float:
        """From 1 for a form that was often played and never achieved, to 0 for one with enough lessons."""
        achieved = {each.level for each in self.wins + self.relabelled}
        return max(1 - len(achieved) / ENOUGH_LEVELS, 0.0) if len(self.levels) >= FEW_LEVELS else 0.0

    @cached_property
    def names(self) -> list[list[str]]:
        """For each place in the goal, the names that it was achieved with."""
        return [sorted(set(names)) for names in zip(*(each.names for each in self.relabelled), strict=True)]


class Forms:
    """All that follows from the remembered levels, of which the last played come last."""

    def __init__(self, levels: dict[str, Level], omit: Sequence[str], hindsight: bool) -> None:
        self.levels, self.omit = levels, omit
        recent = list(levels.values())[-RECENT_LEVELS:]
        self.known = KnownNames(recent)
        self.actions = Counter(action for level in recent for action in level.walks[-1].actions)
        by_form, recent_by_form = _by_form(levels.values()), _by_form(recent)
        rules = {text: learn_rules(by_form[text]) if hindsight else [] for text in recent_by_form}
        searching = sum(1 for own in rules.values() if own)
        searched = recent[-(MOST_SEARCHES // max(searching, 1)) :]
        self.by_text = {
            text: Form(
                by_form[text],
                first_tries=[level.walks[0].won for level in own],
                rules=rules[text],
                relabelled=list(self._relabel(searched, rules[text], wordings=by_form[text])),
            )
            for text, own in recent_by_form.items()
        }
        self._practised: dict[Form, list[tuple[Form, int]]] = {}

    def _relabel(
        self, levels: Sequence[Level], rules: Sequence[Rule], wordings: Sequence[Level]
    ) -> Iterator[Achievement]:
        """The goals that the levels achieved by a form's rules, worded as its real goals are, by turns."""
        for level, wording in zip(levels if rules else (), cycle(wordings)):
            steps: dict[Names, list[Edge]] = defaultdict(list)
            for rule in rules:
                for phrases, edges in level.achieved(rule).items():
                    for names in readings([self.known.ending(phrase) for phrase in phrases]):
                        steps[names] += edges
            for names, edges in steps.items():
                if len(set(names)) == len(names):
                    yield Achievement(level, edges, wording.goal_with(names), names)

    def parse(self, goal: str) -> tuple[Form | None, Names]:
        """A new goal's form, if that is known, and its names."""
        _, text, names = parse_goal(goal, self.known.words, self.omit)
        return self.by_text.get(text), names

    def practice(self, form: Form) -> Iterator[tuple[Form, Achievement]]:
        """Goals of other forms that were achieved in this form's levels, about a name of the real goal."""
        text = form.levels[0].form
        for other in self.by_text.values():
            for each in other.relabelled if other is not form else ():
                if each.level.form == text and set(each.names) & set(each.level.names):
                    yield other, each

    def practised(self, form: Form) -> list[tuple[Form, int]]:
        """The forms of `practice`, each with the places that a name of the real goal had."""
        if form not in self._practised:
            places = (
                (other, place)
                for other, each in self.practice(form)
                for place, name in enumerate(each.names)
                if name in each.level.names
            )
            self._practised[form] = list(dict.fromkeys(places))
        return self._practised[form]

    def pools(self, explores: bool) -> Iterator[tuple[list[Achievement], float]]:
        """What there is to learn from, with weights. A form weighs more the more often it is lost."""
        for form in self.by_text.values():
            need = sum(WON_WEIGHT if won else 1.0 for won in form.first_tries)
            shares = [(form.wins, need), (form.relabelled, need)]
            if explores and form.unknown:  # exploring needs the goals that it will imagine
                shares.append(([each for _, each in self.practice(form)], need * form.unknown / 2))
            for pool, share in shares:
                if pool:
                    yield pool, share * math.sqrt(min(len(pool) / FULL_POOL, 1))


def _by_form(levels: Iterable[Level]) -> dict[Parts, list[Level]]:
    found = defaultdict(list)
    for level in levels:
        found[level.form].append(level)
    return found
