"""Accuracy and margin on held-out pairs."""

from collections.abc import Collection
from contextlib import closing
from statistics import fmean
from typing import Any, Literal

import torch

from sayso.algorithms.base import Algorithm
from sayso.algorithms.preferences import wins
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import problem_key
from sayso.policies.base import Policy
from sayso.rollouts.environments import Environments
from sayso.rollouts.pair_source import Pairs
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Source
from sayso.training.evaluation import mean_interval, share_interval
from sayso.training.trained_rows import row_digest


@torch.no_grad()
def measure_pairs(
    source: Source,
    algorithm: Algorithm,
    split: Literal["validation", "test"],
    count: int,
    trained: Collection[str] = (),
) -> dict[str, Any]:
    """Means and 95% intervals, over the first `count` pairs of a split that are not among `trained`."""
    assert isinstance(source, Pairs)
    assert algorithm.score is not None
    held_out = getattr(source.splits, split)
    unseen = [pair for pair in held_out if row_digest(pair.problem) not in trained]
    pairs = (unseen or held_out or source.splits.training)[:count]
    episodes = [
        episode for place, pair in enumerate(pairs) for episode in source.episodes(pair, place, place)
    ]
    with source.policy.frozen():
        chosen, rejected = torch.tensor(algorithm.score(source.policy, episodes)).view(-1, 2).T
    margins, outcomes = (chosen - rejected).tolist(), wins(chosen - rejected).tolist()
    problems = [problem_key(pair.problem) for pair in pairs]
    result = {
        "accuracy": fmean(outcomes),
        "margin": fmean(margins),
        "pairs": len(pairs),
        "problems": len(set(problems)),
        "accuracy_interval": share_interval(outcomes, problems),
        "margin_interval": mean_interval(margins, problems),
        "held_out": bool(unseen),
    }
    if not unseen:
        why = "the model has seen all their prompts" if held_out else "none are held out"
        result["note"] = f"This result is on training rows: {why}."
    elif left_out := len(held_out) - len(unseen):
        result["note"] = f"Pairs left out, since the model has trained on their prompts: {left_out}."
    return result


def measure_test_pairs(
    policy: Policy, algorithm: Algorithm, config: Config, group: Group, count: int, trained: Collection[str]
) -> dict[str, Any]:
    """What `sayso eval` reports, for a policy that has no trainer."""
    with closing(Environments(config.env, 1, group, config.distributed.timeout)) as envs:
        source = algorithm.make_source(RolloutRunner(policy, envs), config)
        return measure_pairs(source, algorithm, "test", count, trained)
