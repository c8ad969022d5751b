"""Run folders as one HTML file that needs no network."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import jinja2

from sayso.errors import UsageError
from sayso.files import write_file
from sayso.report import results
from sayso.report.charts import charts, span_ends
from sayso.report.comparison import compare, differing, setting
from sayso.report.runs import Run, read_runs
from sayso.report.sample import sample_episodes
from sayso.report.text import as_script, counted, figure, printable, shortened, shown

ASSETS = Path(__file__).with_name("assets")
ROOM = 7_000_000  # bytes, for the curves and then the episodes of all runs
MOST_POINTS = 200  # of a curve
POINTS_OF_ALL_RUNS = 2000
# Middle tones, which serve a light page and a dark one.
COLOURS = ("#3b76e0", "#e8833a", "#1fa187", "#c8569b", "#8a6fdf", "#b59b1c", "#4fb4dc", "#8b8f98")
PHASES = {
    "time_rollout": "playing",
    "time_learn": "learning",
    "time_eval": "evaluating",
    "time_save": "saving",
    "time_overlap": "playing and learning at once",
}


def write_report(runs: Sequence[Path], output: Path | None = None) -> Path:
    """Write a page about one run, or one that compares several, and return its path.

    By default it is report.html in the run's folder, or comparison.html in the working directory.
    A file there that sayso did not write is replaced only if `output` names it.
    """
    runs = [Path(runs)] if isinstance(runs, str | os.PathLike) else runs
    folders = list({os.path.realpath(run): Path(run) for run in runs}.values())
    if not folders:
        raise UsageError("a report needs a run folder")
    path = Path(output or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report's name must end in .html, and {path} does not")
    try:
        if not output and path.exists() and not _is_report(path):
            raise UsageError(f"{path} was not written by sayso. Move it, or name the report's file with -o.")
        page = _render(read_runs(folders))
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        write_file(path, page)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return path


def _render(runs: Sequence[Run]) -> str:
    comparison = compare(runs)
    points = min(MOST_POINTS, max(POINTS_OF_ALL_RUNS // len(runs), 10))
    ends = {run: span_ends(run, points) for run in runs}
    every_chart = charts(comparison.experiments, ends)
    drawn = [chart for chart in every_chart if not chart.steady]
    data = shown(
        {
            "charts": [chart.data() for chart in drawn],
            "labels": [each.label for each in comparison.experiments],
        }
    )
    by_rank = [run for each in comparison.experiments for run in (*each.runs, *each.left_out)]
    room = max(ROOM - len(as_script(data)), ROOM // 4) // len(runs)
    samples = {run: sample_episodes(run, ends[run], room) for run in by_rank}
    data["colours"] = [_colour(index) for index in range(len(comparison.experiments))]
    data["runs"] = [
        {
            "name": printable(run.name),
            "judged": run.has_success,
            "episodes": each.episodes,
            "spans": each.spans,
        }
        for run, each in samples.items()
    ]
    troubles = defaultdict(list)  # the runs of a sweep often share theirs
    for run in runs:
        for finding in results.troubles(run):
            troubles[finding.sentence].append(run.name)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(
        duration=_duration, figure=figure, counted=counted, shortened=shortened, script=as_script
    )
    page = templates.get_template("page.html").render(
        runs=runs,
        comparison=comparison,
        results=results,
        troubles=troubles,
        samples=samples,
        charts=drawn,
        steady=[chart for chart in every_chart if chart.steady],
        times={each: _times(each.runs) for each in comparison.experiments},
        differing=differing(runs),
        setting=setting,
        data=data,
        asset=lambda name: (ASSETS / name).read_text(encoding="utf-8"),
    )
    return printable(page)


def _colour(index: int) -> str:
    """An experiment's colour. Once the palette is used up, hues follow the golden angle."""
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137.5 % 360:.0f} 55% 52%)"


def _times(runs: Sequence[Run]) -> dict[str, float]:
    """The mean seconds that these runs spent in each phase."""
    logged = (name for run in runs for line in run.metrics[-1:] for name in line if name.startswith("time_"))
    return {
        PHASES.get(name, name.removeprefix("time_")): fmean(run.total(name) for run in runs)
        for name in dict.fromkeys([*PHASES, *logged])
    }


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _is_report(path: Path) -> bool:
    """Whether sayso wrote this page. Its title has had the same ending in every version."""
    with path.open("rb") as page:
        return " · sayso</title>".encode() in page.read(4096)
