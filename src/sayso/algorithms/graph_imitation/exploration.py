"""Exploring with imagined goals, where the real one has been won too seldom to learn from.

A policy that cannot "open the door" yet may know how to "pick up the key, then go to the door". It pursues
such goals one after the other, and tries its rarest actions where each one ends.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sayso.algorithms.graph_imitation.forms import Forms
from sayso.algorithms.graph_imitation.graph import level_of
from sayso.algorithms.graph_imitation.hindsight import Names, clauses_of, mentions, words_of
from sayso.envs.contract import View
from sayso.policies.base import candidates_of
from sayso.policies.renderer import first_view
from sayso.rollouts.runner import OpenEpisode, RolloutRunner
from sayso.seeds import derive_seed
from sayso.types import Decision, History

PATIENCE = 24  # steps, after which an imagined goal is given up
PAUSE = 4  # steps with the real goal, where the episode has shown too little to imagine a new one
RECALLED_STEPS = 96  # an imagined goal names things that the episode showed in these last steps
SHARED_WORD = 4  # how much likelier a name becomes with each word that it shares with the real goal


@dataclass(frozen=True)
class Pursuit:
    """An imagined goal. Checkpoints store the fields by name."""

    goal: str | None = None  # None in a pause
    since: int = 0  # the step at which it was set
    ends: list[list[str]] = field(default_factory=list)  # each holds the clauses of a view that reaches it


class ExploringRunner(RolloutRunner):
    """Lets some episodes follow imagined goals, which only the policy's prompt shows."""

    def __init__(self, runner: RolloutRunner, forms: Forms) -> None:
        super().__init__(runner.policy, runner.envs, origin=runner.origin)
        self.forms = forms
        self.pursuits: dict[int, Pursuit] = {}  # by environment

    def act(self, episodes: Sequence[OpenEpisode]) -> list[Decision]:
        decisions: dict[int, Decision] = {}
        real, imagined = {}, {}
        for episode in episodes:
            pursuit = self._pursuit(episode)
            if pursuit is None or pursuit.goal is None:
                real[episode.index] = episode.history
                continue
            history = _with_goal(episode.history, pursuit)
            if self._is_reached(pursuit, episode.view):
                decisions[episode.index] = self.policy.record(history, self._rarest_untried(history))
            else:
                imagined[episode.index] = history
        for histories, greedy in ((real, False), (imagined, True)):
            if histories:
                decisions |= zip(histories, self.policy.act([*histories.values()], greedy), strict=True)
        return [replace(decisions[episode.index], version=self.policy.version) for episode in episodes]

    def _pursuit(self, episode: OpenEpisode) -> Pursuit | None:
        """What the episode pursues at its next step, or None if that is its real goal."""
        generator = random.Random(derive_seed(episode.history.seed, "imagine"))
        if not episode.steps and self._explores(episode, generator):
            self.pursuits[episode.index] = Pursuit()
        elif not episode.steps or episode.view.new_goal:
            self.pursuits.pop(episode.index, None)
        pursuit = self.pursuits.get(episode.index)
        if pursuit and self._is_over(pursuit, episode):
            new = self._imagine(episode, generator)
            pursuit = new if new and new.ends != pursuit.ends else Pursuit(since=len(episode.steps))
            self.pursuits[episode.index] = pursuit
        return pursuit

    def _explores(self, episode: OpenEpisode, generator: random.Random) -> bool:
        """Whether a new episode follows imagined goals. A level that has been won needs none."""
        form, _ = self.forms.parse(episode.view.goal or "")
        level = self.forms.levels.get(level_of(episode.view, episode.seed))
        return form is not None and not (level and level.wins) and generator.random() < form.unknown

    def _is_over(self, pursuit: Pursuit, episode: OpenEpisode) -> bool:
        """Whether it is yet to begin, has taken too long, or was reached and then left."""
        steps = episode.steps[pursuit.since :]
        if not steps or len(steps) >= (PATIENCE if pursuit.goal else PAUSE):
            return True
        last = steps[-1].view
        return self._is_reached(pursuit, last) and last.state != episode.view.state

    def _is_reached(self, pursuit: Pursuit, view: View) -> bool:
        clauses = [f" {clause}" for clause in clauses_of(view.observation, self.forms.omit)]
        return any(
            all(any(clause.endswith(f" {wanted}") for clause in clauses) for wanted in end)
            for end in pursuit.ends
        )

    def _rarest_untried(self, history: History) -> str:
        """Of the candidates that were tried least in this state, the one that recent levels took least."""
        here = history.view.state
        tried = Counter(step.decision.action for step in history.steps if step.view.state == here)
        return min(candidates_of(history.view), key=lambda each: (tried[each], self.forms.actions[each]))

    def _imagine(self, episode: OpenEpisode, generator: random.Random) -> Pursuit | None:
        """A goal of another form, about one of the real goal's names and others that the episode showed."""
        form, own = self.forms.parse(episode.view.goal or "")
        if form is None or not (practised := self.forms.practised(form)):
            return None
        views = [*(step.view for step in episode.steps[-RECALLED_STEPS:]), episode.view]
        shown = " ".join(clause for view in views for clause in clauses_of(view.observation, self.forms.omit))
        plans, weights = [], []
        for other, place in practised:
            options = [[name for name in names if mentions(shown, name)] for names in other.names]
            options[place] = list(own)
            plans.append((other, options))
            weights.append(math.prod(map(len, options)))  # so that every possible goal is as likely
        if not any(weights):
            return None
        ((other, options),) = generator.choices(plans, weights)
        wanted = set(words_of(" ".join(own)))
        names: Names = ()
        for each in options:
            unused = [name for name in each if name not in names] or each
            odds = [SHARED_WORD ** len(wanted & {*words_of(name)}) for name in unused]
            names += tuple(generator.choices(unused, odds))
        ends = [rule.clauses_with(names) for rule in other.rules]
        return Pursuit(other.levels[-1].goal_with(names), len(episode.steps), ends)


def _with_goal(history: History, pursuit: Pursuit) -> History:
    """The steps since the goal was imagined, as if it were the real one."""

    def imagined(view: View) -> View:  # the first view's info has the system prompt
        return replace(view, goal=pursuit.goal, info={**first_view(history).info, "state_id": view.state})

    steps = [replace(step, view=imagined(step.view)) for step in history.steps[pursuit.since :]]
    return History(steps, imagined(history.view), history.seed)
