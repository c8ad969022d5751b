"""The points of each chart, and the line that says what it shows. assets/charts.js draws them."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from sayso.report.comparison import Experiment
from sayso.report.results import SCORES, Split, evaluated
from sayso.report.runs import Run, mean_of

# What each metric shows, or each family of them. The charts come in this order.
CAPTIONS = {
    "success": "The share of episodes that succeeded.",
    "return": "The mean sum of an episode's rewards.",
    "accuracy": "The share of pairs in which the chosen reply scores higher.",
    "margin": "How far the chosen reply scores above the rejected one.",
    "reward/": "The mean of this reward, before weighting, where it applied.",
    "env/": "The mean of what the environment reports under this name.",
    "env/turns": "The mean number of replies in an episode.",
    "env/tool_calls": "The mean number of tool calls in an episode.",
    "env/tool_errors": "The mean number of calls in an episode that were broken, unknown or failed.",
    "env/broken_calls": "The mean number of calls in an episode that could not be read.",
    "env/unknown_tools": "The mean number of calls in an episode that named no tool on offer.",
    "env/tool_exceptions": "The mean number of calls in an episode whose tool raised an error.",
    "env/tool_timeouts": "The mean number of calls in an episode that ran out of time.",
    "chosen_reward": "The mean score of the chosen replies.",
    "rejected_reward": "The mean score of the rejected replies.",
    "reply_tokens": "The mean length of a reply, in tokens.",
    "cut_share": "The share of replies that the length limit cut.",
    "entropy": "How undecided the policy is, in nats a move. Near 0, it stops exploring.",
    "kl": "How far the policy has moved from the reference, in nats an action.",
    "flat_groups": "The share of groups whose returns are all equal, and teach nothing.",
    "mixed_groups": "The share of groups whose members start from different problems.",
    "return_std": "The spread of the returns within an update.",
    "loss": "What the optimiser minimises. In RL it need not fall.",
    "q_loss": "The Q heads' error against their targets.",
    "v_loss": "The value head's expectile error against the Q values.",
    "cql_loss": "The conservative term, which holds down tokens that the data lacks.",
    "awac_loss": "Imitation of the data's tokens, weighted by their advantage.",
    "q_value": "The mean Q value of the actions that were replayed.",
    "explained_variance": "How much of the returns' variance the critic explains. 1 is all.",
    "value_error": "The critic's mean squared error.",
    "grad_norm": "The length of the gradient, before clipping.",
    "clip_share": "The share of moves whose ratio left the clipping range.",
    "ratio_error": "How far an update changes a move's probability: the mean of |ratio − 1|.",
    "first_ratio_error": "The mean of |ratio − 1| before the first optimiser step. It should be 0.",
    "importance_error": "The mean of |w − 1|, where w is the trainer's probability over the actor's.",
    "importance_clip_share": "The share of moves whose importance weight was capped.",
    "policy_lag": "How many updates old the acting weights were.",
    "server_gap": "The mean gap between the server's log-probabilities and the trainer's.",
    "server_gap_max": "The largest gap between the server's log-probabilities and the trainer's.",
    "kl_weight": "The weight of the KL penalty.",
    "lr": "The learning rate.",
    "": "A statistic of the algorithm's own, as a mean over the update.",
}
# The least that the axis of these metrics spans. They are differences of numbers near 1, and so carry the
# rounding errors of such numbers however small they are themselves.
LEAST_SPANS = {
    **dict.fromkeys(
        ("ratio_error", "first_ratio_error", "importance_error", "server_gap", "server_gap_max"), 0.05
    ),
    **dict.fromkeys(("kl", "entropy", "explained_variance", "margin"), 0.01),
    **dict.fromkeys(("loss", "grad_norm", "return_std"), 0.001),
}
NOT_CHARTED = ("update", "steps", "episodes", *(f"eval_{name}" for name in SCORES))


class Point(NamedTuple):
    steps: float
    first: int  # the first and the last update that it stands for
    update: int
    value: float
    low: float | None = None  # of its interval, or of the seeds
    high: float | None = None


class Series(NamedTuple):
    kind: str  # "run", or the "mean" of several beside each "seed", or the split of an evaluation
    experiment: int
    run: str  # whose episodes its points lead to
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    large: bool
    series: list[Series]
    low: float
    high: float
    least_span: float

    @property
    def steady(self) -> bool:
        """Whether all that it would show is a constant, or rounding noise."""
        return not self.large and self.high - self.low <= self.least_span / 1000

    @property
    def level(self) -> float:
        """The value of a steady metric."""
        return self.high if abs(self.high) > self.least_span / 1000 else 0.0

    def data(self) -> dict[str, Any]:
        middle, span = (self.low + self.high) / 2, max(self.high - self.low, self.least_span)
        low = max(middle - span / 2, 0) if self.low >= 0 else middle - span / 2
        whole = self.large and self.name.endswith(("success", "accuracy"))
        return {
            "name": self.name,
            "range": [0, 1] if whole else [low, low + span],
            "series": [each._asdict() for each in self.series],
        }


def span_ends(run: Run, most_points: int) -> list[int]:
    """The last update that each point of a curve stands for. The first is the untrained agent's alone."""
    updates = [int(line["update"]) for line in run.metrics]
    size = max(math.ceil((len(updates) - 1) / (most_points - 1)), 1)
    return updates[:1] + updates[:0:-size][::-1]


def charts(experiments: Sequence[Experiment], ends: Mapping[Run, Sequence[int]]) -> list[Chart]:
    """A large chart for each score, or else for the loss, and a small one for every other metric."""
    logged = dict.fromkeys(name for run in ends for line in run.metrics for name in line)
    results = {(run, split): evaluated(run, split) for run in ends for split in ("validation", "test")}

    def held_out(run: Run, name: str, split: Split) -> list[Point]:
        points = [
            Point(each.steps, each.update, each.update, each.scores[name], *each.intervals.get(name, ()))
            for each in results[run, split]
            if name in each.scores
        ]
        return points[:: -max(math.ceil(len(points) / (len(ends[run]) + 1)), 1)][::-1]

    def in_training(name: str) -> list[Series]:
        return _series(experiments, {run: _curve(run, name, ends[run]) for run in ends})

    found = []
    for name in SCORES:
        if len(ends) > 1:
            series = _series(experiments, {run: held_out(run, name, "validation") for run in ends})
            if any(len(each.points) > 2 for each in series):  # before and after are in the ranking
                found += _chart(
                    f"held-out {name}", f"{CAPTIONS[name]} From evaluation during training.", series, True
                )
            found += _chart(name, f"{CAPTIONS[name]} From training itself.", in_training(name), True)
        else:
            (run,) = ends
            series = [
                Series(split, 0, run.name, held_out(run, name, split)) for split in ("validation", "test")
            ]
            found += _chart(name, CAPTIONS[name], in_training(name) + series, True)
    others = [name for name in logged if name not in (*SCORES, *NOT_CHARTED) and not name.startswith("time_")]
    has_scores = any(name in logged for name in SCORES)
    for name in sorted(others, key=lambda name: list(CAPTIONS).index(_caption_key(name))):
        found += _chart(
            name, CAPTIONS[_caption_key(name)], in_training(name), name == "loss" and not has_scores
        )
    return found


def _caption_key(name: str) -> str:
    return next(key for key in (name, name[: name.find("/") + 1], "") if key in CAPTIONS)


def _chart(name: str, caption: str, series: list[Series], large: bool) -> list[Chart]:
    series = [each for each in series if each.points]
    values = [value for each in series for point in each.points for value in point[3:] if value is not None]
    if not values:
        return []
    low, high = min(values), max(values)
    least_span = max(LEAST_SPANS.get(name, 0), abs(low) / 1000, abs(high) / 1000) or 1
    return [Chart(name, caption, large, series, low, high, least_span)]


def _curve(run: Run, name: str, ends: Sequence[int]) -> list[Point]:
    lines = [line for line in run.metrics if name in line]
    spans = [list(span) for _, span in groupby(lines, lambda line: bisect_left(ends, line["update"]))]
    return [
        Point(span[-1].get("steps", 0), span[0]["update"], span[-1]["update"], _rounded(mean_of(span, name)))
        for span in spans
    ]


def _series(experiments: Sequence[Experiment], points: Mapping[Run, list[Point]]) -> list[Series]:
    """Each experiment's one run or the mean of its seeds, and then the runs that are drawn thin."""
    main, thin = [], []
    for index, experiment in enumerate(experiments):
        runs = [run for run in experiment.runs if points[run]]
        if len(runs) == 1:
            only = runs.pop()
            main.append(Series("run", index, only.name, points[only]))
        elif runs:
            main.append(Series("mean", index, runs[0].name, _mean([points[run] for run in runs])))
        thin += [Series("seed", index, run.name, points[run]) for run in (*runs, *experiment.left_out)]
    return main + thin


def _mean(curves: Sequence[list[Point]]) -> list[Point]:
    """The mean, lowest and highest of the curves, at those steps of the first that all of them cover."""
    start, end = max(curve[0].steps for curve in curves), min(curve[-1].steps for curve in curves)
    shared = [point for point in curves[0] if start <= point.steps <= end]
    steps = [point.steps for point in shared]
    table = np.array(
        [np.interp(steps, [p.steps for p in curve], [p.value for p in curve]) for curve in curves]
    )
    return [
        Point(*point[:3], *map(_rounded, (column.mean(), column.min(), column.max())))
        for point, column in zip(shared, table.T, strict=True)
    ]


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
