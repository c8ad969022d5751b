"""Modules that read hidden states."""

from torch import Tensor, nn


class ValueHead(nn.Module):
    """A critic: [..., hidden_size] to [...]. It starts at zero everywhere."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        last = nn.Linear(256, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.layers = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 256), nn.Tanh(), last)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.layers(hidden).squeeze(-1)
