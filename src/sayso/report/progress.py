"""A run's progress: a line for each update, with a live bar on a terminal, and a warning for each finding."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from sayso.report.metrics import Metrics, Monitor, watched
from sayso.report.runs import read_metrics

SHOWN = ("success", "return", "loss", "kl", "eval_success", "eval_return")


@contextmanager
def progress(done: int, updates: int, folder: Path | None = None) -> Iterator[Callable[[Metrics], None]]:
    """Give the function to call with each update's metrics.

    A resumed run first repeats the findings of the `done` updates that `folder` has logged.
    """
    console = Console()
    columns = TextColumn("training"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, speed_estimate_period=3600)
    task = bar.add_task("", total=updates, completed=done)
    monitor = Monitor()
    has_success = True

    def read(metrics: Metrics) -> Metrics:
        nonlocal has_success  # A later batch whose returns all happen to be 0 does not define success.
        has_success = has_success and metrics.get("has_success", True)
        return watched(metrics | {"has_success": has_success})

    def warn(line: Metrics) -> None:
        for finding in monitor.add(line):
            logging.getLogger("sayso").warning(finding.sentence)

    def show(metrics: Metrics) -> None:
        line = read(metrics)
        print(_line(line, updates), flush=True)  # A live bar redirects this, and stays below it.
        warn(line)
        bar.update(task, completed=line["update"])

    for earlier in read_metrics(folder)[:done] if folder else ():
        warn(read(earlier))
    with bar if console.is_terminal else nullcontext():
        yield show


def _line(metrics: Metrics, updates: int) -> str:
    figures = [f"{name} {metrics[name]:.3f}" for name in SHOWN if name in metrics]
    return "  ".join([f"update {metrics['update']}/{updates}", f"steps {metrics['steps']}", *figures])
