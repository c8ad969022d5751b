"""DRRN, which reads the prompt, and BabyAI's standard network, which reads the grid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sayso.baselines.words import VOCABULARY, read

WIDTH = 128
MEMORY = 2 * WIDTH  # an LSTM's output and cell
MOST_ACTIONS = 64  # for a head that has an output for each place in the list of actions


class DrrnNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.state_reader = nn.GRU(WIDTH, WIDTH)
        self.action_reader = nn.GRU(WIDTH, WIDTH)
        self.judge = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, states: Sequence[str], candidates: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each state, the Q-values of its candidates, [C]."""
        counts = [len(actions) for actions in candidates]
        told = read(states, self.embedding, self.state_reader).repeat_interleave(torch.tensor(counts), dim=0)
        offered = read(
            [each for actions in candidates for each in actions], self.embedding, self.action_reader
        )
        return list(self.judge(torch.cat([told, offered], dim=-1)).squeeze(-1).split(counts))


class SymbolicNetwork(nn.Module):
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
        mission = read(missions, self.embedding, self.mission_reader)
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
