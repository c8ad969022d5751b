"""Self-imitation: the policy repeats the steps of its own successes, and avoids choices that did nothing."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves
from sayso.config.schema import AlgorithmConfig
from sayso.envs.contract import View
from sayso.rollouts.records import Json, decision_to_json, decisions_from_json
from sayso.rollouts.sources import Replay
from sayso.types import Episode, Step

WASTED_WEIGHT = 0.3  # in a draw, where a success's last step has 1


def self_imitation() -> Algorithm:
    return Algorithm(signs, imitate_or_avoid_loss, source=Successes)


def signs(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return [1.0 if episode.total_reward > 0 else -1.0 for episode in episodes]


def imitate_or_avoid_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    """-log p of a move with a positive advantage, and -log(1 - p) of any other."""
    return -moves.logprobs.where(moves.advantages > 0, (1e-6 - moves.logprobs.expm1()).log())


class Successes(Replay):
    """Keeps the steps of successes without their loops, with a reward of 1, and wasted choices with -1."""

    def remember(self, episode: Episode) -> Iterator[Json]:
        path = without_loops(episode.steps) if episode.succeeded else []
        lessons = [(step, 1.0, self.config.algorithm.gamma**left) for left, step in enumerate(path[::-1])]
        lessons += [(step, -1.0, WASTED_WEIGHT) for step in wasted(episode.steps)]
        for step, sign, weight in lessons:
            decision = decision_to_json(step.decision)
            yield {"decision": decision, "actions": step.view.actions, "sign": sign, "weight": weight}

    def recall(self, memory: Json) -> Episode:
        view = View("", memory["actions"] and tuple(memory["actions"]))
        (decision,) = decisions_from_json([memory["decision"]])
        return Episode((Step(view, decision, memory["sign"]),), 0, 0, "end")

    def weights(self) -> list[float]:
        return [memory["weight"] for memory in self.memories]


def without_loops(steps: Sequence[Step]) -> list[Step]:
    """Leave out each stretch that earned nothing and came back to the state that it started from."""
    path: list[Step] = []
    seen: set[object] = set()  # the path's states since the last reward
    for step in steps:
        while _seen(step) in seen:
            seen.remove(_seen(path.pop()))
        seen.add(_seen(step))
        path.append(step)
        if step.reward > 0:
            seen = set()
    return path


def wasted(steps: Sequence[Step]) -> list[Step]:
    """The choices that earned nothing and left the state as it was, each once."""
    found = {
        (_seen(step), step.decision.choice): step
        for step, after in pairwise(steps)
        if step.decision.choice is not None and step.reward <= 0 and _seen(step) == _seen(after)
    }
    return list(found.values())


def _seen(step: Step) -> object:
    return step.view.state, step.view.goal, step.view.actions
