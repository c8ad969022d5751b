"""REINFORCE with the median return of the group as its baseline.

sayso train quickstart algorithm.name=examples.own_algorithm:median_reinforce
"""

from statistics import median

import sayso


def advantages(episodes, settings):
    """One number an episode. A list with one for each move works too."""
    return [
        episode.total_reward
        - median(other.total_reward for other in episodes if other.group == episode.group)
        for episode in episodes
    ]


def loss(moves, settings):
    """One number a move. sayso takes their mean, and adds the entropy bonus and the KL penalty."""
    return -moves.advantages * moves.logprobs


def median_reinforce():
    return sayso.Algorithm(advantages, loss, source="groups")
