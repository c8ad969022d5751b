"""Random play, the bot, and the variants of a language model that GLAM is compared with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sayso.algorithms.learner import Learner, Stats
from sayso.baselines import MOST_ACTIONS
from sayso.config.schema import ModelConfig
from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.model import LanguageModel, Output
from sayso.model.hub import read_model
from sayso.policies.base import Objective, Policy, draw
from sayso.policies.language import LanguagePolicy
from sayso.types import Decision, Episode, History, Ids, Step


class Baseline(Policy):
    def calibrate(self, situations: Sequence[History]) -> None:
        """It starts without a language model's preferences, so there is nothing to even out."""


class RandomAgent(Baseline):
    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        return [chosen(each, torch.zeros(len(candidates_of(each.view))), greedy=False) for each in situations]


class Bot(Baseline):
    is_expert = True

    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        raise UsageError("the bot is an environment's own expert, and cannot act outside that environment")


class Idle(Learner):
    """For an agent without weights, whose run only records play."""

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        return {"loss": 0.0}


class ActionHeadAgent(LanguagePolicy):
    """A new head gives each place in the list of actions a logit. The actions' names are never scored."""

    def read(self, lm: LanguageModel, records: Sequence[Decision], **options: Any) -> Output:
        return self._scored(super().read(lm, [replace(each, options=()) for each in records], **options))

    def logits(self, scores: Tensor, candidates: Sequence[str], options: Sequence[Ids]) -> Tensor:
        return by_place(scores, candidates) / self.policy.temperature

    def calibrate(self, situations: Sequence[History]) -> None:
        """A new head has no preferences to even out."""

    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        for situation in situations:
            candidates_of(situation.view)
        return super().decide(situations, greedy)

    def update(
        self, steps: Sequence[Step], loss: Objective, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> dict[str, float]:
        unscored = [replace(step, decision=replace(step.decision, options=())) for step in steps]
        return super().update(unscored, loss, optimizer, max_norm)

    def _readings(self, out: Output, *args: Any, **kwargs: Any) -> Any:
        return super()._readings(self._scored(out), *args, **kwargs)

    def _scored(self, out: Output) -> Output:
        return replace(out, scores=list(out.heads["action"]))


@torch.no_grad()
def embeddings_only(settings: ModelConfig) -> dict[str, Any]:
    """`load`'s arguments for a model with random weights, except for its pretrained token embeddings."""
    new, trained = (
        read_model(settings.name, torch.float32, pretrained, settings.trust_remote_code)
        for pretrained in (False, True)
    )
    if trained.get_output_embeddings().weight is not trained.get_input_embeddings().weight:
        # flan-t5's config ties the two, but as a vocabulary head its embeddings give logits in the thousands.
        head = new.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        head.reset_parameters()
    new.get_input_embeddings().weight.copy_(trained.get_input_embeddings().weight)
    return {"model": new, "tokenizer": settings.name, "pretrained": True}


def candidates_of(view: View) -> tuple[str, ...]:
    if view.actions is None:
        raise UsageError('this policy.kind cannot write: it chooses from info["actions"], which is missing')
    return view.actions


def by_place(logits: Tensor, candidates: Sequence[str]) -> Tensor:
    if len(candidates) > MOST_ACTIONS:
        raise UsageError(f"this policy.kind has outputs for {MOST_ACTIONS} actions, not {len(candidates)}")
    return logits[: len(candidates)]


def chosen(situation: History, logits: Tensor, greedy: bool, **known: Any) -> Decision:
    choice, distribution = draw(logits, situation.seed, greedy)
    action = candidates_of(situation.view)[choice]
    return Decision(
        action, choice=choice, distribution=distribution, logprobs=(distribution[choice],), **known
    )
