"""The remembered levels, sorted by the form of their goals, with what each form can be learned from."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import NamedTuple

from sayso.algorithms.graph_imitation.graph import Edge
from sayso.algorithms.graph_imitation.hindsight import Level, Names, learn_rules, parse_goal, words_of

RECENT_LEVELS = 400  # that hindsight searches, and that say which forms are lost
RECENT_WINS = 100  # of each form. Older ones are clumsier.
FEW_LEVELS = 8  # a smaller pool gets a smaller share of the draws, or it would be learned by heart
ENOUGH_LEVELS = 32  # in which a form's goals were achieved, to stop exploring for it
WON_WEIGHT = 0.1  # of a form for each level that its first episode won, where a lost one gives 1


class Achievement(NamedTuple):
    """The steps that achieved a goal in a level. Without a goal, they won the level."""

    level: Level
    last_steps: list[Edge]
    goal: str | None = None
    names: Names = ()


class Form:
    """Goals that differ only in their names."""

    def __init__(self, levels: Sequence[Level], recent: Sequence[Level], names: set[str] | None) -> None:
        """`levels` have goals of this form. Hindsight looks for others, with these `names`, in `recent`."""
        self.levels = levels
        self.wins = [Achievement(level, level.wins) for level in levels if level.wins][-RECENT_WINS:]
        self.rules = learn_rules(levels) if names else []
        self.relabelled = list(self._relabel(recent, names)) if names and self.rules else []
        self.first_tries = [level.walks[0].won for level in recent if level.form == levels[0].form]

    @property
    def is_mostly_lost(self) -> bool:
        return fmean(self.first_tries or [True]) < 0.5

    @cached_property
    def unknown(self) -> float:
        """From 1 for a form that was often played and never achieved, to 0 for one with enough lessons."""
        achieved = {each.level for each in self.wins + self.relabelled}
        return max(1 - len(achieved) / ENOUGH_LEVELS, 0.0) if len(self.levels) >= FEW_LEVELS else 0.0

    @cached_property
    def names(self) -> list[list[str]]:
        """For each place in the goal, the names that it was achieved with."""
        return [sorted(set(names)) for names in zip(*(each.names for each in self.relabelled), strict=True)]

    def _relabel(self, levels: Sequence[Level], known: set[str]) -> Iterator[Achievement]:
        endings = _Endings(known)
        for number, level in enumerate(levels):
            steps: dict[Names, list[Edge]] = defaultdict(list)
            for rule in self.rules:
                for phrases, edges in level.achieved(rule).items():
                    for names in product(*(endings[phrase] for phrase in phrases)):
                        steps[names] += edges
            wording = self.levels[number % len(self.levels)]
            for names, edges in steps.items():
                if len(set(names)) == len(names):
                    yield Achievement(level, edges, wording.goal_with(names), names)


class _Endings(dict[str, list[str]]):
    """The known names with which a phrase ends: a "locked red door" is a "red door" and a "door"."""

    def __init__(self, known: set[str]) -> None:
        self.known = known

    def __missing__(self, phrase: str) -> list[str]:
        words = phrase.split(" ")
        endings = (" ".join(words[start:]) for start in range(len(words)))
        return self.setdefault(phrase, [name for name in endings if name in self.known])


class Forms:
    """All that follows from the remembered levels, of which the last played come last."""

    def __init__(self, levels: dict[str, Level], omit: Sequence[str], hindsight: bool) -> None:
        self.levels, self.omit = levels, omit
        recent = list(levels.values())[-RECENT_LEVELS:]
        # Relabelled goals name only what real ones name, so that held-out names stay held out.
        names = {name for level in recent for name in level.names}
        self.vocabulary = set(words_of(" ".join(names)))
        self.actions = Counter(action for level in recent for action in level.walks[-1].actions)
        by_form: dict[tuple[str, ...], list[Level]] = {level.form: [] for level in recent}
        for level in levels.values():
            by_form.get(level.form, []).append(level)
        self.by_text = {
            text: Form(own, recent, names if hindsight else None) for text, own in by_form.items()
        }

    def parse(self, goal: str) -> tuple[Form | None, Names]:
        """A new goal's form, if that is known, and its names."""
        _, text, names = parse_goal(goal, self.vocabulary, self.omit)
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
        places = (
            (other, place)
            for other, each in self.practice(form)
            for place, name in enumerate(each.names)
            if name in each.level.names
        )
        return list(dict.fromkeys(places))

    def pools(self, explores: bool) -> Iterator[tuple[list[Achievement], float]]:
        """What there is to learn from, with weights. A form weighs more the more often it is lost."""
        for form in self.by_text.values():
            need = sum(WON_WEIGHT if won else 1.0 for won in form.first_tries)
            own = [pool for pool in (form.wins, form.relabelled) if pool]
            shares = [(pool, need / len(own)) for pool in own]
            if explores and form.unknown:
                shares.append(([each for _, each in self.practice(form)], need * form.unknown / 2))
            yield from ((pool, share * min(len(pool) / FEW_LEVELS, 1)) for pool, share in shares if pool)
