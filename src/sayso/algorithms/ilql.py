"""Implicit language Q-learning (arXiv 2206.11871): Q heads learn from data, and guide the model's tokens.

N counts tokens, and V is the vocabulary.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sayso.algorithms.base import Algorithm, no_advantages
from sayso.algorithms.learner import Learner, Stats, mean_stats
from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.functional import guided_logits, ilql_losses
from sayso.model import Generation, LanguageModel, Loss
from sayso.policies.base import seeded
from sayso.policies.language import LanguagePolicy
from sayso.policies.renderer import Context
from sayso.rollouts.datasets import RewardedDataset
from sayso.types import Decision, Episode, History, Ids, Step

WIDTH = 256
CHUNK_Q_VALUES = 2**22  # computed at once


def ilql() -> Algorithm:
    return Algorithm(
        no_advantages, source=RewardedDataset, check=_check, policy=GuidedPolicy, learner=IlqlLearner
    )


def _check(config: Config) -> None:
    if not config.data.path:
        raise UsageError("ilql learns from data with rewards. Set data.path to a file or to a run folder.")
    if config.algorithm.entropy or config.algorithm.kl:
        logging.getLogger("sayso").warning("ilql ignores algorithm.entropy and algorithm.kl")


def _head(inputs: int, outputs: int) -> nn.Sequential:
    last = nn.Linear(WIDTH, outputs)
    nn.init.zeros_(last.weight)  # so that untrained heads guide nothing
    nn.init.zeros_(last.bias)
    # The tanh tames a few huge features, such as GPT-2's, which would drown those that tell states apart.
    # One after the hidden layer would saturate, as the conservative term pushes most Q-values far down.
    return nn.Sequential(nn.Tanh(), nn.LayerNorm(inputs), nn.Linear(inputs, WIDTH), nn.ReLU(), last)


class QHeads(nn.Module):
    """A value head, and `count` Q heads with a slowly moving target each.

    As a head of the model it passes the hidden states on, [N, hidden size]. Its methods read those, and
    never hold the Q-values of all tokens and the whole vocabulary at once.
    """

    names = ("value", "qs", "targets")  # of the three, in stored weights

    def __init__(
        self,
        hidden_size: int,
        vocabulary: int,
        make_head: Callable[[int, int], nn.Sequential] = _head,
        count: int = 2,
    ) -> None:
        super().__init__()
        value = make_head(hidden_size, 1)
        qs = nn.ModuleList(make_head(hidden_size, vocabulary) for _ in range(count))
        self.parts: tuple[Any, Any, Any] = (value, qs, copy.deepcopy(qs).requires_grad_(False))
        for name, part in zip(self.names, self.parts, strict=True):
            self.add_module(name, part)
        self.chunk = max(CHUNK_Q_VALUES // vocabulary, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden

    def values(self, hidden: Tensor) -> Tensor:
        """The value of each state, [N]."""
        return self.parts[0](hidden)[:, 0]

    def q_values(self, hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's Q-value of the actions, and its logsumexp over the vocabulary. Both are [count, N]."""

        def read(head: nn.Module, hidden: Tensor, actions: Tensor) -> Tensor:
            qs = head(hidden)
            return torch.stack([qs.gather(1, actions[:, None])[:, 0], qs.logsumexp(1)])

        chunks = list(zip(hidden.split(self.chunk), actions.split(self.chunk), strict=True))
        found = [
            torch.cat([checkpoint(read, head, *chunk, use_reentrant=False) for chunk in chunks], dim=1)
            for head in self.parts[1]
        ]
        taken, logsumexps = torch.stack(found, dim=1)
        return taken, logsumexps

    @torch.no_grad()
    def target_q_values(self, hidden: Tensor, actions: Tensor) -> Tensor:
        """The smallest target's Q-value of each action, [N]."""
        found = [
            (head[:-1](hidden) * head[-1].weight[actions]).sum(-1) + head[-1].bias[actions]
            for head in self.parts[2]
        ]
        return torch.stack(found).amin(0)

    def guide(self, logits: Tensor, hidden: Tensor, beta: float) -> Tensor:
        """Add `beta` times each token's advantage to its log-probability: [N, V] to [N, V]."""
        targets = torch.stack([head(hidden) for head in self.parts[2]])
        return guided_logits(logits, targets, self.values(hidden), beta)

    @torch.no_grad()
    def move_targets(self, rate: float) -> None:
        """Move each target this share of the way to its Q head."""
        for target, weight in zip(self.parts[2].parameters(), self.parts[1].parameters(), strict=True):
            target.lerp_(weight, rate)


class GuidedPolicy(LanguagePolicy):
    """Adds `algorithm.ilql.guidance` times Q - V to each token's log-probability."""

    takes_calibration = False
    export_note = "These are the imitating weights alone, without ILQL's guidance."

    @classmethod
    def new_heads(cls, lm: LanguageModel, config: Config, critic: bool) -> dict[str, nn.Module]:
        with seeded(config):
            return {"q": QHeads(lm.hidden_size, lm.model.get_output_embeddings().out_features)}

    @property
    def heads(self) -> QHeads:
        return self.lm.heads["q"]  # type: ignore[return-value]

    def score(self, contexts: Sequence[Context | Decision]) -> tuple[Sequence[Tensor], Tensor | None]:
        out = self.forward(self.lm, contexts, token_heads=["q"])
        scores = []
        for context, plain, states in zip(contexts, out.scores, out.heads["q"], strict=True):
            gains = torch.stack(
                [self._advantage(*pair) for pair in zip(states, context.options, strict=True)]
            )
            scores.append(plain + self.algorithm.ilql.guidance * gains)
        return scores, None

    def _advantage(self, states: Tensor, tokens: Ids) -> Tensor:
        hidden, actions = states[:-1], torch.tensor(tokens, device=states.device)
        return (self.heads.target_q_values(hidden, actions) - self.heads.values(hidden)).sum()

    def sample(
        self, contexts: Sequence[Ids], seeds: Sequence[int], greedy: bool, **options: Any
    ) -> list[Generation]:
        def adjust(logits: Tensor, hidden: Tensor) -> Tensor:
            return self.heads.guide(logits, hidden.float(), self.algorithm.ilql.guidance)

        return super().sample(
            contexts, seeds, greedy, adjust=adjust, top_k=self.algorithm.ilql.top_k, **options
        )

    def stored(self) -> dict[str, Tensor]:
        return super().stored() | dict(self.heads.named_parameters("heads.q"))


class IlqlLearner(Learner):
    """Trains the heads on the data's rewards, and the model on its tokens."""

    policy: GuidedPolicy

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        steps = [_as_written(step) for episode in episodes for step in episode.steps]
        following = [context for episode in episodes for context in self._next_contexts(episode)]

        def loss(minibatch: list[Step], next_values: list[Any], part: list[int]) -> Loss:
            return self._loss([minibatch[i] for i in part], [next_values[i] for i in part])

        reports = []
        for numbers in self.minibatches(episodes, update):
            minibatch = [steps[number] for number in numbers]
            next_values = self._values([following[number] for number in numbers])
            with self.gradient_step() as step:
                parts = partial(self.policy.microbatches, minibatch, None)
                step.accumulate(parts, partial(loss, minibatch, next_values))
            self.policy.heads.move_targets(self.settings.ilql.target_rate)
            reports.append(step.stats)
        return mean_stats(reports, update)

    def _next_contexts(self, episode: Episode) -> list[Ids | None]:
        """The context that follows each step, and None after a true end."""
        last = None
        if episode.final_view and episode.stop != "end" and self.settings.time_limit == "bootstrap":
            last = self.policy.renderer.render(History(episode.steps, episode.final_view)).context
        return [*(step.decision.context for step in episode.steps[1:]), last]

    @torch.no_grad()
    def _values(self, contexts: Sequence[Ids | None]) -> list[float]:
        """The value of each context, and 0 for None."""
        if not (known := [context for context in contexts if context]):
            return [0.0] * len(contexts)
        hidden = self.policy.lm.forward(known, [[] for _ in known]).heads["q"]
        found = iter(self.policy.heads.values(hidden).tolist())
        return [next(found) if context else 0.0 for context in contexts]

    def _loss(self, steps: Sequence[Step], values_after: Sequence[float]) -> Loss:
        heads, settings, decisions = self.policy.heads, self.settings, [step.decision for step in steps]
        contexts, replies = [each.context for each in decisions], [each.options for each in decisions]
        out = self.policy.lm.forward(contexts, replies, token_heads=["q"])
        hidden = torch.cat([states[:-1] for (states,) in out.heads["q"]])
        actions = torch.tensor([token for each in decisions for token in each.tokens], device=hidden.device)
        values = heads.values(hidden)
        # Within a reply, the next state follows the token and no time passes. After it, the next step does.
        lasts = torch.tensor([each.moves for each in decisions]).cumsum(0) - 1
        next_values, discounts = values.detach().roll(-1), torch.ones_like(values)
        next_values[lasts], discounts[lasts] = values.new_tensor(values_after), settings.gamma
        rewards = values.new_tensor([reward for step in steps for reward in step.move_rewards])
        terms = ilql_losses(
            *heads.q_values(hidden, actions),
            target_qs=heads.target_q_values(hidden, actions),
            logprobs=torch.cat([logprobs for (logprobs,) in out.token_logprobs]),
            rewards=rewards * self.config.env.reward_scale,
            discounts=discounts,
            values=values,
            next_values=next_values,
            tau=settings.ilql.expectile,
            beta=0.0,
        )
        total = terms.total(settings.ilql.cql_weight, settings.ilql.awac_weight).sum()
        stats = {f"{name}_loss": (term.sum(), len(term)) for name, term in terms._asdict().items()}
        return Loss(total, len(values), stats)


def _as_written(step: Step) -> Step:
    """A chosen action as if it had been written, since Q-values belong to tokens."""
    return replace(step, decision=replace(step.decision, options=(step.decision.tokens,), choice=None))
