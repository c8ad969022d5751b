"""Sending each update's metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from sayso.errors import UsageError
from sayso.files import write_file, writing
from sayso.report.metrics import Watcher
from sayso.report.runs import read_metrics

Track = Callable[[dict[str, Any]], None]


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is not installed. This imports none of them, which takes seconds."""
    for name in names:
        spec = importlib.util.find_spec(name)
        # A folder of logs that bears the tracker's name is found too, but has no origin.
        if spec is None or spec.origin is None:
            raise UsageError(f"log.trackers: {name} is missing. Install sayso with its [{name}] extra.")


@contextmanager
def open_trackers(
    names: Sequence[str], folder: Path, config: dict[str, Any], first_update: int
) -> Iterator[Track]:
    """Give the function to call with each update's metrics, from `first_update` on (1 for a new run).

    `config` leaves the machine as it is, so it must hold only shareable settings.
    """
    watch = Watcher(read_metrics(folder)[: first_update - 1])
    with ExitStack() as stack:
        with writing(folder):
            trackers = [
                stack.enter_context(_OPENERS[name](folder, config, first_update))
                for name in dict.fromkeys(names)
            ]

        def track(metrics: dict[str, Any]) -> None:
            numbers = {
                name: value for name, value in watch(metrics).items() if isinstance(value, int | float)
            }
            for tracker in trackers:
                tracker(numbers)

        yield track


@contextmanager
def _tensorboard(folder: Path, config: dict[str, Any], first_update: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides what a killed run logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=first_update) as writer:
        # TensorBoard renders Markdown, in which indented lines stay as they are.
        lines = json.dumps(config, indent=2).splitlines()
        writer.add_text("config", "\n".join(f"    {line}" for line in lines), first_update)

        def track(metrics: dict[str, Any]) -> None:
            for name, value in metrics.items():
                if name != "update":
                    writer.add_scalar(name, value, metrics["update"])
            writer.flush()

        yield track


@contextmanager
def _wandb(folder: Path, config: dict[str, Any], first_update: int) -> Iterator[Track]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        run = wandb.init(
            id=_wandb_id(folder),
            resume="allow",
            dir=folder,
            project=os.environ.get("WANDB_PROJECT", "sayso"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            config=config,
            allow_val_change=True,  # a resumed run may have more updates or other workers
            # Its metadata, and its copies of code and output, would carry a secret on the command line.
            settings=wandb.Settings(console="off", x_disable_meta=True, save_code=False, disable_git=True),
        )
    except wandb.Error as error:
        raise UsageError(f"wandb: {error} (WANDB_MODE=offline needs no account and no network)") from error
    status = 1
    try:
        # wandb drops a step that it already has, so an update that a resumed run repeats counts once.
        yield lambda metrics: run.log(metrics, step=metrics["update"], commit=True)
        status = 0
    finally:
        run.finish(exit_code=status)


def _wandb_id(folder: Path) -> str:
    path = folder / "wandb" / "run-id"
    kept = path.read_text(encoding="utf-8").strip() if path.exists() and not path.is_symlink() else ""
    if not kept:
        write_file(path, kept := secrets.token_hex(6))
    return kept


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb}
