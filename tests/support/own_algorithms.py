"""Algorithms as users write them."""

import json
import os
from pathlib import Path

import sayso
from sayso.algorithms import clipped_loss, grpo_advantages


def spying(together, log):
    """Writes what each call of the loss saw into a file of its process."""

    def loss(moves, settings):
        with Path(log, str(os.getpid())).open("a") as file:
            print(json.dumps(getattr(moves, together).tolist()), file=file)
        return clipped_loss(moves, settings)

    return sayso.Algorithm(grpo_advantages, loss, together=together)


def drifting():
    """GRPO, which also reports how far each action's log-probability is from the reference's."""

    def loss(moves, settings):
        drifts = moves.sum_by(moves.logprobs - moves.reference_logprobs, moves.step)
        losses = clipped_loss(moves, settings)
        return sayso.Loss(losses.sum(), len(losses), {"drift": (drifts.sum(), len(drifts))})

    return sayso.Algorithm(grpo_advantages, loss, reference=True)


def picky():
    def check(config):
        if config.algorithm.epochs < 3:
            raise sayso.UsageError("needs more epochs")

    return sayso.Algorithm(grpo_advantages, check=check)
