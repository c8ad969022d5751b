"""Learning curves as SVG. The page adds titles and legends, so matplotlib never sees a user's text."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from sayso.report.metrics import OUTCOMES
from sayso.report.runs import Experiment, Run, mean_of

# Middle tones, since one drawing serves a light page and a dark one.
COLOURS = ("#3b76e0", "#e8833a", "#1fa187", "#c8569b", "#8a6fdf", "#b59b1c", "#4fb4dc", "#8b8f98")
NOT_CHARTED = ("update", "steps", "episodes", "eval_success", "eval_return")
MOST_POINTS = 150
LARGE, SMALL = (6.0, 3.1), (3.1, 1.75)  # inches

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sayso",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#8b8f9880",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#8b8f98",
    "grid.alpha": 0.2,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
}


@dataclass(frozen=True)
class Chart:
    name: str
    svg: str
    large: bool
    evaluated: bool  # it has dots for evaluation during training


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
    """A metric of these runs against `axis`, which is "steps" or "update". None if no run has it."""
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
    """One run's metric, with neighbouring updates averaged down to MOST_POINTS."""
    lines = [line for line in run.metrics if name in line and axis in line]
    if not lines:
        return None
    size = math.ceil(len(lines) / MOST_POINTS)
    # Counted from the end, so that the last point is as steady as the others.
    parts = [lines[max(end - size, 0) : end] for end in range(len(lines), 0, -size)][::-1]
    return Line(
        np.array([part[-1][axis] for part in parts]), np.array([mean_of(part, name) for part in parts])
    )


def colour(index: int) -> str:
    """An experiment's colour. Once the palette is used up, hues follow the golden angle."""
    if index < len(COLOURS):
        return COLOURS[index]
    return matplotlib.colors.to_hex(tuple(matplotlib.colors.hsv_to_rgb((index * 0.382 % 1, 0.7, 0.75))))


def draw_charts(experiments: Sequence[Experiment], axis: str) -> list[Chart]:
    """A chart for success and return, and a small one for every other metric that moves."""
    lines = [line for experiment in experiments for run in experiment.runs for line in run.metrics]
    names = dict.fromkeys([*OUTCOMES, "loss", *(name for line in lines for name in line)])
    values = {name: {line[name] for line in lines if name in line} for name in names}
    leading = [name for name in OUTCOMES if values[name] or values.get(f"eval_{name}")]
    leading = leading or ["loss"] * bool(values["loss"])
    moving = [name for name in names if len(values[name]) > 1 and not name.startswith("time_")]
    others = [name for name in moving if name not in (*leading, *NOT_CHARTED)]
    reach = max((line.get(axis, 0) for line in lines), default=0)
    with matplotlib.style.context(["default", _STYLE]):
        return [_chart(experiments, name, axis, reach, name in leading) for name in (*leading, *others)]


def _chart(experiments: Sequence[Experiment], name: str, axis: str, reach: float, large: bool) -> Chart:
    width, height = LARGE if large else SMALL
    figure = Figure(figsize=(width, height))
    left, bottom = 0.56 / width, (0.46 if large else 0.28) / height
    axes = figure.add_axes((left, bottom, 1 - left - 0.16 / width, 0.96 - bottom))
    evaluated = False
    for index, experiment in enumerate(experiments):
        if trained := curve(experiment.runs, name, axis):
            _draw(axes, trained, colour(index), 2.0 if large else 1.4)
        if held_out := curve(experiment.runs, f"eval_{name}", axis):
            evaluated = True
            look: dict[str, Any] = {
                "color": colour(index),
                "linewidth": 1,
                "markerfacecolor": "none",
                "ms": 5,
            }
            axes.plot(held_out.x, held_out.mean, "o:", **look)
            axes.vlines(held_out.x, held_out.low, held_out.high, colour(index), linewidth=1, alpha=0.5)
    axes.set_xlim(0, reach * 1.02 or 1)
    if name == "success":
        axes.set_ylim(-0.03, 1.03)
    if large:
        axes.set_xlabel("environment steps" if axis == "steps" else "updates")
    axes.xaxis.set_major_locator(MaxNLocator(6 if large else 3, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6 if large else 4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.5g}".replace("-", "−")))
    return Chart(name, _inline(figure), large, evaluated)


def _draw(axes: Axes, found: Curve, shade: str, width: float) -> None:
    if len(found.runs) > 1:
        axes.fill_between(found.x, found.low, found.high, color=shade, alpha=0.18, linewidth=0, gid="band")
        for run in found.runs:  # what the longer runs did after the band's end
            alone = run.x >= (found.x[-1] if len(found.x) else 0)
            axes.plot(run.x[alone], run.y[alone], ".-", color=shade, alpha=0.6, linewidth=0.7, ms=1.5)
    axes.plot(found.x, found.mean, "o" if len(found.x) == 1 else "-", color=shade, linewidth=width, ms=4)


def _inline(figure: Figure) -> str:
    """The drawing without its XML prologue, and without the ids that several in one page would repeat."""
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True)
    drawing = file.getvalue().partition("</metadata>")[2].replace('<g id="band"', '<g class="band"')
    width, height = figure.get_size_inches() * 72
    return f'<svg viewBox="0 0 {width:g} {height:g}">' + re.sub(r'<g id="[^"]*"', "<g", drawing)
