"""Graph imitation: the policy imitates the shortest paths to a win that its own episodes have found.

graph.py merges a level's episodes. hindsight.py learns what winning a goal looks like, and forms.py finds
the other goals that the levels achieved. exploration.py plays with imagined goals. Start at source.py.
"""

from functools import partial

from pydantic import NonNegativeInt

from sayso.algorithms.base import Algorithm, no_advantages
from sayso.algorithms.graph_imitation.source import ShortestPaths
from sayso.algorithms.sft import imitation_loss
from sayso.config.schema import LANGUAGE_KINDS, Config
from sayso.errors import UsageError


def graph_imitation(hindsight: bool = True, explore: bool = True, retries: NonNegativeInt = 3) -> Algorithm:
    """`explore` needs `hindsight`. `retries` limits how often a won level is played again."""
    source = partial(ShortestPaths, hindsight=hindsight, explore=explore, retries=retries)
    return Algorithm(no_advantages, imitation_loss, source=source, check=_check)


def _check(config: Config) -> None:
    if config.policy.kind not in LANGUAGE_KINDS:
        raise UsageError(f"graph_imitation needs a language model, not policy.kind={config.policy.kind}")
    if config.prompt.history not in (1, "auto"):
        raise UsageError("graph_imitation learns from one observation at a time. Set prompt.history=1.")
