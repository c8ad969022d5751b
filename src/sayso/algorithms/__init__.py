"""The learning algorithms. Each is the function NAME in the file NAME.py, and returns an `Algorithm`.

The names here are those that an algorithm of the user's own may build on.
"""

from sayso.algorithms.base import Algorithm, Moves, clipped_loss
from sayso.algorithms.grpo import grpo_advantages
from sayso.rollouts.sources import Groups, Segments, Source
from sayso.types import Batch

__all__ = ["Algorithm", "Batch", "Groups", "Moves", "Segments", "Source", "clipped_loss", "grpo_advantages"]
