"""Run folders as a report reads them, and which of them repeat one experiment."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from sayso.errors import UsageError
from sayso.report.text import shortened

FORMAT = 1

# Runs that differ in these alone repeat one experiment.
SAME_EXPERIMENT = (
    *("seed", "output", "updates", "workers", "checkpoint", "eval", "distributed", "log"),
    *("model.device", "model.token_budget", "model.gradient_checkpointing", "env.parallel"),
)
MAIN_KEYS = ("model.name", "env.id", "algorithm.name")
LABEL_KEYS = 4  # a label names every setting that differs, up to this many
# Means over the episodes that ended in an update, which therefore weighs as much as it has episodes.
OUTCOMES = ("success", "return")

Metrics = dict[str, float]


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, str]  # by dotted key, as one would write them on the command line
    metrics: list[Metrics]  # a line an update, with its finite numbers alone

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
    weights = [(line.get("episodes") or 1.0) if name in OUTCOMES else 1.0 for line in lines]
    return fmean([line[name] for line in lines], weights)


def read_run(path: Path) -> Run:
    return Run(path, _read_settings(path), list(_read_metrics(path / "metrics.jsonl")))


def experiments(runs: Sequence[Run]) -> list[Experiment]:
    incidental = tuple(f"{key}." for key in SAME_EXPERIMENT)
    keys = [key for key in differing(runs) if not f"{key}.".startswith(incidental)]
    groups = _grouped(runs, keys)
    named = keys if len(keys) <= LABEL_KEYS else _telling([group[0] for group in groups], keys)
    return [Experiment(_label(group[0], named, len(keys) - len(named)), group) for group in groups]


def differing(runs: Sequence[Run]) -> list[str]:
    counts = Counter(setting for run in runs for setting in run.settings.items())
    return list(dict.fromkeys(key for (key, _), count in counts.items() if count < len(runs)))


def _grouped(runs: Sequence[Run], keys: Sequence[str]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(map(run.settings.get, keys))].append(run)
    return list(groups.values())


def _telling(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    """Of many differences, the main ones and as many more as tell these runs apart."""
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


def _read_metrics(path: Path) -> Iterator[Metrics]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, 1):
        if line.strip() and (found := parse_line(line, path, number)):
            numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
            if "update" not in numbers:
                raise UsageError(f'{path} is damaged: line {number} has no "update"')
            yield numbers


def _read_settings(folder: Path) -> dict[str, str]:
    path = folder / "config.yaml"
    if not path.is_file():
        inside = any(folder.glob("*/config.yaml"))
        hint = f" To compare the runs in it, give {folder / '*'}" if inside else ""
        raise UsageError(f"{folder} is not a run folder: there is no {path}.{hint}")
    try:
        tree = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    if not isinstance(tree, dict):
        raise UsageError(f"{path} holds no settings")
    if tree.get("format", FORMAT) != FORMAT:
        raise UsageError(f"{path} has format {tree['format']}; this sayso reads {FORMAT}. Upgrade sayso.")
    return dict(_written(tree))


def _written(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _written(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
            yield f"{prefix}{key}", text
