"""A run's progress: a line for each update, with a live bar on a terminal, and a warning for each finding."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from sayso.report.metrics import Finding, Metrics, Monitor, Watcher
from sayso.report.runs import read_metrics

SHOWN = (
    "success",
    "return",
    "accuracy",
    "margin",
    "loss",
    "kl",
    "eval_success",
    "eval_return",
    "eval_accuracy",
)


@contextmanager
def progress(done: int, updates: int, folder: Path | None = None) -> Iterator[Callable[[Metrics], None]]:
    """Give the function to call with each update's metrics.

    A resumed run first repeats the findings of the `done` updates that `folder` has logged.
    """
    console = Console()
    columns = TextColumn("training"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, speed_estimate_period=3600)
    task = bar.add_task("", total=updates, completed=done)
    monitor, watch = Monitor(), Watcher()

    def show(metrics: Metrics) -> None:
        line = watch(metrics)
        print(_line(line, updates), flush=True)  # A live bar redirects this, and stays below it.
        _warn(monitor.add(line))
        bar.update(task, completed=line["update"])

    for earlier in read_metrics(folder)[:done] if folder else ():
        _warn(monitor.add(watch(earlier)))
    with bar if console.is_terminal else nullcontext():
        yield show
    _warn(monitor.finish())


def _warn(findings: list[Finding]) -> None:
    for finding in findings:
        logging.getLogger("sayso").warning(finding.sentence)


def _line(metrics: Metrics, updates: int) -> str:
    figures = [f"{name} {metrics[name]:.3f}" for name in SHOWN if name in metrics]
    return "  ".join([f"update {metrics['update']}/{updates}", f"steps {metrics['steps']}", *figures])
