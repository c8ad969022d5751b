"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SHOWN = ("success", "return", "loss", "kl", "eval_success", "eval_return")


@contextmanager
def progress(done: int, updates: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function to call with each update's metrics."""
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        yield lambda metrics: print(_line(metrics, updates), flush=True)
        return
    columns = TextColumn("training"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, speed_estimate_period=3600) as bar:
        task = bar.add_task("", total=updates, completed=done)

        def show(metrics: dict[str, Any]) -> None:
            console.print(_line(metrics, updates))
            bar.update(task, completed=metrics["update"])

        yield show


def _line(metrics: dict[str, Any], updates: int) -> str:
    figures = [f"{name} {metrics[name]:.3f}" for name in SHOWN if metrics.get(name) is not None]
    return "  ".join([f"update {metrics['update']}/{updates}", f"steps {metrics['steps']}", *figures])
