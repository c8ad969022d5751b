"""BabyAI's standard recurrent agent, which reads the grid and not the text."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.policies.base import MOST_ACTIONS, PolicyOutputs, candidates_of, choose, logits_by_place
from sayso.policies.small import VOCABULARY, WIDTH, SmallPolicy, encode_texts
from sayso.types import Decision, History, Step

MEMORY = 2 * WIDTH  # an LSTM's output and cell
BACKPROPAGATED_STEPS = 20


class SymbolicNetwork(nn.Module):
    """Convolutions over the grid, conditioned on the mission by FiLM, and an LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.mission_reader = nn.GRU(WIDTH, WIDTH)
        self.eye = nn.Sequential(
            *_convolution(3, 2), nn.MaxPool2d(2), *_convolution(WIDTH, 3), nn.MaxPool2d(2)
        )
        self.films = nn.ModuleList([_Film(), _Film()])
        self.lstm = nn.LSTMCell(WIDTH, WIDTH)
        self.actor = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, MOST_ACTIONS))
        self.critic = nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(-2))

    def perceive(self, images: Tensor, missions: Sequence[str]) -> Tensor:
        """From views [N, x, y, 3] and their missions to [N, WIDTH]."""
        mission = encode_texts(missions, self.embedding, self.mission_reader)
        seen = self.eye(images.float().permute(0, 3, 1, 2))
        for film in self.films:
            seen = film(seen, mission)
        return seen.amax(dim=(2, 3))

    def remember(self, percepts: Tensor, memories: Tensor) -> Tensor:
        """The memories [N, MEMORY] one step later."""
        return torch.cat(self.lstm(percepts, memories.split(WIDTH, dim=-1)), dim=-1)

    def judge(self, memories: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [N, MOST_ACTIONS] and values [N]."""
        return self.actor(memories[:, :WIDTH]), self.critic(memories[:, :WIDTH])


class _Film(nn.Module):
    """Two convolutions, whose result the mission scales and shifts."""

    def __init__(self) -> None:
        super().__init__()
        self.before = nn.Sequential(*_convolution(WIDTH, 3), nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
        self.modulation = nn.Linear(WIDTH, 2 * WIDTH)
        self.after = nn.Sequential(_norm(), nn.ReLU())

    def forward(self, seen: Tensor, mission: Tensor) -> Tensor:
        scale, shift = self.modulation(mission)[..., None, None].chunk(2, dim=1)
        return self.after(self.before(seen) * scale + shift)


def _convolution(inputs: int, size: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, WIDTH, size, padding=1), _norm(), nn.ReLU()]


def _norm() -> nn.Module:
    # With the original's batch norm, an action's probability would depend on the rest of its batch.
    return nn.GroupNorm(8, WIDTH)


class SymbolicPolicy(SmallPolicy):
    """Its decisions hold the grid's numbers as their context, and the mission as their prompt."""

    network: SymbolicNetwork
    new_network = SymbolicNetwork

    @classmethod
    def check(cls, config: Config) -> None:
        if config.data.path:
            raise UsageError("policy.kind=symbolic reads the grid, which data.path does not hold")

    @classmethod
    def check_view(cls, config: Config, view: View) -> None:
        super().check_view(config, view)
        if not hasattr(view.info.get("image"), "shape"):
            raise UsageError(
                f'policy.kind=symbolic reads minigrid\'s info["image"], which {config.env.id} lacks'
            )

    @torch.no_grad()
    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        images = [tuple(history.view.info["image"].ravel().tolist()) for history in histories]
        missions = [history.view.goal or "" for history in histories]
        before = [each.steps[-1].decision.memory[1] if each.steps else (0.0,) * MEMORY for each in histories]
        after = self.network.remember(self._perceive(images, missions), torch.tensor(before))
        outputs, values = self.network.judge(after)
        return [
            choose(
                history,
                self._logits(outputs[row], history.view),
                greedy,
                prompt=missions[row],
                context=images[row],
                continues=len(history.steps) % BACKPROPAGATED_STEPS > 0,
                values=(float(values[row]),),
                memory=(before[row], tuple(after[row].tolist())),
            )
            for row, history in enumerate(histories)
        ]

    def values(self, histories: Sequence[History]) -> list[float]:
        # A final view may offer no action, and its value depends on none.
        asked = [replace(each, view=replace(each.view, actions=("",))) for each in histories]
        return [decision.values[0] for decision in self.act(asked)]

    def evaluate(self, steps: Sequence[Step]) -> PolicyOutputs:
        decisions = [step.decision for step in steps]
        percepts = self._perceive([each.context for each in decisions], [each.prompt for each in decisions])
        outputs, values = self.network.judge(self._unroll(percepts, decisions))
        logits = [self._logits(row, step.view) for row, step in zip(outputs, steps, strict=True)]
        return PolicyOutputs.of_choices(logits, values, decisions)

    def _logits(self, outputs: Tensor, view: View) -> Tensor:
        return logits_by_place(outputs, candidates_of(view)) / self.temperature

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
