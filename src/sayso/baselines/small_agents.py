"""DRRN and the symbolic agent. They run on the CPU, and every worker does the same computation."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sayso.baselines import MEMORY, DrrnNetwork, SymbolicNetwork
from sayso.baselines.simple import Baseline, by_place, candidates_of, chosen
from sayso.config.schema import Config, template_of
from sayso.envs.prompts import get_prompt
from sayso.model import Loss, gradients
from sayso.policies.abridging import abridged
from sayso.policies.base import Objective, PolicyOutputs
from sayso.types import Decision, History, Step

BACKPROPAGATED_STEPS = 20


class SmallAgent(Baseline):
    def __init__(self, network: nn.Module, config: Config) -> None:
        self.network = network
        self.temperature = config.policy.temperature

    @abstractmethod
    def readings(self, steps: Sequence[Step]) -> tuple[list[Tensor], Tensor]:
        """The logits of each step's candidates, and its value, with gradients."""

    def demonstrate(self, situation: History, action: str, finished: bool = True) -> Decision:
        shown, (own,) = super().demonstrate(situation, action), self.decide([situation])
        return replace(own, action=action, choice=shown.choice, distribution=(), logprobs=())

    def update(
        self, steps: Sequence[Step], loss: Objective, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> dict[str, float]:
        readings = PolicyOutputs.of_choices(*self.readings(steps), [step.decision for step in steps])
        return self.descend(loss(readings, range(len(steps))), optimizer, max_norm)

    def descend(
        self, loss: Loss, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> dict[str, float]:
        weights = list(self.network.parameters())
        sums: gradients.Sums = {}
        self.network.zero_grad()
        gradients.accumulate(loss, sums)
        gradients.normalise(weights, float(loss.count))
        norm = gradients.gradient_norm(weights)
        gradients.clip(weights, norm, max_norm)
        return gradients.means(sums) | gradients.step(optimizer, norm)

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters("network"))


class DrrnAgent(SmallAgent):
    """Samples from the softmax of its Q-values."""

    network: DrrnNetwork

    def __init__(self, network: DrrnNetwork, config: Config) -> None:
        super().__init__(network, config)
        self.wording, history = config.prompt, config.prompt.history
        shown = history if isinstance(history, int) else {"auto": 1, "all": None}[history]
        self.prompt = get_prompt(template_of(config), shown)

    def text(self, situation: History) -> str:
        views = [step.view for step in situation.steps] + [situation.view]
        views = [abridged(view, self.wording) for view in views[-(self.prompt.history or 0) :]]
        taken = situation.steps[len(situation.steps) + 1 - len(views) :]
        return self.prompt.render(views, [step.decision.action for step in taken])

    @torch.no_grad()
    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        texts = [self.text(situation) for situation in situations]
        q_values = self.network(texts, [candidates_of(situation.view) for situation in situations])
        return [
            chosen(situation, q / self.temperature, greedy, prompt=text, values=(float(q.max()),))
            for situation, text, q in zip(situations, texts, q_values, strict=True)
        ]

    def readings(self, steps: Sequence[Step]) -> tuple[list[Tensor], Tensor]:
        texts = [step.decision.prompt for step in steps]
        q_values = self.network(texts, [candidates_of(step.view) for step in steps])
        return [q / self.temperature for q in q_values], torch.zeros(len(steps))


class SymbolicAgent(SmallAgent):
    """A decision holds the view's numbers as its context, and the mission as its prompt."""

    network: SymbolicNetwork

    @torch.no_grad()
    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        images = [tuple(situation.view.info["image"].ravel().tolist()) for situation in situations]
        missions = [situation.view.goal or "" for situation in situations]
        before = [each.steps[-1].decision.memory[1] if each.steps else (0.0,) * MEMORY for each in situations]
        after = self.network.remember(self._perceive(images, missions), torch.tensor(before))
        logits, values = self.network.judge(after)
        return [
            chosen(
                situation,
                by_place(logits[row], candidates_of(situation.view)) / self.temperature,
                greedy,
                prompt=missions[row],
                context=images[row],
                continues=len(situation.steps) % BACKPROPAGATED_STEPS > 0,
                values=(float(values[row]),),
                memory=(before[row], tuple(after[row].tolist())),
            )
            for row, situation in enumerate(situations)
        ]

    def values(self, situations: Sequence[History]) -> list[float]:
        # A final view may offer no action, and its value depends on none.
        asked = [replace(each, view=replace(each.view, actions=("",))) for each in situations]
        return [decision.values[0] for decision in self.decide(asked)]

    def readings(self, steps: Sequence[Step]) -> tuple[list[Tensor], Tensor]:
        decisions = [step.decision for step in steps]
        percepts = self._perceive([each.context for each in decisions], [each.prompt for each in decisions])
        logits, values = self.network.judge(self._unroll(percepts, decisions))
        rows = [by_place(row, candidates_of(step.view)) for row, step in zip(logits, steps, strict=True)]
        return [row / self.temperature for row in rows], values

    def _perceive(self, images: Sequence[Sequence[int]], missions: Sequence[str]) -> Tensor:
        side = round((len(images[0]) // 3) ** 0.5)
        return self.network.perceive(torch.tensor(images).view(-1, side, side, 3), missions)

    def _unroll(self, percepts: Tensor, decisions: Sequence[Decision]) -> Tensor:
        """The memory after each step. A run of consecutive steps starts from the memory that was recorded."""
        runs: list[list[int]] = []
        for row, decision in enumerate(decisions):
            if not (row and decision.continues and decision.memory[0] == decisions[row - 1].memory[1]):
                runs.append([])
            runs[-1].append(row)
        runs.sort(key=len, reverse=True)
        memories = torch.tensor([decisions[run[0]].memory[0] for run in runs])
        found, order = [], []
        for depth in range(len(runs[0])):
            rows = [run[depth] for run in runs if depth < len(run)]
            memories = self.network.remember(percepts[rows], memories[: len(rows)])
            found.append(memories)
            order += rows
        return torch.cat(found)[torch.tensor(order).argsort()]
