"""Policies to compare with: random play, the environment's expert, and a model with an action head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.model import LanguageModel, Output
from sayso.model.types import Encoded
from sayso.policies.base import MOST_ACTIONS, Policy, candidates_of, choose, logits_by_place
from sayso.policies.language import LanguagePolicy
from sayso.policies.loading import glam_head
from sayso.policies.renderer import Context
from sayso.types import Decision, History, Ids


class RandomPolicy(Policy):
    """Chooses any candidate with equal probability."""

    learns = False

    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        return [choose(each, torch.zeros(len(candidates_of(each.view))), greedy=False) for each in histories]


class Bot(Policy):
    """Stands for the environment's `expert_action()`."""

    learns = False
    is_expert = True

    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        raise UsageError("the bot is an environment's own expert, and cannot act outside that environment")


class ActionHeadPolicy(LanguagePolicy):
    """A new head gives each place in the list of actions a logit. The actions' names are never scored."""

    writes = False

    @classmethod
    def new_heads(cls, lm: LanguageModel, config: Config, critic: bool) -> dict[str, nn.Module]:
        size = lm.hidden_size
        if config.policy.value_head == "glam":
            head = glam_head(size, MOST_ACTIONS)
        else:
            head = nn.Sequential(
                nn.LayerNorm(size), nn.Linear(size, 256), nn.Tanh(), nn.Linear(256, MOST_ACTIONS)
            )
        return super().new_heads(lm, config, critic) | {"action": head}

    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        for history in histories:
            candidates_of(history.view)
        return super().act(histories, greedy)

    def inputs(self, record: Context | Decision) -> Encoded:
        return record.context, ()

    def forward(self, lm: LanguageModel, records: Sequence[Context | Decision], **options: Any) -> Output:
        out = super().forward(lm, records, **options)
        return replace(out, scores=list(out.heads["action"]))

    def logits(self, scores: Tensor, candidates: Sequence[str], options: Sequence[Ids]) -> Tensor:
        return logits_by_place(scores, candidates) / self.settings.temperature

    def calibrate(self, histories: Sequence[History]) -> None:
        """Do nothing: a new head has no preferences to even out."""
