"""Run folders as one HTML file that needs no network."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from sayso.errors import UsageError
from sayso.files import write_file
from sayso.report.metrics import findings
from sayso.report.runs import Run, differing, experiments, read_run
from sayso.report.text import printable, shortened

ASSETS = Path(__file__).with_name("assets")
ROOM_FOR_EPISODES = 6_000_000  # bytes, shared among the runs
PHASES = {
    "time_rollout": "playing",
    "time_learn": "learning",
    "time_eval": "evaluating",
    "time_save": "saving",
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
        page = _render([read_run(folder) for folder in folders])
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from error
    try:
        write_file(path, page)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return path


def _render(runs: Sequence[Run]) -> str:
    # The slow imports wait until the folders have been read.
    import jinja2

    from sayso.report import charts, sample

    groups = experiments(runs)
    axis = "steps" if all(run.reached("steps") for run in runs if run.metrics) else "update"
    names = [run.name for run in runs]
    if len(set(names)) < len(names):  # The folders above those that differ may name the user.
        paths = [os.path.abspath(run.path) for run in runs]
        names = [os.path.relpath(path, os.path.commonpath(paths)) for path in paths]
    room = ROOM_FOR_EPISODES // len(runs)
    samples = [sample.sample_episodes(run.path / "episodes.jsonl", room) for run in runs]
    viewed = [
        {"name": printable(name), "note": each.note, "judged": run.has_success, "episodes": each.episodes}
        for name, run, each in zip(names, runs, samples, strict=True)
    ]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters.update(duration=_duration, figure=_figure, shortened=shortened, script=sample.as_script)
    page = templates.get_template("page.html").render(
        runs=runs,
        experiments=[
            {"label": group.label, "colour": charts.colour(index), **_summary(group.runs)}
            for index, group in enumerate(groups)
        ],
        charts=charts.draw_charts(groups, axis),
        findings=[
            (name, each) for name, run in zip(names, runs, strict=True) for each in findings(run.metrics)
        ],
        approximate=[name for name, run in zip(names, runs, strict=True) if run.approximate],
        averaged=any(len(run.metrics) > charts.MOST_POINTS for run in runs),
        differing=differing(runs),
        viewed=viewed,
        asset=lambda name: (ASSETS / name).read_text(encoding="utf-8"),
    )
    return printable(page)


def _summary(runs: Sequence[Run]) -> dict[str, Any]:
    """An experiment's figures: a list has one for each run, and times are means over the runs."""
    timed = dict.fromkeys([*PHASES, *(name for run in runs for line in run.metrics[-1:] for name in line)])
    times = {
        PHASES.get(name, name.removeprefix("time_")): fmean(run.total(name) for run in runs)
        for name in timed
        if name.startswith("time_")
    }
    finals = {name: [run.final(name) for run in runs] for name in ("success", "return", "loss")}
    return {
        "seeds": [run.settings.get("seed", "?") for run in runs],
        "updates": [run.reached("update") for run in runs],
        "steps": [run.reached("steps") for run in runs],
        "final": {name: [each for each in found if each is not None] for name, found in finals.items()},
        "times": times,
        "seconds": sum(times.values()),
    }


def _figure(number: float) -> str:
    return (f"{number:,.0f}" if abs(number) >= 1000 else f"{number:#.3g}".rstrip(".")).replace("-", "−")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _is_report(path: Path) -> bool:
    """Whether sayso wrote this page. Its title has had the same ending in every version."""
    with path.open("rb") as page:
        return " · sayso</title>".encode() in page.read(4096)
