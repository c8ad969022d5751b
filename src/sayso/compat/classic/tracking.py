"""Sending statistics to wandb or TensorBoard, through accelerate's trackers."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from sayso.files import flatten
from sayso.importing import import_extra

Table = tuple[list[str], list[list[Any]]]  # the columns' names, and the rows


def require_tracker(name: str | None) -> None:
    """Refuse a tracker that is not installed. accelerate would drop it silently."""
    if name:
        import_extra(name, name)


def start_tracker(
    accelerator: Any, project: str, settings: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Start the trackers. `options` holds each tracker's own arguments, under its name."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # TensorBoard takes only flat numbers and strings.
    plain = {k: v if type(v) in (bool, int, float) else str(v) for k, v in flatten(settings, "/")}
    accelerator.init_trackers(project, config=plain, init_kwargs=dict(options))


def track(accelerator: Any, stats: Mapping[str, Any], step: int, tables: Mapping[str, Table]) -> None:
    """Log on the main process. TensorBoard gets the numbers, and wandb the arrays and tables too."""
    if not accelerator.is_main_process:
        return
    if any(tracker.name == "wandb" for tracker in accelerator.trackers):
        make = import_extra("wandb", "wandb").Table
        stats = {
            **stats,
            **{name: make(columns=columns, rows=rows) for name, (columns, rows) in tables.items()},
        }
    else:
        stats = {key: float(value) for key, value in stats.items() if np.ndim(value) == 0}
    accelerator.log(stats, step=step)
