"""Turning one update's episodes into optimiser steps."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.minibatches import shared_paths, shuffled
from sayso.config.schema import Config
from sayso.errors import SaysoError, UsageError, blame
from sayso.functional import adapt_kl_weight, whiten
from sayso.model import Loss
from sayso.policies.base import Policy, PolicyOutputs
from sayso.seeds import derive_seed
from sayso.training.optimizer import ScheduledOptimizer
from sayso.types import Episode, Step

Stats = dict[str, float]


class Learner(ABC):
    def __init__(self, config: Config, optimiser: ScheduledOptimizer) -> None:
        self.config = config
        self.optimiser = optimiser

    @abstractmethod
    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        """Train on the episodes of the update with this number, counted from 0."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""

    def epochs(self, episodes: Sequence[Episode], update: int, step: Callable[[list[int]], Stats]) -> Stats:
        """Call `step` with the step numbers of each minibatch, and average what it reports."""
        settings = self.config.algorithm
        bundles = shared_paths(episodes, settings.minibatch)
        reports = [
            step(numbers)
            for epoch in range(settings.epochs)
            for numbers in shuffled(bundles, settings.minibatch, derive_seed(self.config.seed, update, epoch))
        ]
        taken = [report for report in reports if not report.get("skipped")]
        if not taken:
            raise SaysoError(
                f"no gradient of update {update + 1} was finite. Lower optimizer.lr, or the rewards."
            )
        if len(taken) < len(reports):
            logging.getLogger("sayso").warning("update %d skipped a non-finite gradient", update + 1)
        stats = {name: fmean(report[name] for report in taken) for name in taken[0] if name != "skipped"}
        if "ratio_error" in stats:
            stats["first_ratio_error"] = reports[0]["ratio_error"]
        return stats


class PolicyLearner(Learner):
    def __init__(
        self, config: Config, optimiser: ScheduledOptimizer, agent: Policy, algorithm: Algorithm
    ) -> None:
        super().__init__(config, optimiser)
        self.agent = agent
        self.algorithm = algorithm
        self.settings = config.algorithm  # with the KL weight as it now stands

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        episodes = prepare(self.agent, episodes, self.config.env.reward_scale)
        steps = [step for episode in episodes for step in episode.steps]
        targets = self._targets(episodes, steps)

        def step(numbers: list[int]) -> Stats:
            def loss(readings: PolicyOutputs, places: Sequence[int]) -> Loss:
                rows = torch.cat([targets[numbers[place]] for place in places])
                return self._loss(readings, *rows.to(readings.logprobs.device).unbind(-1))

            batch = [steps[number] for number in numbers]
            return self.agent.update(batch, loss, self.optimiser.torch, self.config.optimizer.max_grad_norm)

        return self.epochs(episodes, update, step) | self._follow_kl(steps)

    def state(self) -> dict[str, Any]:
        return {"kl_weight": self.settings.kl}

    def restore(self, state: dict[str, Any]) -> None:
        self.settings = self.settings.model_copy(update={"kl": state["kl_weight"]})

    def _targets(self, episodes: Sequence[Episode], steps: Sequence[Step]) -> Sequence[Tensor]:
        """For each step, [moves, 4]: old log-probabilities, old values, advantages and returns."""
        decisions = [step.decision for step in steps]
        old_logprobs = torch.tensor([x for each in decisions for x in each.logprobs or [0.0] * each.moves])
        old_values = torch.tensor([x for each in decisions for x in each.values or [0.0] * each.moves])
        advantages = self._advantages(episodes)
        returns = old_values + advantages
        if self.algorithm.critic and self.settings.whiten:
            advantages = whiten(advantages)
        table = torch.stack([old_logprobs, old_values, advantages, returns], dim=-1)
        return table.split([decision.moves for decision in decisions])

    def _advantages(self, episodes: Sequence[Episode]) -> Tensor:
        name = self.settings.name
        with blame(f"the advantages of {name}"):
            found = list(self.algorithm.advantages(episodes, self.settings))
            tensors = [torch.as_tensor(given, dtype=torch.float32) for given in found]
        if len(found) != len(episodes):
            raise UsageError(f"{name} gave {len(found)} advantages for {len(episodes)} episodes")
        parts = []
        for episode, given, part in zip(episodes, found, tensors, strict=True):
            moves = sum(step.decision.moves for step in episode.steps)
            if part.shape not in ((), (moves,)) or not part.isfinite().all():
                raise UsageError(
                    f"{name} must give an episode 1 or {moves} finite advantages, not {given!r:.200}"
                )
            parts.append(part.expand(moves))
        return torch.cat(parts)

    def _loss(self, now: PolicyOutputs, old_logprobs: Tensor, *targets: Tensor) -> Loss:
        losses = self.algorithm.loss(Moves(now.logprobs, now.values, old_logprobs, *targets), self.settings)
        if losses.shape != now.logprobs.shape:
            raise UsageError(f"the loss of {self.settings.name} must give one number a move, not their mean")
        if now.logprobs.requires_grad and not losses.requires_grad:
            raise UsageError(
                f"the loss of {self.settings.name} has no gradient. Compute it from moves.logprobs."
            )
        losses = losses - self.settings.entropy * now.entropy
        if not self.algorithm.critic:
            # Where no reward pulls, Adam would turn the gradient of a rounding error into whole steps.
            losses = losses + self.settings.kl * now.kl.where(now.kl > 1e-6, 0)
        watched = {"entropy": now.entropy}
        if self.algorithm.source != "demonstrations":
            watched["ratio_error"] = (now.logprobs - old_logprobs).expm1().abs()
        if self.algorithm.critic:
            watched["value_error"] = (now.values - targets[-1]).square()
        count = len(losses)
        return Loss(losses.sum(), count, {name: (each.sum().item(), count) for name, each in watched.items()})

    def _follow_kl(self, steps: Sequence[Step]) -> Stats:
        settings = self.settings
        if not (steps[0].decision.reference and steps[0].decision.logprobs):
            return {}
        kl = fmean(step.decision.kl for step in steps)
        if settings.kl_target is not None:
            samples = min(len(steps), settings.kl_horizon)
            weight = adapt_kl_weight(settings.kl, kl, settings.kl_target, settings.kl_horizon, samples)
            self.settings = settings.model_copy(update={"kl": weight})
        return {"kl": kl, "kl_weight": settings.kl}


def prepare(agent: Policy, episodes: Sequence[Episode], reward_scale: float) -> list[Episode]:
    """The episodes as learning sees them: appraised, and with scaled rewards."""
    steps = iter(
        replace(
            step,
            reward=step.reward * reward_scale,
            token_rewards=tuple(reward * reward_scale for reward in step.token_rewards),
        )
        for step in agent.annotate([step for episode in episodes for step in episode.steps])
    )
    return [replace(episode, steps=tuple(next(steps) for _ in episode.steps)) for episode in episodes]
