"""`sayso.train` and `sayso.evaluate`. They import torch only once the settings have passed their checks."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sayso.commands.checks import check_playing, check_training, has_demonstrations
from sayso.config.loading import Override, changed_keys, load_config
from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.runs.checkpoints import MOMENTS, WEIGHTS, Checkpoint
from sayso.runs.folder import RunFolder
from sayso.runs.source import find_source

T = TypeVar("T")
Source = str | os.PathLike[str]


def train(recipe: Source, *overrides: Override | list[str], **settings: Any) -> Path:
    """Train as `sayso train` does, or go on with the same run, and return the run folder.

    Settings are "key=value" strings, dicts (nested, or with dotted keys) and keyword arguments.
    """
    config = _fitted(recipe, _listed(overrides, settings))
    folder = RunFolder(str(config.output))
    checkpoint = folder.resumable(config)
    if checkpoint is not None:
        checkpoint.verify(WEIGHTS, MOMENTS)
        if checkpoint.state["update"] > config.updates:
            raise UsageError(
                f"{folder.path} is at update {checkpoint.state['update']}, past updates={config.updates}"
            )
    if _other_prompts(check_training(config), checkpoint):
        raise UsageError(
            "the training prompts in env.kwargs have changed since this run began. Choose a new "
            f"output, with model.name={folder.path} to go on from this run's weights."
        )

    from sayso.commands.jobs import train_as_worker

    on_workers(train_as_worker, config)
    return folder.path


def evaluate(
    source: Source,
    *overrides: Override | list[str],
    episodes: int = 200,
    greedy: bool = False,
    checkpoint: str | int = "last",
    **settings: Any,
) -> dict[str, Any]:
    """Play held-out levels with a run's agent, an export or a bare model, as `sayso eval` does."""
    if not 1 <= episodes <= 1_000_000:
        raise UsageError(f"episodes must be between 1 and 1,000,000, not {episodes}")
    origin = find_source(source, _listed(overrides, settings), checkpoint)
    view = check_playing(origin.config)
    writes = view.actions is None
    if "digest" in view.info and _other_prompts(view, origin.checkpoint):
        logging.getLogger("sayso").warning("These are not the run's prompts, so it may have trained on them.")

    from sayso.commands.jobs import evaluate_as_worker

    job = functools.partial(
        evaluate_as_worker, origin=origin, episodes=episodes, greedy=greedy, writes=writes
    )
    return on_workers(job, origin.config)


def _other_prompts(view: View, checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and checkpoint.state.get("prompts") not in (None, view.info.get("digest"))


def _fitted(recipe: Source, overrides: list[Override]) -> Config:
    """A recipe that starts by cloning also serves another environment, which may have no expert."""
    config, changed = load_config(recipe, overrides), changed_keys(overrides)
    inherited = "env.id" in changed and "algorithm.clone_updates" not in changed
    if not (inherited and config.algorithm.clone_updates) or has_demonstrations(config):
        return config
    logging.getLogger("sayso").warning(
        "%s has no expert to clone, so algorithm.clone_updates is 0", config.env.id
    )
    return load_config(recipe, [*overrides, {"algorithm.clone_updates": 0}])


def _listed(overrides: tuple[Override | list[str], ...], settings: dict[str, Any]) -> list[Override]:
    return [x for each in overrides for x in (each if isinstance(each, list | tuple) else [each])] + [
        settings
    ]


def on_workers(job: Callable[[Config], T], config: Config) -> T:
    from sayso.distributed.group import launched
    from sayso.distributed.launch import run_workers

    if launched() or (
        config.workers == 1 and not config.distributed.restarts and not config.distributed.shard
    ):
        return job(config)
    settings = config.distributed
    return run_workers(
        job, config, workers=config.workers, restarts=settings.restarts, timeout=settings.timeout
    )
