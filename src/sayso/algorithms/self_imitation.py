"""Sources that play segments, and draw single steps from a memory of the episodes that ended."""

import random
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from sayso.algorithms.learner import PolicyLearner, Stats
from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Batch, Segments
from sayso.seeds import derive_seed
from sayso.types import Decision, Episode, Step

Memory = dict[str, Any]  # one step, as JSON
WASTED_WEIGHT = 0.3  # in a draw, where a success's last step has 1


@dataclass(frozen=True)
class Drawn(Batch):
    played: int

    @property
    def steps(self) -> int:
        return self.played


class Replay(Segments):
    """A drawn step comes as an episode of its own. There is none until something has been remembered."""

    def __init__(self, player: RolloutRunner, config: Config) -> None:
        super().__init__(player, config, bootstrap=False)
        self.memories: deque[Memory] = deque(maxlen=config.algorithm.replay.size)

    @abstractmethod
    def remember(self, episode: Episode) -> Iterator[Memory]:
        """What is worth keeping of a whole episode."""

    @abstractmethod
    def recall(self, memory: Memory) -> Episode: ...

    def weights(self) -> list[float] | None:
        return None

    def collect(self, update: int) -> Batch:
        played = super().collect(update)
        for episode in played.ended:
            self.memories.extend(self.remember(episode))
        count = min(self.config.algorithm.replay.draws, len(self.memories))
        generator = random.Random(derive_seed(self.config.seed, "replay", update))
        drawn = generator.choices(self.memories, self.weights(), k=count) if count else []
        episodes = [replace(self.recall(memory), group=place) for place, memory in enumerate(drawn)]
        return Drawn(episodes, played.ended, played.steps)

    def state(self) -> dict[str, Any]:
        return super().state() | {"memories": list(self.memories)}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.memories.extend(state["memories"])


class Successes(Replay):
    """The agent's own successes without their detours, and the choices that did nothing.

    A drawn step's reward is 1 for the former and -1 for the latter.
    """

    def remember(self, episode: Episode) -> Iterator[Memory]:
        path = without_loops(episode.steps) if episode.succeeded else []
        lessons = [(step, 1.0, self.config.algorithm.gamma**left) for left, step in enumerate(path[::-1])]
        lessons += [(step, -1.0, WASTED_WEIGHT) for step in wasted(episode.steps)]
        for step, sign, weight in lessons:
            yield {
                "decision": vars(step.decision),
                "actions": step.view.actions,
                "sign": sign,
                "weight": weight,
            }

    def recall(self, memory: Memory) -> Episode:
        view = View("", memory["actions"] and tuple(memory["actions"]))
        return Episode((Step(view, Decision.from_json(memory["decision"]), memory["sign"]),), 0, 0, "end")

    def weights(self) -> list[float]:
        return [memory["weight"] for memory in self.memories]


class ReplayLearner(PolicyLearner):
    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        return super().learn(episodes, update) if episodes else {"loss": 0.0}


def without_loops(steps: Sequence[Step]) -> list[Step]:
    """Leave out each stretch that earned nothing and came back to the view that it started from."""
    path: list[Step] = []
    places: dict[object, int] = {}  # in the path, of the views since the last reward
    for step in steps:
        seen = _seen(step)
        if seen in places:
            del path[places[seen] :]
            places = {view: place for view, place in places.items() if place < len(path)}
        places[seen] = len(path)
        path.append(step)
        if step.reward > 0:
            places = {}
    return path


def wasted(steps: Sequence[Step]) -> list[Step]:
    """The choices that earned nothing and left the view as it was, each once."""
    found = {
        (_seen(step), step.decision.choice): step
        for step, after in pairwise(steps)
        if step.decision.choice is not None and step.reward <= 0 and _seen(step) == _seen(after)
    }
    return list(found.values())


def _seen(step: Step) -> object:
    return step.view.observation, step.view.goal, step.view.actions
