"""From metrics to the lines and bands of a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sayso.report.runs import Run, mean_of

MOST_POINTS = 150


@dataclass(frozen=True)
class Line:
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Curve:
    """An experiment's metric. The mean and band cover the stretch that all its runs have."""

    runs: list[Line]
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def curve(runs: Sequence[Run], name: str, axis: str) -> Curve | None:
    lines = [line for run in runs if (line := _line(run, name, axis))]
    if not lines:
        return None
    start, end = max(line.x[0] for line in lines), min(line.x[-1] for line in lines)
    # Runs whose episodes differ in length reach an update after different numbers of steps.
    x = np.unique(np.concatenate([line.x for line in lines]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > MOST_POINTS:
        x = np.linspace(start, end, MOST_POINTS)
    table = np.array([np.interp(x, line.x, line.y) for line in lines])
    return Curve(lines, x, table.mean(axis=0), table.min(axis=0), table.max(axis=0))


def _line(run: Run, name: str, axis: str) -> Line | None:
    lines = [line for line in run.metrics if name in line and axis in line]
    if not lines:
        return None
    size = math.ceil(len(lines) / MOST_POINTS)
    # Counted from the end, so that the last point is as steady as the others.
    parts = [lines[max(end - size, 0) : end] for end in range(len(lines), 0, -size)][::-1]
    return Line(
        np.array([part[-1][axis] for part in parts]), np.array([mean_of(part, name) for part in parts])
    )
