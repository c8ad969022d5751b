"""Run folders as a report reads them, and which of them repeat one experiment."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from sayso.config.loading import is_incidental, read_yaml
from sayso.config.sharing import shareable
from sayso.errors import UsageError
from sayso.files import flatten
from sayso.report.metrics import OUTCOMES, Metrics, watched
from sayso.report.text import shortened

MAIN_KEYS = ("model.name", "env.id", "algorithm.name")
LABEL_KEYS = 4  # a label names every setting that differs, up to this many


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, str]  # those that may be shown, by dotted key, as on the command line
    private: dict[str, str]  # the same keys with their true values, to compare but never to show
    metrics: list[Metrics]  # the `watched` line of each update
    has_success: bool
    approximate: bool  # some successes and returns come from a log without figures of the policy's own

    @property
    def name(self) -> str:
        return Path(os.path.abspath(self.path)).name

    def reached(self, name: str) -> float:
        return self.metrics[-1].get(name, 0.0) if self.metrics else 0.0

    def total(self, name: str) -> float:
        return math.fsum(line.get(name, 0.0) for line in self.metrics)

    def final(self, name: str) -> float | None:
        """The mean over the last tenth of the updates that have this metric."""
        lines = [line for line in self.metrics if name in line]
        return mean_of(lines[-math.ceil(len(lines) / 10) :], name) if lines else None


@dataclass(frozen=True)
class Experiment:
    label: str  # the settings in which it differs from the others
    runs: list[Run]


def mean_of(lines: Sequence[Metrics], name: str) -> float:
    """A metric's mean over updates. For success and return, an update weighs as much as it has episodes."""
    weights = [(line.get("episodes") or 1.0) if name in OUTCOMES else 1.0 for line in lines]
    return fmean([line[name] for line in lines], weights)


def read_run(path: Path) -> Run:
    settings, private = _read_settings(path)
    lines = read_metrics(path)
    # Runs of sayso 0.1.0, and those with eval.curve=false, log only the episodes that ended in each update.
    older = list(takewhile(lambda line: "policy_return" not in line, lines))
    approximate = any("return" in line for line in older)
    if approximate:
        _estimate_outcomes(older, path / "episodes.jsonl", settings)
    has_success = all(line.get("has_success", True) for line in lines[len(older) :] or lines)
    metrics = [watched(line | {"has_success": has_success}) for line in lines]
    return Run(path, settings, private, metrics, has_success, approximate)


class _Played(NamedTuple):
    update: int  # in which it ended
    seed: int
    length: int
    outcome: tuple[float, float]  # success and return
    demonstrated: bool
    judged: bool  # its success is known to be the environment's own verdict


def _estimate_outcomes(lines: list[Metrics], log: Path, settings: Mapping[str, str]) -> None:
    """Give these lines the policy's success and return, as far as the episodes in `log` can tell them."""
    episodes = [episode for episode in _read_played(log) if episode.update <= lines[-1]["update"]]
    whole_log = len(episodes) == sum(line.get("episodes", 0) for line in lines)
    # These logs do not say whether the environment judged success, so showing it takes evidence.
    binary = all(episode.outcome[1] in (0, 1) for episode in episodes)
    if whole_log and not binary and not any(episode.judged for episode in episodes):
        for line in lines:
            line["has_success"] = False
    cloning = int(settings.get("algorithm.clone_updates", 0))
    episodes = [episode for episode in episodes if episode.update > cloning]
    if settings.get("policy.kind") == "language" and episodes and all(each.demonstrated for each in episodes):
        return
    count, steps = (int(settings.get(key, 0)) for key in ("env.count", "algorithm.steps"))
    grouped = len({episode.seed for episode in episodes}) < len(episodes)
    if grouped or not (whole_log and count and steps):  # Groups end in the update that begins them.
        for line in lines[cloning:]:
            line |= {f"policy_{name}": line.get(name) for name in (*OUTCOMES, "episodes")}
        return
    # Each environment takes `steps` steps an update, and its seeds lie `count` apart. That dates each start.
    clocks, begun = [0] * count, defaultdict(list)
    for episode in episodes:
        begun[clocks[episode.seed % count] // steps].append(episode.outcome)
        clocks[episode.seed % count] += episode.length
    # An update counts once all the episodes that began in it have ended, the long ones too.
    pooled: list[tuple[float, float]] = []
    for update, line in enumerate(lines[cloning : cloning + min(clocks) // steps]):
        pooled += begun[update]
        if len(pooled) >= count:  # Most updates begin only a few episodes, too few for a point.
            success, reward = map(fmean, zip(*pooled, strict=True))
            line |= {"policy_success": success, "policy_return": reward, "policy_episodes": len(pooled)}
            pooled = []


def _read_played(log: Path) -> Iterator[_Played]:
    for number, episode in _read_log(log):
        try:
            steps, outcome = episode["steps"], (float(episode["success"]), float(episode["return"]))
            demonstrated = not (steps[0].get("probabilities") or steps[0].get("logprobs"))
            is_babyai = str(steps[0].get("snapshot")).startswith("grid1 ")
            judged = is_babyai or outcome[0] != (outcome[1] > 0)
            yield _Played(
                int(episode["update"]), int(episode["seed"]), len(steps), outcome, demonstrated, judged
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"{log} is damaged: line {number} is not an episode") from error


def experiments(runs: Sequence[Run]) -> list[Experiment]:
    """Group the runs that differ only in their seed, or in settings that a resumed run may change."""
    keys = [key for key in differing(runs) if key != "seed" and not is_incidental(key)]
    groups = _grouped(runs, keys)
    named = keys if len(keys) <= LABEL_KEYS else _distinguishing([group[0] for group in groups], keys)
    labels = [_label(group[0], named, len(keys) - len(named)) for group in groups]
    # Withheld values all look alike, so such an experiment also gets the name of its first run.
    return [
        Experiment(f"{label} ({group[0].name})" if labels.count(label) > 1 else label, group)
        for label, group in zip(labels, groups, strict=True)
    ]


def differing(runs: Sequence[Run]) -> list[str]:
    """The keys whose values are not the same in all runs."""
    counts = Counter(setting for run in runs for setting in run.private.items())
    return list(dict.fromkeys(key for (key, _), count in counts.items() if count < len(runs)))


def _grouped(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(map(run.private.get, keys))].append(run)
    return list(groups.values())


def _distinguishing(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Choose the main keys, and as many more as it takes to tell these runs apart."""
    chosen = [key for key in MAIN_KEYS if key in keys]
    while len(_grouped(runs, chosen)) < len(runs):
        chosen.append(max(keys, key=lambda key: len(_grouped(runs, [*chosen, key]))))
    return chosen


def _label(run: Run, keys: Sequence[str], more: int) -> str:
    if not keys:
        return run.settings.get("algorithm.name", run.name)
    parts = [
        f"{key}={shortened(run.settings[key], 120)}" if key in run.settings else f"no {key}" for key in keys
    ]
    return ", ".join(parts) + (f" (and {more} more)" if more else "")


def parse_line(line: bytes, path: Path, number: int) -> dict[str, Any] | None:
    """A line of a log, or None for a last line that is still being written."""
    try:
        found = json.loads(line, parse_constant=lambda name: None)
    except ValueError:
        found = None
    if isinstance(found, dict):
        return found
    if line.endswith(b"\n"):
        raise UsageError(f"{path} is damaged: line {number} is not a JSON object")
    return None


def _read_log(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole line of a log, with its number."""
    if not path.exists():
        return
    with path.open("rb") as log:
        for number, line in enumerate(log, 1):
            if line.strip() and (found := parse_line(line, path, number)):
                yield number, found
            if not line.endswith(b"\n"):  # A running trainer may add its rest, which is no line of its own.
                return


def read_metrics(folder: Path) -> list[Metrics]:
    """The lines of a run's metrics.jsonl, with their finite numbers alone."""
    path, lines = folder / "metrics.jsonl", []
    for number, found in _read_log(path):
        lines.append({name: value for name, value in found.items() if isinstance(value, int | float)})
        if "update" not in lines[-1]:
            raise UsageError(f'{path} is damaged: line {number} has no "update"')
    return lines


def _read_settings(folder: Path) -> tuple[dict[str, str], dict[str, str]]:
    """A run's settings as they may be shown, and the true values under the same keys."""
    path = folder / "config.yaml"
    if not path.is_file():
        inside = any(folder.glob("*/config.yaml"))
        hint = f" To compare the runs in it, give {folder / '*'}" if inside else ""
        raise UsageError(f"{folder} is not a run folder: there is no {path}.{hint}")
    tree = read_yaml(path)
    shown = {key: _as_text(value) for key, value in flatten(shareable(tree)) if value != {}}
    leaves = list(flatten(tree))
    # A dict that is withheld as a whole has one key, under which all its leaves belong.
    private = {
        key: _as_text([leaf for leaf in leaves if f"{leaf[0]}.".startswith(f"{key}.")]) for key in shown
    }
    return shown, private


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
