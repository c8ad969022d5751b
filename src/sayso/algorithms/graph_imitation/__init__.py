"""Graph imitation: the policy imitates the shortest paths to a win that its own episodes have found.

Start at source.py, which plays and draws each update's steps. Each other file adds one idea:

    graph.py        merges the episodes of a level, and finds its shortest paths
    hindsight.py    learns from the wins what achieving a goal looks like
    forms.py        finds the other goals that the levels achieved, and weighs the lessons
    exploration.py  follows imagined goals where the real one is too hard
"""

from functools import partial

from pydantic import NonNegativeInt

from sayso.algorithms.base import Algorithm, no_advantages
from sayso.algorithms.graph_imitation.graph import check_view
from sayso.algorithms.graph_imitation.source import ShortestPaths
from sayso.algorithms.sft import imitation_loss
from sayso.config.schema import LANGUAGE_KINDS, Config
from sayso.errors import UsageError


def graph_imitation(hindsight: bool = True, explore: bool = True, retries: NonNegativeInt = 3) -> Algorithm:
    """`explore` needs `hindsight`. `retries` limits how often a won level is played again."""
    source = partial(ShortestPaths, hindsight=hindsight, explore=explore, retries=retries)
    return Algorithm(no_advantages, imitation_loss, source=source, check=_check, check_view=check_view)


def _check(config: Config) -> None:
    if config.policy.kind not in LANGUAGE_KINDS:
        raise UsageError(f"graph_imitation needs a language model, not policy.kind={config.policy.kind}")
    if config.prompt.history not in (1, "auto"):
        raise UsageError("graph_imitation learns from one observation at a time. Set prompt.history=1.")
    if config.algorithm.kl_target is not None:
        raise UsageError(
            "graph_imitation does not measure the KL of its play. Leave out algorithm.kl_target."
        )
