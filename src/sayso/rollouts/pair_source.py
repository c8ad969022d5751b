"""Pairs as a source of episodes."""

import logging
from dataclasses import replace

from sayso.config.schema import Config, PromptConfig
from sayso.errors import blame
from sayso.rollouts.datasets import Dataset, record_turns
from sayso.rollouts.pairs import Pair, read_pairs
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
            sides = self.sides(row, checked)
        return [Episode(tuple(steps), seed=number, group=place, stop="end") for steps in sides]

    def sides(self, pair: Pair, checked: bool) -> list[list[Step]]:
        """The steps of each reply, one for each of the assistant's turns."""
        policy = self.plain_policy if pair.is_plain_text else self.policy
        sides = [record_turns(policy, side.transcript.turns, checked) for side in pair.sides]
        shorter, longer = sorted((steps[0].decision.context for steps in sides), key=len)
        # Truncation leaves more of the prompt to the shorter reply, but both must answer the same one.
        # In a chat, contexts that end differently stay so: one's last token has joined its reply.
        if self.config.model.truncate and (policy.continues_text or shorter[-1] == longer[-1]):
            for steps in sides:
                steps[0] = replace(steps[0], decision=replace(steps[0].decision, context=shorter))
        return sides
