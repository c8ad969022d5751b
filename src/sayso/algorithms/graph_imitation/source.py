"""Which levels to play again, and which steps to learn from."""

import logging
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from sayso.algorithms.graph_imitation.exploration import ExploringRunner, Pursuit
from sayso.algorithms.graph_imitation.forms import Achievement, Forms
from sayso.algorithms.graph_imitation.graph import Edge, Walk
from sayso.algorithms.graph_imitation.hindsight import Level
from sayso.config.schema import Config
from sayso.rollouts.records import Json
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Segments
from sayso.seeds import derive_seed
from sayso.types import Batch, Episode, History, Step

UPDATES_TO_WARN = 10  # without a win


class ShortestPaths(Segments):
    """Plays segments, and draws each update's steps from the shortest paths in its levels' graphs."""

    on_policy = False
    steers = True

    def __init__(
        self, runner: RolloutRunner, config: Config, hindsight: bool, explore: bool, retries: int
    ) -> None:
        self.hindsight, self.explore, self.retries = hindsight, explore and hindsight, retries
        self.walks: deque[Walk] = deque()
        self.explorer = ExploringRunner(runner, Forms({}, config.prompt.omit, hindsight))
        self.waiting: list[list[int]] = [[] for _ in range(runner.envs.count)]  # seeds to play again
        super().__init__(self.explorer if self.explore else runner, config)

    @property
    def forms(self) -> Forms:
        """What follows from the walks alone."""
        return self.explorer.forms

    def collect(self, update: int) -> Batch:
        batch = super().collect(update)
        generator = random.Random(derive_seed(self.config.seed, "replay", update))
        walks = [Walk.of(episode) for episode in batch.ended]
        self._remember(walks)
        for episode, walk in zip(batch.ended, walks, strict=True):
            if self._deserves_retry(walk):
                generator.choice(self.waiting).append(episode.seed)
        drawn = self._draw(generator)
        if not drawn and update + 1 == self.config.algorithm.clone_updates + UPDATES_TO_WARN:
            logging.getLogger("sayso").warning(
                "No episode has been won in %d updates, so graph_imitation has nothing to learn from yet: "
                "check the reward, or give some easier problems.",
                UPDATES_TO_WARN,
            )
        return replace(
            batch, episodes=[Episode((step,), 0, place, "end") for place, step in enumerate(drawn)]
        )

    def next_start(self, index: int) -> tuple[int, int]:
        if not self.waiting[index]:
            return super().next_start(index)
        return self.waiting[index].pop(0), derive_seed(self.config.seed, "retry", index, self.begun[index])

    def state(self) -> Json:
        return super().state() | {
            "walks": [vars(walk) for walk in self.walks],
            "waiting": [list(seeds) for seeds in self.waiting],
            "pursuits": [[index, vars(each)] for index, each in sorted(self.explorer.pursuits.items())],
        }

    def restore(self, state: Json) -> None:
        super().restore(state)
        self.waiting = [list(seeds) for seeds in state["waiting"]]
        self.explorer.pursuits = {index: Pursuit(**fields) for index, fields in state["pursuits"]}
        self.walks.clear()
        self._remember([Walk.from_json(walk) for walk in state["walks"]])

    def _remember(self, walks: Sequence[Walk]) -> None:
        """Add the walks, forget the oldest, and build the levels again whose walks have changed."""
        self.walks += walks
        excess = sum(len(walk.actions) for walk in self.walks) - self.config.algorithm.replay.size
        while excess > 0 and len(self.walks) > 1:
            excess -= len(self.walks.popleft().actions)
        by_level: dict[str, list[Walk]] = {}
        for walk in self.walks:
            by_level[walk.level] = by_level.pop(walk.level, [])  # which moves it to the end
            by_level[walk.level].append(walk)
        before, omit = self.forms.levels, self.config.prompt.omit
        levels = {
            name: before[name] if name in before and before[name].walks == own else Level(own, omit)
            for name, own in by_level.items()
        }
        self.explorer.forms = Forms(levels, omit, self.hindsight)

    def _deserves_retry(self, walk: Walk) -> bool:
        """Another episode may find a shorter path, where a new level would probably give no win at all."""
        level = self.forms.levels.get(walk.level)
        if level is None or not level.wins or len(level.walks) > self.retries:
            return False
        form = self.forms.by_text.get(level.form)
        return form is not None and form.is_mostly_lost

    def _draw(self, generator: random.Random) -> list[Step]:
        """Each draw takes a pool, a goal in it, and a step on a shortest path to that goal."""
        if not (weighted := list(self.forms.pools(self.explore))):
            return []
        pools, weights = zip(*weighted, strict=True)
        settings, steps = self.config.algorithm, []

        @cache  # a level that is played for ever has a large graph, and gets many of the draws
        def paths_to(achieved: Achievement) -> tuple[Sequence[Edge], list[float]]:
            edges, distances = zip(*achieved.level.shortest_paths(achieved.last_steps), strict=True)
            return edges, list(accumulate(settings.gamma**distance for distance in distances))

        for pool in generator.choices(pools, weights, k=settings.replay.draws):
            achieved = generator.choice(pool)
            edges, cumulative = paths_to(achieved)
            (edge,) = generator.choices(edges, cum_weights=cumulative)
            view = achieved.level.any_view(edge.start, generator)
            view = view if achieved.goal is None else replace(view, goal=achieved.goal)
            steps.append(Step(view, self.runner.policy.record(History((), view), edge.action), 0.0))
        return steps
