"""Which levels to play again, and which steps to learn from."""

import random
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from sayso.algorithms.graph_imitation.exploration import ExploringRunner, Pursuit
from sayso.algorithms.graph_imitation.forms import Forms
from sayso.algorithms.graph_imitation.graph import Walk, check_view
from sayso.algorithms.graph_imitation.hindsight import Level
from sayso.config.schema import Config
from sayso.rollouts.records import Json
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Segments
from sayso.seeds import derive_seed
from sayso.types import Batch, Episode, History, Step


class ShortestPaths(Segments):
    """Plays segments, and draws each update's steps from the shortest paths in its levels' graphs."""

    on_policy = False

    def __init__(
        self, runner: RolloutRunner, config: Config, hindsight: bool, explore: bool, retries: int
    ) -> None:
        check_view(runner.envs.reset({0: 0})[0][0])
        self.hindsight, self.explore, self.retries = hindsight, explore and hindsight, retries
        self.walks: deque[Walk] = deque()
        self.forms = Forms({}, config.prompt.omit, hindsight)  # follows from the walks alone
        self.explorer = ExploringRunner(runner, self.forms)
        self.waiting: list[list[int]] = [[] for _ in range(runner.envs.count)]  # seeds to play again
        super().__init__(self.explorer if self.explore else runner, config)

    def collect(self, update: int) -> Batch:
        batch = super().collect(update)
        generator = random.Random(derive_seed(self.config.seed, "replay", update))
        walks = [Walk.of(episode) for episode in batch.ended]
        self._remember(walks)
        for episode, walk in zip(batch.ended, walks, strict=True):
            if self._deserves_retry(walk):
                generator.choice(self.waiting).append(episode.seed)
        drawn = self._draw(generator)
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
        self._remember([Walk.from_json(walk) for walk in state["walks"]])

    def _remember(self, walks: Sequence[Walk]) -> None:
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
        self.forms = self.explorer.forms = Forms(levels, omit, self.hindsight)

    def _deserves_retry(self, walk: Walk) -> bool:
        """Another episode may find a shorter path, where a new level would probably give no win at all."""
        level = self.forms.levels.get(walk.level)
        if level is None or not level.wins or len(level.walks) > self.retries:
            return False
        return level.form in self.forms.by_text and self.forms.by_text[level.form].is_mostly_lost

    def _draw(self, generator: random.Random) -> list[Step]:
        if not (weighted := list(self.forms.pools(self.explore))):
            return []
        pools, weights = zip(*weighted, strict=True)
        settings, steps = self.config.algorithm, []
        for pool in generator.choices(pools, weights, k=settings.replay.draws):
            level, last_steps, goal, _ = generator.choice(pool)
            advice = level.shortest_paths(last_steps)
            ((edge, _),) = generator.choices(advice, [settings.gamma**each.distance for each in advice])
            view = edge.start.view if goal is None else replace(edge.start.view, goal=goal)
            steps.append(Step(view, self.runner.policy.record(History((), view), edge.action), 0.0))
        return steps
