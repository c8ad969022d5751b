"""Optimiser steps on gradients that were accumulated over minibatches."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

from sayso.compat.classic.engine import Engine
from sayso.model import gradients

log = logging.getLogger("sayso")
T = TypeVar("T")


class Updates:
    """Steps the optimiser after every `accumulation` parts. A part's loss has the weight `share`."""

    def __init__(
        self, engine: Engine, optimizer: torch.optim.Optimizer, accumulation: int, clip: float | None
    ) -> None:
        self.engine = engine
        self.optimizer = optimizer
        self.accumulation = accumulation
        self.share = 1 / accumulation
        self.clip = clip
        self.pending = 0

    def groups(self, parts: Sequence[T]) -> Iterator[Sequence[T]]:
        """Runs of parts that belong to one update, and so can share a pass. Call `count` after each."""
        while parts:
            room = self.accumulation - self.pending
            yield parts[:room]
            parts = parts[room:]

    def count(self, parts: int = 1) -> bool:
        """Note that these parts' gradients were added, and say whether they completed an update."""
        self.pending += parts
        if self.pending < self.accumulation:
            return False
        self.flush()
        return True

    def flush(self) -> None:
        """Step on the mean of the pending parts. Without a gradient, not even momentum moves a weight."""
        stepped: list[Any] = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        if gradients.gradients(stepped):
            gradients.normalise(stepped, self.pending / self.accumulation)
            if gradients.clip_and_step(self.optimizer, self.clip, self.engine.lm.parallel)["skipped"]:
                log.warning("A gradient was not finite, so its update was skipped.")
        gradients.take_gradients([*stepped, *self.engine.model.parameters()])
        self.pending = 0
