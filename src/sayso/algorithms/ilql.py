"""Implicit language Q-learning: an agent whose tokens are guided by Q-values, and its learner."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sayso.algorithms.learner import Learner, Stats, prepare
from sayso.config.schema import Config
from sayso.functional import guided_logits, ilql_terms
from sayso.functional.ilql import q_of_actions
from sayso.model import Generation, LanguageModel, Loss, Output
from sayso.policies.language import LanguagePolicy
from sayso.training.optimizer import ScheduledOptimizer
from sayso.types import Decision, Episode, Ids, Step

WIDTH = 256


class QHeads(nn.Module):
    """From [..., H] to [..., 1 + 4 V]: the value, two Q-values a token, and their two slow copies."""

    def __init__(self, hidden_size: int, vocabulary: int) -> None:
        super().__init__()
        self.value = _head(hidden_size, 1)
        self.qs = nn.ModuleList(_head(hidden_size, vocabulary) for _ in range(2))
        self.targets = copy.deepcopy(self.qs).requires_grad_(False)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([head(hidden) for head in (self.value, *self.qs, *self.targets)], dim=-1)

    @staticmethod
    def parts(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[N, 1 + 4 V] as the values [N], the Q-values [2, N, V] and the targets [2, N, V]."""
        qs = outputs[:, 1:].unflatten(-1, (4, -1)).transpose(0, 1)
        return outputs[:, 0], qs[:2], qs[2:]


def _head(inputs: int, outputs: int) -> nn.Module:
    last = nn.Linear(WIDTH, outputs)
    nn.init.zeros_(last.weight)  # so that untrained heads guide nothing
    nn.init.zeros_(last.bias)
    # The tanh tames a few huge features, such as GPT-2's, which would drown those that tell states apart.
    # One after the hidden layer would saturate, as the conservative term pushes most Q-values far down.
    return nn.Sequential(nn.Tanh(), nn.LayerNorm(inputs), nn.Linear(inputs, WIDTH), nn.ReLU(), last)


class GuidedAgent(LanguagePolicy):
    def __init__(self, lm: LanguageModel, reference: LanguageModel | None, config: Config) -> None:
        super().__init__(lm, reference, config)
        self.settings = config.algorithm.ilql

    def score(self, pending: Sequence[Decision]) -> tuple[Sequence[Tensor], Sequence[Tensor] | None]:
        out = self.read(self.lm, pending, token_heads=["q"])
        scores = []
        for decision, plain, outputs in zip(pending, out.scores, out.heads["q"], strict=True):
            gains = torch.stack([_advantage(*pair) for pair in zip(outputs, decision.options, strict=True)])
            scores.append(plain + self.settings.guidance * gains)
        return scores, None

    def sample(
        self, contexts: Sequence[Ids], seeds: Sequence[int], greedy: bool, **options: Any
    ) -> list[Generation]:
        def adjust(logits: Tensor, hidden: Tensor) -> Tensor:
            values, _, targets = QHeads.parts(self.lm.heads["q"](hidden.float()))
            return guided_logits(logits, targets, values, self.settings.guidance)

        return super().sample(contexts, seeds, greedy, adjust=adjust, top_k=self.settings.top_k, **options)

    def stored(self) -> dict[str, Tensor]:
        return super().stored() | {
            name: x for name, x in self.parameters().items() if name.startswith("heads.")
        }


def _advantage(outputs: Tensor, tokens: Ids) -> Tensor:
    values, _, targets = QHeads.parts(outputs[:-1])
    return (q_of_actions(targets, torch.tensor(tokens, device=values.device)).amin(0) - values).sum()


class IlqlLearner(Learner):
    def __init__(self, config: Config, optimiser: ScheduledOptimizer, agent: GuidedAgent) -> None:
        super().__init__(config, optimiser)
        self.agent = agent
        self.settings = config.algorithm

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        episodes = prepare(self.agent, episodes, self.config.env.reward_scale)
        steps = [_as_written(step) for episode in episodes for step in episode.steps]
        following = [
            after for each in episodes for after in (*(step.decision for step in each.steps[1:]), None)
        ]

        def step(numbers: list[int]) -> Stats:
            afterwards = self._values([following[number] for number in numbers])
            stats = self._step([steps[number] for number in numbers], afterwards)
            self._move_targets()
            return stats

        return self.epochs(episodes, update, step)

    @torch.no_grad()
    def _values(self, decisions: Sequence[Decision | None]) -> list[float]:
        """The value before each decision, and 0 for the None that follows an episode's last."""
        contexts = [decision.context for decision in decisions if decision]
        found = iter(self.agent.lm.forward(contexts, [[] for _ in contexts]).heads["q"] if contexts else ())
        return [float(next(found)[0]) if decision else 0.0 for decision in decisions]

    def _step(self, steps: Sequence[Step], afterwards: Sequence[float]) -> Stats:
        settings = self.settings.ilql

        def loss(out: Output, places: Sequence[int]) -> Loss:
            outputs = [heads for (heads,) in out.heads["q"]]
            values, qs, targets = QHeads.parts(torch.cat([heads[:-1] for heads in outputs]))
            # Within a reply the next state follows the token. After its last, it is the next step's.
            ahead = [
                [*heads[1:-1, 0].tolist(), afterwards[p]] for heads, p in zip(outputs, places, strict=True)
            ]
            own = [steps[place] for place in places]
            terms = ilql_terms(
                logprobs=torch.cat([logprobs for (logprobs,) in out.token_logprobs]),
                actions=torch.tensor(
                    [token for s in own for token in s.decision.tokens], device=values.device
                ),
                rewards=values.new_tensor([reward for step in own for reward in step.move_rewards]),
                discounts=values.new_tensor(
                    [x for step in own for x in [1.0] * (step.decision.moves - 1) + [self.settings.gamma]]
                ),
                qs=qs,
                target_qs=targets,
                values=values,
                next_values=values.new_tensor([value for row in ahead for value in row]),
                tau=settings.expectile,
                beta=0.0,
            )
            stats = {f"{name}_loss": (term.sum().item(), len(term)) for name, term in terms._asdict().items()}
            return Loss(terms.total(settings.cql_weight, settings.awac_weight).sum(), len(values), stats)

        return self.agent.lm.update(
            [step.decision.context for step in steps],
            [step.decision.options for step in steps],
            loss,
            self.optimiser.torch,
            max_grad_norm=self.config.optimizer.max_grad_norm,
            token_heads=["q"],
        )

    @torch.no_grad()
    def _move_targets(self) -> None:
        weights = self.agent.parameters()
        for name, weight in weights.items():
            if name.startswith("heads.q.targets."):
                weight.lerp_(weights[name.replace(".targets.", ".qs.")], self.settings.ilql.target_rate)


def _as_written(step: Step) -> Step:
    """Q-values belong to tokens, so a chosen action is learned as if it had been written."""
    return replace(step, decision=replace(step.decision, options=(step.decision.tokens,), choice=None))
