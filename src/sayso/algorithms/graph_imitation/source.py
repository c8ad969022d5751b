"""Which levels to play again, and which steps to learn from."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from sayso.algorithms.graph_imitation.graph import Walk, check_view
from sayso.algorithms.graph_imitation.hindsight import Achievement, Form, Level, relabelled
from sayso.config.schema import Config
from sayso.rollouts.records import Json
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Segments
from sayso.seeds import derive_seed
from sayso.types import Batch, Episode, History, Step

RECENT_LEVELS = 400  # that hindsight searches, and that say which forms are lost
RECENT_WINS = 100  # of each form. Older ones are clumsier.
ENOUGH_WINS = 8  # fewer get a smaller share of the draws, or they would be learned by heart
WON_WEIGHT = 0.1  # of a form for each level that its first episode won, where a lost one gives 1


class ShortestPaths(Segments):
    """Plays segments, and draws each update's steps from the shortest paths in its levels' graphs."""

    on_policy = False

    def __init__(self, runner: RolloutRunner, config: Config, hindsight: bool, retries: int) -> None:
        super().__init__(runner, config)
        check_view(runner.envs.reset({0: 0})[0][0])
        self.hindsight, self.retries = hindsight, retries
        self.walks: deque[Walk] = deque()
        self.levels: dict[str, Level] = {}  # follows from the walks; the last played come last
        self.waiting: list[list[int]] = [[] for _ in self.begun]  # the seeds that each environment retries

    def collect(self, update: int) -> Batch:
        batch = super().collect(update)
        generator = random.Random(derive_seed(self.config.seed, "replay", update))
        walks = [Walk.of(episode) for episode in batch.ended]
        self._remember(walks)
        for episode, walk in zip(batch.ended, walks, strict=True):
            if walk.level in self.levels and self._deserves_retry(self.levels[walk.level]):
                generator.choice(self.waiting).append(episode.seed)
        drawn = self._draw(generator)
        return replace(batch, episodes=[Episode((step,), 0, place, "end") for place, step in enumerate(drawn)])

    def next_start(self, index: int) -> tuple[int, int]:
        if not self.waiting[index]:
            return super().next_start(index)
        return self.waiting[index].pop(0), derive_seed(self.config.seed, "retry", index, self.begun[index])

    def state(self) -> Json:
        walks = [vars(walk) for walk in self.walks]
        return super().state() | {"walks": walks, "waiting": [list(seeds) for seeds in self.waiting]}

    def restore(self, state: Json) -> None:
        super().restore(state)
        self.waiting = [list(seeds) for seeds in state["waiting"]]
        self._remember([Walk.from_json(walk) for walk in state["walks"]])

    def _remember(self, walks: Sequence[Walk]) -> None:
        self.walks += walks
        excess = sum(len(walk.actions) for walk in self.walks) - self.config.algorithm.replay.size
        while excess > 0 and len(self.walks) > 1:
            excess -= len(self.walks.popleft().actions)
        by_level: dict[str, list[Walk]] = {}
        for walk in self.walks:
            by_level[walk.level] = by_level.pop(walk.level, [])
            by_level[walk.level].append(walk)
        before, omit = self.levels, self.config.prompt.omit
        self.levels = {
            name: before[name] if name in before and before[name].walks == own else Level(own, omit)
            for name, own in by_level.items()
        }

    def _deserves_retry(self, level: Level) -> bool:
        """Another episode may find a shorter path, where a new level would probably give no win at all."""
        if not level.wins or len(level.walks) > self.retries:
            return False
        recent = list(self.levels.values())[-RECENT_LEVELS:]
        first_tries = [each.walks[0].won for each in recent if each.form == level.form]
        return fmean(first_tries or [1]) < 0.5

    def _draw(self, generator: random.Random) -> list[Step]:
        pools, weights = self._pools()
        if not pools:
            return []
        settings, steps = self.config.algorithm, []
        for pool in generator.choices(pools, weights, k=settings.replay.draws):
            level, goal, last_steps = generator.choice(pool)
            advice = level.shortest_paths(last_steps)
            ((edge, _),) = generator.choices(advice, [settings.gamma**each.distance for each in advice])
            view = edge.start.view if goal is None else replace(edge.start.view, goal=goal)
            steps.append(Step(view, self.runner.policy.record(History((), view), edge.action), 0.0))
        return steps

    def _pools(self) -> tuple[list[list[Achievement]], list[float]]:
        """Each form's wins and its relabelled goals, weighted by how often the form is lost."""
        by_form: dict[Form, list[Level]] = defaultdict(list)
        for level in self.levels.values():
            by_form[level.form].append(level)
        recent = list(self.levels.values())[-RECENT_LEVELS:]
        need: dict[Form, float] = defaultdict(float)
        for level in recent:
            need[level.form] += WON_WEIGHT if level.walks[0].won else 1.0
        pools, weights = [], []
        for form, weight in need.items():
            wins = [Achievement(level, None, level.wins) for level in by_form[form] if level.wins]
            others = relabelled(by_form[form], recent) if self.hindsight else []
            own = [pool for pool in (wins[-RECENT_WINS:], others) if pool]
            pools += own
            weights += [weight / len(own) * min(len(pool) / ENOUGH_WINS, 1) for pool in own]
        return pools, weights
