"""What a run achieved, and what went wrong in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

from sayso.envs.factory import built_in_factory
from sayso.report.metrics import Finding, Metrics, findings
from sayso.report.runs import Run, mean_of
from sayso.report.sample import Sample
from sayso.report.text import counted, figure

# The problems of `sayso eval`, those of evaluation during training, and training's own.
Split = Literal["test", "validation", "training"]
SCORES = ("success", "return", "accuracy", "margin")  # what a run is judged by, the most telling first


@dataclass(frozen=True)
class Result:
    """The scores of a run's agent at one point of training."""

    split: Split
    update: int
    steps: float
    scores: dict[str, float]
    intervals: dict[str, list[float]] = field(default_factory=dict)
    episodes: int = 0  # or pairs; 0 where the log does not say
    problems: int = 0
    held_out: bool = True


def evaluated(run: Run, split: Split) -> list[Result]:
    """A run's results on one split, in order. Of several for one update, the largest counts."""
    stored = [line for line in run.evaluations if line.get("split") == split]
    if split == "validation":  # version 0.1 kept these in metrics.jsonl alone
        stored += [
            line | {name: line.get(f"eval_{name}") for name in SCORES} | {"episodes": 0}
            for line in run.metrics
        ]
    results = sorted(
        (_result(run, split, line) for line in stored), key=lambda each: (each.update, each.episodes)
    )
    return list({each.update: each for each in results if each.scores}.values())


def _result(run: Run, split: Split, line: dict[str, Any]) -> Result:
    names = [name for name in SCORES if isinstance(line.get(name), int | float)]
    scores = {name: line[name] for name in names if name != "success" or run.has_success}
    intervals = {name: line[f"{name}_interval"] for name in scores if line.get(f"{name}_interval")}
    counts = line.get("pairs") or line.get("episodes") or 0, line.get("problems") or 0
    return Result(
        split,
        line["update"],
        line.get("steps", 0),
        scores,
        intervals,
        *counts,
        line.get("held_out") is not False,
    )


def trained(lines: Sequence[Metrics]) -> Result:
    """Each score's mean over the last tenth of the lines that have it. Without any, the loss's."""
    measured = {name: [line for line in lines if name in line] for name in (*SCORES, "loss")}
    names = [name for name in SCORES if measured[name]] or ["loss"] * bool(measured["loss"])
    scores = {name: mean_of(measured[name][-math.ceil(len(measured[name]) / 10) :], name) for name in names}
    return Result("training", int(lines[-1]["update"]), lines[-1].get("steps", 0), scores, held_out=False)


def achievements(run: Run) -> list[list[Result]]:
    """The first and the last result on each split that measured a trained agent, the most telling first.

    A split may have just one result. Training's own figures stand in where no evaluation does.
    """
    splits = [
        found for split in ("test", "validation") if (found := evaluated(run, split)) and found[-1].update
    ]
    splits.sort(key=lambda found: (found[-1].held_out, not found[0].update, found[-1].update), reverse=True)
    if not splits and run.metrics and (last := trained(run.metrics)).scores:
        first = [line for line in run.metrics[:-1] if last.scores.keys() & line.keys()][:1]
        splits = [[trained(first), last] if first else [last]]
    return [found[:1] + found[1:][-1:] for found in splits]


def headline(results: Sequence[Result]) -> str:
    """One sentence on a split's first and last result."""
    first, last = results[0], results[-1]
    name = next(iter(last.scores))
    start = f"On {problems_of(last)}, {name}"
    if first is last or name not in first.scores:
        return f"{start} is {figure(last.scores[name])}."
    old, new = figure(first.scores[name]), figure(last.scores[name])
    if old == new:
        return f"{start} stayed at {new}."
    if name not in first.intervals or name not in last.intervals:
        return f"{start} went from {old} to {new}."
    (old_low, old_high), (low, high) = first.intervals[name], last.intervals[name]
    if low > old_high or high < old_low:
        return f"{start} {'rose' if low > old_high else 'fell'} from {old} to {new}."
    return f"{start} went from {old} to {new}, but the intervals overlap."


def problems_of(result: Result) -> str:
    """What a result was measured on."""
    if result.split == "training":
        return (
            "training's own data"
            if result.scores.keys() & {"accuracy", "loss"}
            else "training's own problems"
        )
    if not result.held_out:
        return "training rows, not held-out ones"
    if not result.episodes:  # version 0.1 did not say whether they were held out
        return "the problems of evaluation during training"
    text = counted(result.episodes, "held-out pair" if "accuracy" in result.scores else "held-out episode")
    return (
        f"{text} of {counted(result.problems, 'problem')}" if 0 < result.problems < result.episodes else text
    )


def scale(name: str, results: Sequence[Result]) -> tuple[float, float]:
    """The ends of an axis that has room for this score of all the results, with its intervals."""
    values = [
        x
        for each in results
        if name in each.scores
        for x in (each.scores[name], *each.intervals.get(name, ()))
    ]
    low, high = min([0, *values]), max([name in ("success", "accuracy"), *values])
    return low, high if high > low else low + 1


def meaning(run: Run, scores: Sequence[str], sample: Sample) -> str:
    """What the first of these scores means in this run."""
    if "accuracy" in scores:
        return (
            "Accuracy is the share of pairs in which the chosen reply scores above the rejected one. "
            "The margin is the mean gap between their scores."
        )
    if "return" not in scores:
        return "This run learns from a data set and plays no episodes, so it has neither success nor return."
    if "success" not in scores:
        return (
            "The return is the sum of an episode's rewards. Success is not defined here: "
            'the environment gives no info["success"], and the returns are not all 0 or 1.'
        )
    binary = bool(sample.returns) and all(span == (won, won) for won, span in sample.returns.items())
    factory = built_in_factory(run.settings.get("env.id", ""))
    rule = "its return is 1" if binary else "the environment or its reward function says so"
    sentence = f"An episode is a success when {(factory and factory.success_means) or rule}."
    earned = [
        f"{'successes' if won else 'failures'} earned {' to '.join(dict.fromkeys(map(figure, span)))}"
        for won, span in sorted(sample.returns.items(), reverse=True)
    ]
    return sentence if binary or not earned else f"{sentence} In training, {', and '.join(earned)}."


def troubles(run: Run) -> list[Finding]:
    """All that went wrong in a run, by the update in which it began."""
    identity, done = run.identity, int(run.reached("update"))
    found = findings(run.metrics) + _decline(run.metrics)
    for update in (change["update"] for change in identity.changes if change["changed"]):
        sentence = f"After update {update}, the run's code, data or settings changed: see its identity.json."
        found.append(Finding(update + 1, sentence))
    if run.metrics and not run.finished:
        state = "stopped on an error" if identity.failed else "is unfinished"
        found.append(Finding(done, f"The run {state} after update {done} of {run.settings['updates']}."))
    return sorted(found, key=lambda finding: finding.update)


def _decline(metrics: Sequence[Metrics]) -> list[Finding]:
    """A finding if the return ends far below its best stretch."""
    lines = [line for line in metrics if "return" in line]
    returns, size = [line["return"] for line in lines], max(len(lines) // 10, 3)
    if len(lines) < 2 * size:
        return []
    ends = range(len(lines), size - 1, -max(size // 10, 1))
    peak, last = max(fmean(returns[end - size : end]) for end in ends), fmean(returns[-size:])
    # A return's variance: from the changes between neighbouring updates, but at least that of its sample.
    changes = fmean((later - earlier) ** 2 / 2 for earlier, later in pairwise(returns))
    sampling = fmean(line.get("return_std", 0) ** 2 / (line.get("episodes") or 1) for line in lines)
    error = math.sqrt(2 * max(changes, sampling) / size)
    if peak - last <= max(4 * error, (max(returns) - min(returns)) / 4, 1e-6 * abs(last)):
        return []
    update = 1 + max(line["update"] for line in lines if line["return"] >= peak - (peak - last) / 4)
    sentence = (
        f"From update {update}, the return fell from {figure(peak)} to {figure(last)}: "
        "lower optimizer.lr, or set eval.every to keep the best checkpoint."
    )
    return [Finding(update, sentence)]
