"""Evaluation: playing held-out seeds, and the means and intervals of the results."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any, TypeVar

from sayso.envs.contract import plain
from sayso.rollouts.runner import RolloutRunner
from sayso.seeds import derive_seed
from sayso.types import Episode

T = TypeVar("T")

Z = NormalDist().inv_cdf(0.975)
LONGEST_EARLY_EPISODE = 256  # steps; a run waits for longer ones only once training has been as long


def held_out_starts(first_seed: int, episodes: int, run_seed: int, samples: int = 1) -> list[tuple[int, int]]:
    """Each of `episodes` consecutive seeds, with each of `samples` streams for the policy's draws."""
    streams = [derive_seed(run_seed, "evaluation")]
    streams += [derive_seed(run_seed, "evaluation", sample) for sample in range(1, samples)]
    return list(itertools.product(range(first_seed, first_seed + episodes), streams))


def play(
    runner: RolloutRunner, starts: Sequence[tuple[int, int]], trained_steps: int | None = None
) -> list[Episode]:
    """An episode from each seed and stream, in their order, played to its end.

    Given the steps that a run has trained for, it gives none at all if one is too long to wait for.
    """
    longest, played = None, {}
    if trained_steps is not None:
        longest = max(LONGEST_EARLY_EPISODE, trained_steps // runner.envs.settings.count)
    with runner.policy.frozen():
        for each in runner.play(starts, longest):
            if each.stop == "open":
                return []
            played[each.seed, each.stream] = each.episode()
    return [played[start] for start in starts]


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Means with their 95% intervals, and the same for each task where the environment names tasks.

    The episodes come in the order of their seeds. Repeats of a problem do not count as new samples.
    """
    problems = _problems(episodes)
    has_success = all(episode.has_success for episode in episodes)
    summary = _summary(episodes, problems) | {"has_success": has_success, "held_out": None}
    infos = [episode.steps[0].view.info for episode in episodes]
    if all(isinstance(info.get("held_out"), bool) for info in infos):
        summary["held_out"] = all(info["held_out"] for info in infos)
    if summary["held_out"] is False:
        summary["note"] = "This result is on training rows: none are held out."
    if all(isinstance(info.get("task"), str) for info in infos):
        tasks = _grouped(range(len(episodes)), [info["task"] for info in infos])
        summary["tasks"] = {
            task: _summary([episodes[at] for at in places], [problems[at] for at in places])
            for task, places in sorted(tasks.items())
        }
    return summary


def pass_at_k(episodes: Sequence[Episode], samples: int) -> dict[str, Any]:
    """The chance that at least one of k episodes from a seed succeeds, for k = 1, 2, 4, ... and `samples`.

    It is estimated without bias, as the share of all sets of k among a seed's episodes that hold a success.
    """
    seeds = _grouped(
        zip(episodes, _problems(episodes), strict=True), [each.seed for each in episodes]
    ).values()
    failures = [sum(not episode.succeeded for episode, _ in played) for played in seeds]
    problems, result = [played[0][1] for played in seeds], dict[str, Any]()
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        chances = [1 - math.comb(count, k) / math.comb(samples, k) for count in failures]
        result |= {f"pass@{k}": fmean(chances), f"pass@{k}_interval": share_interval(chances, problems)}
    return result


def kl_summary(runner: RolloutRunner, episodes: Sequence[Episode]) -> dict[str, Any]:
    """The KL from the reference, in nats an action. It is empty where the agent has no reference."""
    steps = [step for episode in episodes for step in episode.steps]
    decisions = [step.decision for step in runner.policy.annotate(steps)]
    if not decisions[0].reference:
        return {}
    gaps = [decision.kl for decision in decisions]
    problems = [
        key for episode, key in zip(episodes, _problems(episodes), strict=True) for _ in episode.steps
    ]
    return {"kl": fmean(gaps), "kl_interval": mean_interval(gaps, problems)}


def describe(found: dict[str, Any]) -> str:
    """The text that `sayso eval` prints for a summary. It gives success only where that is defined."""
    passes = [name for name in found if re.fullmatch(r"pass@\d+", name)]
    names = ["success"] * found.get("has_success", False) + ["return", "kl", "accuracy", "margin"]
    unit = "pairs" if "pairs" in found else "episodes"

    def figure(summary: dict[str, Any], name: str) -> str:
        interval = summary[f"{name}_interval"]
        return f"{name} {summary[name]:.3f}" + (" ({:.3f} to {:.3f})".format(*interval) if interval else "")

    def line(summary: dict[str, Any]) -> str:
        figures = ", ".join(figure(summary, name) for name in names if name in summary)
        episodes, problems = summary[unit], summary["problems"]
        repeats = (
            f" of {problems} distinct problem{'s' if problems > 1 else ''}" if problems < episodes else ""
        )
        return f"{figures} over {episodes} {unit}{repeats}"

    tasks = [f"  {task}: {line(summary)}" for task, summary in found.get("tasks", {}).items()]
    notes = [found["note"]] if "note" in found else []
    if passes:
        chances = ", ".join(figure(found, name) for name in passes)
        notes.insert(
            0, chances if found["has_success"] else "There is no pass@k, since success is not defined."
        )
    return "\n".join([f"{line(found)}, with 95% intervals", *tasks, *notes])


def _summary(episodes: Sequence[Episode], problems: Sequence[Hashable]) -> dict[str, Any]:
    successes = [float(episode.succeeded) for episode in episodes]
    returns = [episode.total_reward for episode in episodes]
    return_interval = share_interval if set(returns) <= {0, 1} and len(returns) > 1 else mean_interval
    return {
        "success": fmean(successes),
        "return": fmean(returns),
        "episodes": len(episodes),
        "problems": len(set(problems)),
        "length": fmean(len(episode.steps) for episode in episodes),
        "success_interval": share_interval(successes, problems),
        "return_interval": return_interval(returns, problems),
    }


def _problems(episodes: Sequence[Episode]) -> list[Hashable]:
    """For each episode, a key that it shares with the other episodes of the same problem.

    That is `info["problem_id"]` where the environment gives it, and otherwise the first view.
    """
    views = [episode.steps[0].view for episode in episodes]
    given = [plain(view.info.get("problem_id")) for view in views]
    if all(isinstance(key, str | int) for key in given):
        return given
    openings: list[Hashable] = [
        (view.observation, view.goal, frozenset(view.actions or ())) for view in views
    ]
    # One opening hides the real problem, as in a guessing game, so each seed is a new sample.
    return openings if len(set(openings)) > 1 else [episode.seed for episode in episodes]


def share_interval(outcomes: Sequence[float], problems: Sequence[Hashable]) -> list[float]:
    """Wilson's 95% interval for the mean of 0s and 1s, with the sample size that repeated problems leave."""
    share, clusters = fmean(outcomes), _grouped(outcomes, problems).values()
    squares = sum(len(cluster) ** 2 for cluster in clusters)
    distinct = len(outcomes) ** 2 / squares  # Kish's effective number of problems
    between = math.fsum((sum(cluster) - share * len(cluster)) ** 2 for cluster in clusters) / squares
    # The part of an outcome's variance that repeats do not average away: 1 if a problem always ends alike.
    # A few problems can hide it, so Wilson's Z² imagined ones pull the estimate towards 1.
    part = min(between / (share * (1 - share)), 1.0) if 0 < share < 1 else 1.0
    count = min(distinct * (distinct + Z**2) / (distinct * part + Z**2), len(outcomes))
    # A continuity correction, since a few problems move the share in coarse steps. It is 0 without repeats.
    slack = (1 / count - 1 / len(outcomes)) / 2
    return [_wilson_lower(share - slack, count), 1 - _wilson_lower(1 - share - slack, count)]


def _wilson_lower(share: float, count: float) -> float:
    if share <= 0:
        return 0.0
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
    return (share + Z**2 / (2 * count) - reach) / (1 + Z**2 / count)


def mean_interval(numbers: Sequence[float], problems: Sequence[Hashable]) -> list[float] | None:
    """Student's 95% interval for a mean, from a jackknife over problems. One problem gives none."""
    mean, clusters = fmean(numbers), _grouped(numbers, problems).values()
    if len(clusters) < 2:
        return None
    # How far the mean moves when one problem is left out.
    shifts = [(math.fsum(each) - mean * len(each)) / (len(numbers) - len(each)) for each in clusters]
    error = math.sqrt((len(shifts) - 1) * fmean(shift**2 for shift in shifts))
    distinct = len(numbers) ** 2 / sum(len(cluster) ** 2 for cluster in clusters)
    reach = _student_quantile(max(round(distinct) - 1, 1)) * error
    return [mean - reach, mean + reach]


def _student_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t: a table, then the Cornish-Fisher series, which is within 0.003."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    return Z + 2.3723 / degrees + 2.8225 / degrees**2 + 2.5558 / degrees**3


def _grouped(values: Iterable[T], keys: Iterable[Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for value, key in zip(values, keys, strict=True):
        groups[key].append(value)
    return groups
