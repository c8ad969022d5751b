"""Which runs repeat one experiment, and how experiments rank after equal training."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from sayso.config.loading import is_incidental
from sayso.config.schema import Config
from sayso.report.results import SCORES, Result, Split, achievements, evaluated, problems_of, trained
from sayso.report.runs import Run, shown_and_private
from sayso.report.text import counted, shortened

LABEL_KEYS = 4  # a label names every setting that differs, up to this many
# Where more differ, these come first.
MAIN_KEYS = (
    *("model.name", "env.id", "algorithm.name", "policy.kind", "data.path"),
    *("optimizer.lr", "model.lora.rank", "algorithm.kl", "algorithm.group_size", "env.count"),
)


@dataclass(frozen=True, eq=False)
class Experiment:
    label: str  # the settings in which it differs from the others
    runs: list[Run]  # those that count, each with another seed
    left_out: dict[Run, str]  # the others, each with the reason

    @property
    def steps(self) -> float:
        return fmean(run.reached("steps") for run in self.runs)

    def own(self, results: dict[Run, Result]) -> list[Result]:
        return [results[run] for run in self.runs if run in results]


@dataclass(frozen=True)
class Comparison:
    experiments: list[Experiment]  # the best first
    results: dict[Run, Result]  # of the runs that are ranked
    score: str  # which ranks them

    @property
    def starts(self) -> dict[Run, Result]:
        """The results before training, where they were measured as the ranked ones were."""
        found = {run: evaluated(run, result.split)[:1] for run, result in self.results.items()}
        return {run: first for run, results in found.items() for first in results if not first.update}

    @property
    def ends(self) -> dict[Run, Result]:
        """The last held-out results, where those came after unequal training and so cannot rank the runs."""
        found = {run: achievements(run) for run, result in self.results.items() if result.split == "training"}
        return {run: splits[0][-1] for run, splits in found.items() if splits and splits[0][-1].held_out}

    @property
    def headline(self) -> str:
        """One sentence on what the ranking compares."""
        results = list(self.results.values())
        if not results:
            return "No update has finished yet."
        last = max(results, key=lambda result: result.steps)
        if last.split == "training" or len({result.steps for result in results}) == 1:
            when = counted(last.steps, "step")
        else:
            when = f"{counted(last.update, 'update')} of equally many episodes"
        where = problems_of(min(results, key=lambda result: result.held_out))
        if all(result.held_out for result in results) and len(set(map(problems_of, results))) > 1:
            where = "held-out problems"
        return f"Ranked by {self.score} on {where}, after {when}."

    def scores(self, experiment: Experiment, name: str) -> list[float]:
        return [result.scores[name] for result in experiment.own(self.results) if name in result.scores]

    def merit(self, experiment: Experiment) -> list[float]:
        """What ranks an experiment: its mean score, and then its other scores."""
        sign = -1 if self.score == "loss" else 1
        found = [self.scores(experiment, name) for name in (self.score, *SCORES)]
        return [sign * fmean(scores) if scores else -math.inf for scores in found]

    def rank(self, experiment: Experiment) -> int:
        """Its place, from 1. Experiments that are level share one."""
        return 1 + sum(self.merit(other) > self.merit(experiment) for other in self.experiments)


def compare(runs: Sequence[Run]) -> Comparison:
    """Rank the experiments at the last step that each has reached. Runs that are behind do not count."""
    experiments = _experiments(runs)
    leading = [run for each in experiments for run in _furthest(each.runs) if run.metrics]
    # A run that has only begun must not pull the comparison back to its start.
    leading = [run for run in leading if run.finished] or leading
    steps, updates = (min((run.reached(name) for run in leading), default=1) for name in ("steps", "update"))
    ranked = [
        run
        for each in experiments
        for run in each.runs
        if run.reached("steps") >= steps and (run.finished or run.reached("update") >= updates)
    ]
    results = (
        _after_equal_training(ranked, "test", steps)
        or _at_equal_steps(ranked, "validation", steps)
        or _after_equal_training(ranked, "validation", steps)
        or _in_training(ranked, steps)
    )
    known = {name: sum(name in result.scores for result in results.values()) for name in SCORES}
    score = max(known, key=known.__getitem__) if any(known.values()) else "loss"
    comparison = Comparison([_without_laggards(each, ranked) for each in experiments], results, score)
    return replace(comparison, experiments=sorted(comparison.experiments, key=comparison.merit, reverse=True))


def _furthest(runs: Sequence[Run]) -> list[Run]:
    most = max(run.reached("update") for run in runs)
    return [run for run in runs if run.reached("update") == most]


def _without_laggards(experiment: Experiment, ranked: Sequence[Run]) -> Experiment:
    runs = [run for run in experiment.runs if run in ranked] or _furthest(experiment.runs)
    behind = {
        run: f"has only {counted(run.reached('update'), 'update')}"
        for run in experiment.runs
        if run not in runs
    }
    return Experiment(experiment.label, runs, behind | experiment.left_out)


def _after_equal_training(runs: Sequence[Run], split: Split, steps: float) -> dict[Run, Result]:
    """Each run's first result from `steps` on, if all of these came after equal steps or equal episodes."""
    found = {}
    for run in runs:
        if not (later := [each for each in evaluated(run, split) if each.update and each.steps >= steps]):
            return {}
        found[run] = later[0]
    # Where whole episodes are played, the agent decides how many steps they take.
    budgets = {
        (result.update, sum(line.get("episodes", 0) for line in run.metrics[: result.update]))
        for run, result in found.items()
    }
    equal_episodes = len(budgets) == 1 and all(episodes for _, episodes in budgets)
    return found if equal_episodes or len({result.steps for result in found.values()}) == 1 else {}


def _at_equal_steps(runs: Sequence[Run], split: Split, steps: float) -> dict[Run, Result]:
    """Each run's result at the last step that all their evaluations reach, read off between two of them."""
    curves = {run: [each for each in evaluated(run, split) if each.update] for run in runs}
    if not all(curves.values()):
        return {}
    steps = min([steps, *(curve[-1].steps for curve in curves.values())])
    if not steps or any(curve[0].steps > steps for curve in curves.values()):
        return {}
    return {run: _interpolated(curve, steps) for run, curve in curves.items()}


def _interpolated(curve: Sequence[Result], steps: float) -> Result:
    later = next(each for each in curve if each.steps >= steps)
    if later.steps == steps:
        return later
    earlier = curve[curve.index(later) - 1]
    share = (steps - earlier.steps) / (later.steps - earlier.steps)
    scores = {
        name: (1 - share) * earlier.scores.get(name, end) + share * end for name, end in later.scores.items()
    }
    return replace(later, steps=steps, scores=scores, intervals={})


def _in_training(runs: Sequence[Run], steps: float) -> dict[Run, Result]:
    lines = {run: [line for line in run.metrics if line.get("steps", 0) <= steps] for run in runs}
    return {run: trained(lines[run]) for run in runs if lines[run]}


def _experiments(runs: Sequence[Run]) -> list[Experiment]:
    """Group the runs that differ only in their seed, or in settings that a resumed run may change."""
    keys = [key for key in differing(runs) if key != "seed" and not is_incidental(key)]
    groups = [version for group in _grouped(runs, keys) for version in _versions(group)]
    named = keys if len(keys) <= LABEL_KEYS else _distinguishing([group[0] for group in groups], keys)
    labels = [_label(group[0], named, len(keys) - len(named)) for group in groups]
    experiments = []
    for label, group in zip(labels, groups, strict=True):
        # One seed gives one result, however often it is run.
        seeds = [max(same, key=lambda run: run.reached("update")) for same in _grouped(group, ["seed"])]
        repeats = {run: f"repeats seed {setting(run, 'seed')}" for run in group if run not in seeds}
        # Withheld values and versions of code look alike, so such an experiment gets its first run's name.
        experiments.append(
            Experiment(f"{label} ({group[0].name})" if labels.count(label) > 1 else label, seeds, repeats)
        )
    return experiments


def differing(runs: Sequence[Run]) -> list[str]:
    """The keys whose values are not the same in all runs."""
    keys = dict.fromkeys(key for run in runs for key in run.private)
    return [key for key in keys if len(_grouped(runs, [key])) > 1]


@cache
def _defaults() -> tuple[dict[str, str], dict[str, str]]:
    """The settings, shown and private, of a run that was stored before a key existed."""
    return shown_and_private(Config().model_dump())


def setting(run: Run, key: str) -> str | None:
    return run.settings.get(key, _defaults()[0].get(key))


def _grouped(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.private.get(key, _defaults()[1].get(key)) for key in keys)].append(run)
    return list(groups.values())


def _versions(runs: list[Run]) -> list[list[Run]]:
    """Split runs of equal settings by their code and data, if one seed was trained on several versions."""
    versions = defaultdict(list)
    for run in runs:
        versions[str((run.identity.code, run.identity.inputs))].append(run)
    retrained = sum(len(_grouped(each, ["seed"])) for each in versions.values()) > len(
        _grouped(runs, ["seed"])
    )
    return list(versions.values()) if retrained else [runs]


def _distinguishing(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Choose the main keys, and as many more as help a reader to tell these runs apart."""

    def labels(chosen: Sequence[str]) -> int:
        return len({_label(run, chosen, 0) for run in runs}) if chosen else 1

    chosen = [key for key in MAIN_KEYS if key in keys and labels([key]) > 1][:LABEL_KEYS]
    while labels(chosen) < labels(keys):
        chosen.append(max((key for key in keys if key not in chosen), key=lambda key: labels([*chosen, key])))
    return chosen


def _label(run: Run, keys: Sequence[str], more: int) -> str:
    if not keys:
        return run.settings.get("algorithm.name", run.name)
    parts = [f"{key}={shortened(value, 120)}" for key in keys if (value := setting(run, key)) is not None]
    return ", ".join(parts or [f"no {keys[0]}"]) + (f" (and {more} more)" if more else "")
