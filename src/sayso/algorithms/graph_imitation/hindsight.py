"""Hindsight from reward alone: what the wins of a goal look like, and where other episodes looked the same.

"Put the red ball next to the blue key" has the *form* "put {} next to {}" and two *names*: the phrases that
observations use too. Its win ends with the action "drop" and the clauses "{} 1 forward" and "{} 2 forward".
That is a *rule*. Any step that fits the rule with other names would have won the goal with those names.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, product
from typing import NamedTuple

from sayso.algorithms.graph_imitation.graph import Edge, Graph, Node, Walk
from sayso.policies.renderer import without_phrases

Names = tuple[str, ...]
Parts = tuple[str, ...]  # the text before, between and after the names

MOST_CANDIDATES = 64  # a win that more rules explain says too little about any of them
LEAST_SHARE = 0.25  # of the votes of a name's best clause. A clause with fewer was there by chance.
MOST_MISSES = 0.1  # levels in which a rule held without a win, for each win that it explains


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
        seen = {word for edge in self.edges for word in words_of(" ".join(self._clauses[edge.start]))}
        self.wording, self.form, self.names = parse_goal(walks[0].nodes[-2].goal or "", seen, omit)
        self._achieved: dict[Rule, dict[Names, list[Edge]]] = {}

    def goal_with(self, names: Names) -> str:
        """This level's goal, about other things."""
        return "".join(part + name for part, name in zip(self.wording, [*names, ""], strict=True))

    @cached_property
    def votes(self) -> Counter[Rule]:
        """The level's one vote, shared among the rules that explain its wins."""
        votes: Counter[Rule] = Counter()
        if not self.names or len(set(self.names)) < len(self.names):  # no clause would say which is meant
            return votes
        for win in self.wins:
            options = [list(_around(name, self._clauses[win.end])) for name in self.names]
            action = None if any(any(_around(name, [win.action])) for name in self.names) else win.action
            if (count := math.prod(map(len, options))) <= MOST_CANDIDATES:
                for clauses in product(*options):
                    votes[Rule(action, clauses)] += 1 / count / len(self.wins)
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
        return any(edge not in self.wins for edge in self.achieved(rule).get(self.names, ()))

    def _holds(self, rule: Rule, node: Node) -> list[Names]:
        options = [
            [
                clause[len(before) : len(clause) - len(after)]
                for clause in self._clauses[node]
                if clause.startswith(before) and clause.endswith(after)
            ]
            for before, after in rule.clauses
        ]
        return list(product(*options)) if math.prod(map(len, options)) <= MOST_CANDIDATES else []


def learn_rules(levels: Sequence[Level]) -> list[Rule]:
    """The rules that explain wins in these levels of one form, with no chance clause, and seldom fail."""
    votes: Counter[Rule] = Counter()
    for level in levels:
        votes.update(level.votes)
    by_name: list[Counter[tuple[str, str]]] = [Counter() for _ in levels[0].names]
    for rule, count in votes.items():
        for clauses, clause in zip(by_name, rule.clauses, strict=True):
            clauses[clause] += count
    least = [LEAST_SHARE * max(clauses.values(), default=0) for clauses in by_name]
    return [
        rule
        for rule, count in votes.items()
        if round(count, 6) >= 1
        and all(by_name[place][clause] >= least[place] for place, clause in enumerate(rule.clauses))
        and sum(level.refutes(rule) for level in levels) <= MOST_MISSES * count
    ]


def parse_goal(goal: str, seen: set[str], omit: Sequence[str]) -> tuple[Parts, Parts, Names]:
    """A goal's text around its names, the same without `omit`, and the names: runs of `seen` words."""
    marks = [0]
    for is_name, run in groupby(re.finditer(r"\w+|[^\w\s]", goal), lambda word: word[0] in seen):
        if is_name:
            words = list(run)
            marks += [words[0].start(), words[-1].end()]
    parts = [goal[start:end] for start, end in zip(marks, [*marks[1:], len(goal)], strict=True)]
    return tuple(parts[::2]), tuple(without_phrases(part, omit) for part in parts[::2]), tuple(parts[1::2])


def _around(name: str, clauses: Sequence[str]) -> Iterator[tuple[str, str]]:
    for clause in clauses:
        if found := re.search(rf"(?<!\w){re.escape(name)}(?!\w)", clause):
            yield clause[: found.start()], clause[found.end() :]


def clauses_of(observation: str, omit: Sequence[str]) -> list[str]:
    parts = re.split(r"[,.;](?:\s|$)|\n", without_phrases(observation, omit))
    return [clause for part in parts if (clause := part.strip())]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text)
