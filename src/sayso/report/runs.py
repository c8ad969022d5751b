"""Run folders as a report reads them."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from sayso.config.loading import read_yaml
from sayso.config.sharing import shareable
from sayso.errors import UsageError
from sayso.files import flatten
from sayso.report.metrics import OUTCOMES, Metrics, Watcher, watched
from sayso.report.text import as_text
from sayso.runs.folder import RunFolder
from sayso.runs.identity import Identity


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    name: str  # no other run of the page has it
    settings: dict[str, str]  # those that may be shown, by dotted key, as on the command line
    private: dict[str, str]  # the same keys with their true values, to compare but never to show
    metrics: list[Metrics]  # the `watched` line of each update
    evaluations: list[dict[str, Any]]
    identity: Identity
    has_success: bool
    approximate: bool  # some successes and returns come from a log without figures of the policy's own

    @property
    def finished(self) -> bool:
        planned = self.settings.get("updates", "")
        return bool(self.metrics) and not (planned.isdecimal() and self.reached("update") < int(planned))

    @property
    def plays(self) -> bool:
        """Whether the environment had a part in it. A run on a data set may never open its `env.id`."""
        return self.settings.get("data.path", "null") == "null" or any(
            "return" in line or "eval_return" in line for line in (*self.metrics, *self.evaluations)
        )

    def reached(self, name: str) -> float:
        return self.metrics[-1].get(name, 0) if self.metrics else 0

    def total(self, name: str) -> float:
        return math.fsum(line.get(name, 0.0) for line in self.metrics)


def mean_of(lines: Sequence[Metrics], name: str) -> float:
    """A metric's mean over updates. For success and return, an update weighs as much as it has episodes."""
    weights = [(line.get("episodes") or 1.0) if name in OUTCOMES else 1.0 for line in lines]
    return fmean([line[name] for line in lines], weights)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """The runs, each named by its folder, with as many folders above it as tell them apart."""
    paths = [os.path.abspath(folder) for folder in folders]
    names = [os.path.basename(path) for path in paths]
    if len(set(names)) < len(names):  # The folders above those that differ may name the user.
        names = [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
    return [_read_run(folder, name) for folder, name in zip(folders, names, strict=True)]


def _read_run(path: Path, name: str) -> Run:
    settings, private = shown_and_private(_read_settings(path))
    lines = read_metrics(path)
    evaluations = _read_evaluations(path, lines[-1]["update"] if lines else 0)
    # Runs of sayso 0.1.0, and those with eval.curve=false, log only the episodes that ended in each update.
    older = list(takewhile(lambda line: "policy_return" not in line, lines))
    approximate = any("return" in line for line in older)
    if approximate:
        _estimate_outcomes(older, path / "episodes.jsonl", settings)
    has_success = Watcher([*(lines[len(older) :] or lines), *evaluations]).has_success
    metrics = [watched(line | {"has_success": has_success}) for line in lines]
    return Run(
        path,
        name,
        settings,
        private,
        metrics,
        evaluations,
        Identity.read(RunFolder(path)),
        has_success,
        approximate,
    )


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


def _read_evaluations(folder: Path, last_update: float) -> list[dict[str, Any]]:
    path, lines = folder / "evaluations.jsonl", []
    for number, found in _read_log(path):
        if not isinstance(found.get("update"), int):
            raise UsageError(f'{path} is damaged: line {number} has no "update"')
        lines.append(found)
    return [line for line in lines if line["update"] <= last_update]


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.yaml"
    if not path.is_file():
        inside = any(folder.glob("*/config.yaml"))
        hint = f" To compare the runs in it, give {folder / '*'}" if inside else ""
        raise UsageError(f"{folder} is not a run folder: there is no {path}.{hint}")
    return read_yaml(path)


def shown_and_private(tree: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Settings as they may be shown, and the true values under the same keys."""
    shown = {key: as_text(value) for key, value in flatten(shareable(tree)) if value != {}}
    leaves = list(flatten(tree))
    # A dict that is withheld as a whole has one key, under which all its leaves belong.
    private = {
        key: as_text([leaf for leaf in leaves if f"{leaf[0]}.".startswith(f"{key}.")]) for key in shown
    }
    return shown, private
