"""Turning one update's episodes into optimiser steps."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.importance import corrected
from sayso.algorithms.minibatches import bundle_steps, shuffle_bundles
from sayso.config.schema import Config
from sayso.errors import SaysoError, UsageError, blame
from sayso.functional import adapt_kl_weight, whiten
from sayso.model import Loss
from sayso.model.gradients import GradientStep, as_loss
from sayso.policies.base import Policy, PolicyOutputs
from sayso.seeds import derive_seed
from sayso.types import Episode, Step

Stats = dict[str, Any]


class Learner(ABC):
    """Trains a policy on the episodes of each update."""

    def __init__(
        self, policy: Policy, optimizer: torch.optim.Optimizer, algorithm: Algorithm, config: Config
    ) -> None:
        self.policy = policy
        self.optimizer = optimizer
        self.algorithm = algorithm
        self.config = config
        self.settings = config.algorithm
        self.episode_advantages: list[float] = []  # the last update's means, for the log

    @abstractmethod
    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        """Train on the episodes of the update with this number, counted from 0, and return statistics."""

    def minibatches(self, episodes: Sequence[Episode], update: int) -> Iterator[list[int]]:
        """The minibatches of every epoch, as numbers of steps, which are counted through all episodes."""
        size = self.settings.minibatch
        bundles = bundle_steps(episodes, size, self.algorithm.together)
        for epoch in range(self.settings.epochs):
            yield from shuffle_bundles(bundles, size, derive_seed(self.config.seed, update, epoch))

    def gradient_step(self) -> GradientStep:
        return self.policy.gradient_step(self.optimizer, self.config.optimizer.max_grad_norm)

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` gave."""


class PolicyLearner(Learner):
    """Minimises an algorithm's loss, with the entropy bonus and the KL penalty."""

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        episodes = self._prepare(episodes)
        steps = [step for episode in episodes for step in episode.steps]
        recorded, corrections = self._recorded_moves(episodes), Stats()
        sampled = all(step.decision.logprobs for step in steps)  # and not read from data
        if sampled and self.algorithm.on_policy:
            self.episode_advantages = recorded.mean_by(recorded.advantages, recorded.episode).tolist()
            recorded, corrections = corrected(recorded, steps, self.policy, self.config.rollout, update)
        # For each step: its moves' rows in `recorded`, and a label shared by the steps that stay together.
        rows = torch.arange(len(recorded.step)).split([step.decision.moves for step in steps])
        labels = getattr(recorded, self.algorithm.together)[[int(own[0]) for own in rows]].tolist()

        def microbatches(minibatch: list[int]) -> list[list[int]]:
            parts = self.policy.microbatches([steps[n] for n in minibatch], [labels[n] for n in minibatch])
            return [[minibatch[place] for place in part] for part in parts]  # this worker's share

        def loss(numbers: list[int]) -> Loss:
            outputs = self.policy.evaluate([steps[number] for number in numbers])  # the forward pass
            moves = _select(recorded, torch.cat([rows[number] for number in numbers]), outputs)
            return self._loss(moves, outputs, sampled)

        reports = []
        for minibatch in self.minibatches(episodes, update):
            with self.gradient_step() as gradient_step:
                # Each microbatch's loss and backward pass. If memory runs out, again with smaller ones.
                gradient_step.accumulate(partial(microbatches, minibatch), loss)
            # On leaving, it has summed over the workers, divided, clipped and stepped.
            reports.append(gradient_step.stats)

        stats = self._adapt_kl_weight(steps) | corrections | mean_stats(reports, update)
        if "ratio_error" in stats:
            stats["first_ratio_error"] = reports[0]["ratio_error"]
        if self.algorithm.critic:
            stats["explained_variance"] = _explained_variance(recorded.old_values, recorded.returns)
        return stats

    def _prepare(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes with scaled rewards and the reference's log-probabilities."""
        scale = self.config.env.reward_scale
        steps = iter(
            replace(
                step, reward=step.reward * scale, token_rewards=tuple(r * scale for r in step.token_rewards)
            )
            for step in self.policy.annotate([step for episode in episodes for step in episode.steps])
        )
        return [replace(episode, steps=tuple(next(steps) for _ in episode.steps)) for episode in episodes]

    def _recorded_moves(self, episodes: Sequence[Episode]) -> Moves:
        """All moves of the update, as they were played."""
        places = [place for place, episode in enumerate(episodes) for _ in episode.steps]
        decisions = [step.decision for episode in episodes for step in episode.steps]
        step = torch.repeat_interleave(torch.tensor([decision.moves for decision in decisions]))
        logprobs, values, reference = (
            torch.tensor([x for each in decisions for x in getattr(each, name) or [0.0] * each.moves])
            for name in ("logprobs", "values", "reference_logprobs")
        )
        episode = torch.tensor(places)[step]
        # An episode that no reward has judged is no baseline for the others, and has no advantage.
        is_judged = torch.tensor([each.is_judged for each in episodes])[episode]
        advantages = torch.zeros(len(step))
        if judged := [each for each in episodes if each.is_judged]:
            advantages[is_judged] = self._advantages(judged)
        whitens = self.algorithm.critic and self.settings.whiten and judged
        longest = self.config.policy.max_new_tokens
        return Moves(
            logprobs=logprobs,
            values=values,
            old_logprobs=logprobs,
            old_values=values,
            advantages=whiten(advantages, is_judged) if whitens else advantages,
            returns=values + advantages,
            reference_logprobs=reference,
            step=step,
            episode=episode,
            group=torch.tensor([episodes[place].group for place in places])[step],
            limit=torch.tensor([longest if each.choice is None else 1 for each in decisions])[step],
        )

    def _advantages(self, episodes: Sequence[Episode]) -> Tensor:
        """The algorithm's advantages, checked, with one for each move."""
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

    def _loss(self, moves: Moves, outputs: PolicyOutputs, sampled: bool) -> Loss:
        """The algorithm's loss with its regularisers, as a sum and a count."""
        weights, count = torch.ones_like(moves.advantages), len(moves.step)
        if self.algorithm.average == "step":
            _, places, lengths = moves.step.unique(return_inverse=True, return_counts=True)
            weights, count = weights / lengths[places], len(lengths)
        with blame(f"the loss of {self.settings.name}"):
            found = self.algorithm.loss(moves, self.settings)
            if isinstance(found, Tensor) and found.shape != weights.shape:
                raise UsageError("it must give one number for each move, not their mean, or a sayso.Loss")
            loss = Loss((weights * found).sum(), count) if isinstance(found, Tensor) else as_loss(found)
            if moves.logprobs.requires_grad and loss.count and not loss.total.requires_grad:
                raise UsageError("it has no gradient. Compute it from moves.logprobs.")
            if taken := loss.stats.keys() & {"loss", "grad_norm", "skipped"}:
                raise UsageError(f"it has a statistic {min(taken)!r}, which sayso logs itself. Rename it.")
        # With a critic, the KL penalty is part of the rewards.
        kl_weight = 0.0 if self.algorithm.critic else self.settings.kl
        regularisers = kl_weight * outputs.kl - self.settings.entropy * outputs.entropy
        total = loss.total + (weights * regularisers).sum()
        return Loss(total, loss.count, {**self._statistics(moves, outputs, sampled), **loss.stats})

    @torch.no_grad()
    def _statistics(
        self, moves: Moves, outputs: PolicyOutputs, sampled: bool
    ) -> dict[str, tuple[Tensor, int]]:
        watched = {"entropy": outputs.entropy}
        if sampled:
            watched["ratio_error"] = (moves.logprobs - moves.old_logprobs).expm1().abs()
            watched["clip_share"] = watched["ratio_error"] > self.settings.clip
        if self.algorithm.critic:
            watched["value_error"] = (moves.values - moves.returns).square()
        return {name: (each.sum(), len(each)) for name, each in watched.items()}

    def _adapt_kl_weight(self, steps: Sequence[Step]) -> Stats:
        """Measure the KL of sampled steps and, with `algorithm.kl_target`, move its weight."""
        settings = self.settings
        if not (steps[0].decision.reference and steps[0].decision.logprobs):
            return {}
        kl = fmean(step.decision.kl for step in steps)
        if settings.kl_target is not None:
            samples = min(len(steps), settings.kl_horizon)
            weight = adapt_kl_weight(settings.kl, kl, settings.kl_target, settings.kl_horizon, samples)
            self.settings = settings.model_copy(update={"kl": weight})
        return {"kl": kl, "kl_weight": settings.kl}

    def state(self) -> dict[str, Any]:
        return {"kl_weight": self.settings.kl}

    def restore(self, state: dict[str, Any]) -> None:
        self.settings = self.settings.model_copy(update={"kl": state.get("kl_weight", self.settings.kl)})


def mean_stats(reports: Sequence[Stats], update: int) -> Stats:
    """The means of the statistics of an update's optimiser steps, leaving out those that were skipped."""
    taken = [report for report in reports if not report["skipped"]]
    if not taken:
        raise SaysoError(
            f"no gradient of update {update + 1} was finite. Lower optimizer.lr, or the rewards."
        )
    if len(taken) < len(reports):
        logging.getLogger("sayso").warning("update %d skipped a non-finite gradient", update + 1)
    names = dict.fromkeys(name for report in taken for name in report if name != "skipped")
    return {name: fmean(report[name] for report in taken if name in report) for name in names}


def _select(recorded: Moves, rows: Tensor, outputs: PolicyOutputs) -> Moves:
    """Some of the recorded moves, with the present policy's log-probabilities and values."""
    columns = {name: column[rows].to(outputs.logprobs.device) for name, column in vars(recorded).items()}
    return Moves(**columns | {"logprobs": outputs.logprobs, "values": outputs.values})


def _explained_variance(values: Tensor, returns: Tensor) -> float | None:
    spread = returns.var(correction=0)
    return float(1 - (returns - values).var(correction=0) / spread) if spread else None
