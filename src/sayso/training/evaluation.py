"""Playing held-out levels, and what the results say."""

import math
from collections.abc import Iterator, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any

from sayso.rollouts.runner import OpenEpisode, RolloutRunner
from sayso.seeds import derive_seed
from sayso.types import Episode

Z = NormalDist().inv_cdf(0.975)


def play(player: RolloutRunner, first_seed: int, episodes: int, run_seed: int) -> list[Episode]:
    """One episode on each of `episodes` consecutive seeds, played to its end however long that takes."""
    seeds = iter(range(first_seed, first_seed + episodes))
    stream = derive_seed(run_seed, "evaluation")
    with player.agent.frozen():
        games = sorted(_finished(player, seeds, stream), key=lambda game: game.seed)
        return [game.episode() for game in games]


def _finished(player: RolloutRunner, seeds: Iterator[int], stream: int) -> Iterator[OpenEpisode]:
    playing: list[OpenEpisode] = []
    while True:
        free = sorted(set(range(player.envs.count)) - {game.index for game in playing})
        playing += player.start({index: (seed, stream) for index, seed in zip(free, seeds, strict=False)})
        if not playing:
            return
        player.advance(playing, player.decide(playing))
        yield from (game for game in playing if game.stop != "open")
        playing = [game for game in playing if game.stop == "open"]


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Means with their 95% intervals, and the same for each task where the environment names tasks."""
    summary = _summary(episodes)
    tasks = [episode.steps[0].view.info.get("task") for episode in episodes]
    if all(isinstance(task, str) for task in tasks):
        summary["tasks"] = {
            task: _summary([episode for episode, own in zip(episodes, tasks, strict=True) if own == task])
            for task in sorted(set(map(str, tasks)))
        }
    return summary


def kl_summary(player: RolloutRunner, episodes: Sequence[Episode]) -> dict[str, Any]:
    """The KL from the reference, in nats an action. It is empty where the agent has no reference."""
    steps = [step for episode in episodes for step in episode.steps]
    decisions = [step.decision for step in player.agent.annotate(steps)]
    if not decisions[0].reference:
        return {}
    gaps = [decision.kl for decision in decisions]
    return {"kl": fmean(gaps), "kl_interval": _mean_interval(gaps)}


def _summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    success = fmean(episode.succeeded for episode in episodes)
    returns = [episode.total_reward for episode in episodes]
    return {
        "success": success,
        "return": fmean(returns),
        "episodes": len(episodes),
        "length": fmean(len(episode.steps) for episode in episodes),
        "success_interval": _wilson_interval(success, len(episodes)),
        "return_interval": _mean_interval(returns),
    }


def _wilson_interval(share: float, count: int) -> list[float]:
    centre = share + Z**2 / (2 * count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return [max(0.0, min(share, (centre - reach) / scale)), min(1.0, max(share, (centre + reach) / scale))]


def _mean_interval(numbers: Sequence[float]) -> list[float] | None:
    if len(numbers) < 2:
        return None
    reach = Z * stdev(numbers) / math.sqrt(len(numbers))
    return [fmean(numbers) - reach, fmean(numbers) + reach]
