"""Shuffled minibatches that keep together the steps that share a path of tokens."""

import random
from collections import defaultdict
from collections.abc import Sequence

from sayso.types import Episode

# A minibatch of one repeated prompt would teach nothing about telling prompts apart.
FEWEST_PATHS = 8


def bundle_steps(episodes: Sequence[Episode], minibatch: int, together: str = "step") -> list[list[int]]:
    """Bundles of step numbers, which are counted through all the episodes.

    A bundle never divides a growing history, a group's steps from one prompt, or what `together` names.
    Equal prompts of different groups are bundled up to an eighth of a minibatch.
    """
    by_root: dict[object, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    number = 0
    for episode in episodes:
        root: object = None
        if together == "group":
            root = ("group", episode.group)
        elif together == "episode" and not all(step.decision.continues for step in episode.steps[1:]):
            root = ("episode", number)
        for step in episode.steps:
            if root is None or (together == "step" and not step.decision.continues):
                root = step.decision.context or number
            by_root[root][episode.group].append(number)
            number += 1
    bundles: list[list[int]] = []
    for groups in by_root.values():
        bundles.append([])
        for steps in groups.values():
            if bundles[-1] and len(bundles[-1]) + len(steps) > minibatch // FEWEST_PATHS:
                bundles.append([])
            bundles[-1] += steps
    return bundles


def shuffle_bundles(bundles: Sequence[list[int]], minibatch: int, seed: int) -> list[list[int]]:
    """Minibatches of about `minibatch` steps and of even size, so that no small one is left over."""
    total = sum(map(len, bundles))
    count = -(-total // minibatch)
    batches: list[list[int]] = [[] for _ in range(count)]
    placed = 0
    for bundle in random.Random(seed).sample(bundles, len(bundles)):
        batches[placed * count // total] += bundle
        placed += len(bundle)
    return [batch for batch in batches if batch]
