"""Hindsight from reward alone: what the wins of a goal look like, and where other episodes looked the same.

"Put the red ball next to the blue key" has the *form* "put {} next to {}" and two *names*: the phrases that
observations use too. Its win ends with the action "drop" and the clauses "{} 1 forward" and "{} 2 forward".
That is a *rule*. Any step that fits the rule with other names would have won the goal with those names.
"""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, product
from typing import NamedTuple, TypeVar

from sayso.algorithms.graph_imitation.graph import Edge, Graph, Node, Walk
from sayso.policies.renderer import without_phrases

T = TypeVar("T")
Names = tuple[str, ...]
Parts = tuple[str, ...]  # the text before, between and after the names

MOST_READINGS = 64  # a step that can be read in more ways says too little about any of them
MOST_RULES = 64  # of one form. A score or a time beside a name would give each win a rule of its own.
LEAST_SHARE = 0.25  # of the votes of a name's best clause. A clause with fewer was there by chance.
FAIR_GUESS = 0.25  # the fewest votes that will do for a form's best rule
MOST_MISSES = 0.1  # levels in which a rule held without a win, for each win that it explains

# Python's \w lacks the vowel signs of Hindi and other scripts, and would split their words.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x2000)) if unicodedata.category(mark)[0] == "M")
_LETTER = rf"[\w{_MARKS}]"
_WORD = re.compile(rf"{_LETTER}+")
_WORD_OR_SIGN = re.compile(rf"{_LETTER}+|\S")
# Latin, Arabic and Indic stops come before a space. Chinese and Japanese ones need none.
_CLAUSE_END = re.compile(r"[,.;\u060c\u061b\u0964](?:\s|$)|[\n\u3001\u3002\uff0c\uff1b]")


class Rule(NamedTuple):
    """A last action and, for each name, the text before and after it in a clause that follows."""

    action: str | None  # None stands for any, where the action that won had a name in it
    clauses: tuple[tuple[str, str], ...]

    def clauses_with(self, names: Names) -> list[str]:
        return [before + name + after for (before, after), name in zip(self.clauses, names, strict=True)]


class Level(Graph):
    """A level's graph, with its goal and the other goals that its steps achieved."""

    def __init__(self, walks: Sequence[Walk], omit: Sequence[str]) -> None:
        super().__init__(walks)
        nodes = dict.fromkeys(node for walk in walks for node in walk.nodes)
        self._clauses = {node: clauses_of(node.observation, omit) for node in nodes}
        starts = {edge.start for edge in self.edges}
        seen = {word for node in starts for word in words_of(" ".join(self._clauses[node]))}
        # A goal may change on the way. The level's is the one that was won, or else the last one played.
        self.goal = (self.wins or walks[0].edges[-1:])[0].start.goal
        self.wording, self.form, self.names = parse_goal(self.goal or "", seen, omit)
        self._achieved: dict[Rule, dict[Names, list[Edge]]] = {}

    def goal_with(self, names: Names) -> str:
        """This level's goal, about other things."""
        return "".join(part + name for part, name in zip(self.wording, [*names, ""], strict=True))

    @cached_property
    def votes(self) -> dict[Rule, float]:
        """The level's one vote, shared among the rules that explain its wins."""
        votes: dict[Rule, float] = defaultdict(float)
        if not self.names or len(set(self.names)) < len(self.names):  # no clause would say which is meant
            return votes
        wins = [win for win in self.wins if win.start.goal == self.goal]
        for win in wins:
            action = None if any(mentions(win.action, name) for name in self.names) else win.action
            found = readings([list(_around(name, self._clauses[win.end])) for name in self.names])
            for clauses in found:
                votes[Rule(action, clauses)] += 1 / len(found) / len(wins)
        return votes

    def achieved(self, rule: Rule) -> dict[Names, list[Edge]]:
        """The steps with which the rule came to hold, by the names that it held for."""
        if rule not in self._achieved:
            found = self._achieved[rule] = defaultdict(list)
            for edge in self.edges:
                if rule.action in (None, edge.action) and (after := self._holds(rule, edge.end)):
                    before = self._holds(rule, edge.start)
                    for names in after:
                        if names not in before:
                            found[names].append(edge)
        return self._achieved[rule]

    def refutes(self, rule: Rule) -> bool:
        """Whether the rule held for the level's own goal at a step that did not win."""
        held = {edge for edge in self.achieved(rule).get(self.names, ()) if edge.start.goal == self.goal}
        return not held.issubset(self.wins)

    def _holds(self, rule: Rule, node: Node) -> list[Names]:
        """The phrases that stand in the node's clauses where the rule has names."""
        options = [
            [
                clause[len(before) : len(clause) - len(after)]
                for clause in self._clauses[node]
                if clause.startswith(before) and clause.endswith(after)
            ]
            for before, after in rule.clauses
        ]
        return readings(options)


def learn_rules(levels: Sequence[Level]) -> list[Rule]:
    """The rules that explain wins in these levels of one form, with no chance clause, and seldom fail."""
    votes: dict[Rule, float] = defaultdict(float)
    for level in levels:
        for rule, count in level.votes.items():
            votes[rule] += count
    likely = _without_chance(votes, places=len(levels[0].names))
    best = set(sorted(likely, key=lambda rule: -likely[rule])[:MOST_RULES])
    return [
        rule
        for rule, count in likely.items()
        if rule in best and sum(level.refutes(rule) for level in levels) <= MOST_MISSES * count
    ]


def _without_chance(votes: dict[Rule, float], places: int) -> dict[Rule, float]:
    """The rules with a whole vote, or else the best ones, if no clause is rare beside its name's others."""
    by_name: list[dict[tuple[str, str], float]] = [defaultdict(float) for _ in range(places)]
    for rule, count in votes.items():
        for clauses, clause in zip(by_name, rule.clauses, strict=True):
            clauses[clause] += count
    least = [LEAST_SHARE * max(clauses.values(), default=0) for clauses in by_name]

    def is_usual(rule: Rule) -> bool:
        return all(by_name[place][clause] >= least[place] for place, clause in enumerate(rule.clauses))

    # Without any rule a second win may never come, so a fair guess is worth its wrong lessons.
    enough = min(max([FAIR_GUESS, *votes.values()]), 1)
    return {rule: count for rule, count in votes.items() if count > enough - 1e-6 and is_usual(rule)}


def readings(options: Sequence[Sequence[T]]) -> list[tuple[T, ...]]:
    """Every way to take one option for each name, or none if there are too many."""
    return list(product(*options)) if math.prod(map(len, options)) <= MOST_READINGS else []


def parse_goal(goal: str, seen: set[str], omit: Sequence[str]) -> tuple[Parts, Parts, Names]:
    """A goal's text around its names, the same without `omit`, and the names: runs of `seen` words."""
    marks = [0]
    for is_name, run in groupby(_WORD_OR_SIGN.finditer(goal), lambda word: word[0] in seen):
        if is_name:
            words = list(run)
            marks += [words[0].start(), words[-1].end()]
    parts = [goal[start:end] for start, end in zip(marks, [*marks[1:], len(goal)], strict=True)]
    return tuple(parts[::2]), tuple(without_phrases(part, omit) for part in parts[::2]), tuple(parts[1::2])


def _around(name: str, clauses: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The text before and after the name, in each clause that has it as whole words."""
    for clause in clauses:
        start = clause.find(name)
        while start >= 0:
            before, after = clause[:start], clause[start + len(name) :]
            if not _WORD.search(before[-1:] + after[:1]):
                yield before, after
                break
            start = clause.find(name, start + 1)


def mentions(text: str, name: str) -> bool:
    return any(_around(name, [text]))


def clauses_of(observation: str, omit: Sequence[str]) -> list[str]:
    parts = _CLAUSE_END.split(without_phrases(observation, omit))
    return [clause for part in parts if (clause := part.strip())]


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)
