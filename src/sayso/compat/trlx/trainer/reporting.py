"""A run's statistics and samples, for the terminal and the tracker."""

import logging
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sayso.compat.classic import tracking
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.compat.trlx.logging import get_verbosity
from sayso.importing import import_extra

log = logging.getLogger("sayso")
_SHOWN = 3


def available_tracker(name: str | None) -> str | None:
    """The tracker to use. wandb is the configs' default, so a run goes on if it is not installed."""
    if name == "wandb" and not find_spec(name):
        log.warning("train.tracker is 'wandb', which is not installed. Training goes on without a tracker.")
        return None
    return name


class Reporter:
    def __init__(self, config: TRLConfig, accelerator: Any) -> None:
        self.accelerator = accelerator
        self.tables: dict[str, tracking.Table] = {}
        train = config.train
        name = train.run_name or Path(sys.argv[0]).stem
        wandb = {"name": name, "entity": train.entity_name, "group": train.group_name, "tags": train.tags}
        if not accelerator.log_with:
            return
        not_logged_in = import_extra("wandb", "wandb").errors.UsageError if train.tracker == "wandb" else ()
        try:
            tracking.start_tracker(accelerator, train.project_name, config.to_dict(), {"wandb": wandb})
        except not_logged_in as error:
            accelerator.trackers.clear()
            log.warning("wandb did not start, so training goes on without a tracker: %s", error)

    def show(
        self, step: int, stats: Mapping[str, float], columns: Mapping[str, list[str]], table: str
    ) -> None:
        if not self.accelerator.is_main_process:
            return
        rows = [list(row) for row in zip(columns["prompts"], columns["outputs"], strict=True)]
        self.tables[table] = (["prompt", "output"], rows)
        if get_verbosity() > logging.INFO:
            return
        print(f"step {step}", *(f"{name} {value:.4g}" for name, value in stats.items()), sep="  ")
        for prompt, output in rows[:_SHOWN]:
            print(f"  {prompt[-60:]!r} -> {output[:100]!r}", flush=True)

    def log(self, stats: Mapping[str, float], step: int) -> None:
        tracking.track(self.accelerator, stats, step, self.tables)
        self.tables = {}

    def close(self) -> None:
        """Finish the trackers. `end_training` would also close the process group, which scripts may need."""
        if self.accelerator.is_main_process:
            for tracker in self.accelerator.trackers:
                tracker.finish()
        self.accelerator.trackers.clear()
