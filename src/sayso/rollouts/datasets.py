"""A data set as a source of episodes."""

import random
from collections.abc import Sequence
from typing import Any

from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.policies.base import Policy
from sayso.rollouts.sources import Batch, Source
from sayso.rollouts.transcripts import Transcript
from sayso.seeds import derive_seed
from sayso.types import Episode, History, Step


class Data(Source):
    """`data.batch` rows an update, shuffled anew for each pass. The update's number is the position."""

    def __init__(self, transcripts: Sequence[Transcript], agent: Policy, config: Config) -> None:
        self.transcripts = transcripts
        self.agent = agent
        self.config = config
        turns = [turn for transcript in transcripts for turn in transcript]
        self.digest = derive_seed(
            [
                (t.view.observation, t.view.goal, t.view.actions, t.view.info, t.action, t.reward)
                for t in turns
            ]
        )
        self.has_choices = any(turn.view.actions for turn in turns)
        self.order: tuple[int, list[int]] = (-1, [])

    def collect(self, update: int) -> Batch:
        size = self.config.data.batch
        return Batch([self._episode(place) for place in range(update * size, (update + 1) * size)], [])

    def state(self) -> dict[str, Any]:
        return {"digest": self.digest}

    def restore(self, state: dict[str, Any]) -> None:
        if state["digest"] != self.digest:
            raise UsageError(
                f"{self.config.data.path} has changed since this run began. Choose a new output."
            )

    def _episode(self, place: int) -> Episode:
        count = len(self.transcripts)
        lap, offset = divmod(place, count)
        if self.order[0] != lap:
            self.order = (
                lap,
                random.Random(derive_seed(self.config.seed, "data", lap)).sample(range(count), count),
            )
        row = self.order[1][offset]
        steps: list[Step] = []
        for turn in self.transcripts[row]:
            decision = self.agent.demonstrate(History(tuple(steps), turn.view), turn.action, turn.finished)
            steps.append(Step(turn.view, decision, turn.reward))
        return Episode(tuple(steps), seed=row, group=place, stop="end")
