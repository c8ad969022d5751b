"""Pairs as a source of episodes."""

import logging

from sayso.config.schema import Config, PromptConfig
from sayso.errors import blame
from sayso.rollouts.datasets import Dataset, record_turns
from sayso.rollouts.pairs import Pair, Side, read_pairs
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.transcripts import Transcript
from sayso.types import Episode, Step


class Pairs(Dataset):
    """`data.batch` pairs an update. Each is a group of two episodes, the chosen one first."""

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        self.policy = runner.policy
        no_template = PromptConfig(template="raw", chat=False)
        self.plain_policy = self.policy.with_prompt(config.model_copy(update={"prompt": no_template}))
        super().__init__(runner, config)
        self.check_lengths(self.splits.validation + self.splits.test)

    def read(self, adjoining: bool) -> list[Pair]:
        self.splits = read_pairs(self.config.data, adjoining=adjoining)
        for note in self.splits.notes:
            logging.getLogger("sayso").warning(note)
        return self.splits.training

    def episodes(self, row: Transcript, number: int, place: int, checked: bool = False) -> list[Episode]:
        assert isinstance(row, Pair)
        with blame(row.name):
            sides = [self.steps(row, side, checked) for side in row.sides]
        return [Episode(tuple(steps), seed=number, group=place, stop="end") for steps in sides]

    def steps(self, pair: Pair, side: Side, checked: bool) -> list[Step]:
        """One side of a pair, with a step for each of the assistant's turns."""
        policy = self.plain_policy if pair.is_plain_text else self.policy
        return record_turns(policy, side.transcript.turns, checked)
