"""Where a run stands."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    """All of it is plain JSON. With the weights and the optimiser, it decides the rest of the run."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # within the epoch
    best: float | None = None
    held: dict[str, Any] = field(default_factory=dict)  # the method's own: rollouts, a pool, the KL weight

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch = 0
