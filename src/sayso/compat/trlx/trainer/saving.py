"""A checkpoint: `hf_model/`, and beside it the run's state in the format of sayso's own checkpoints."""

import logging
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sayso.compat.classic.loading import TRLX_PREFIX, stored_weights
from sayso.compat.trlx.models.base import HEAD_PREFIXES
from sayso.distributed.tensors import copy_into
from sayso.errors import UsageError
from sayso.runs.checkpoints import MOMENTS, STATE, WEIGHTS, Checkpoint, Checkpoints, Snapshot
from sayso.training.checkpointing import copied

if TYPE_CHECKING:
    from sayso.compat.trlx.trainer.base import Trainer

log = logging.getLogger("sayso")
MODEL = "hf_model"
_GRADIENT = "pending_gradient"


def _changing(trainer: "Trainer") -> dict[str, Tensor]:
    named = trainer.model.named_parameters()
    return {name: weight for name, weight in named if weight.requires_grad or name.startswith(HEAD_PREFIXES)}


def _snapshot(trainer: "Trainer") -> Snapshot:
    weights, group = _changing(trainer), trainer.engine.group
    moments = {
        f"{name}/{kind}": value
        for name, weight in weights.items()
        for kind, value in sorted({**trainer.opt.state.get(weight, {}), _GRADIENT: weight.grad}.items())
        if value is not None
    }
    tensors = {key: value for key, value in moments.items() if isinstance(value, Tensor)}
    state = {
        "update": trainer.progress.step,
        "best": None,
        "trlx": {
            "progress": asdict(trainer.progress),
            "pending": trainer.updates.pending,
            "counters": {key: value for key, value in moments.items() if key not in tensors},
            "schedule": trainer.scheduler.last_epoch,
        },
    }
    return Snapshot(state, copied(weights, group), copied(tensors, group))


def save(trainer: "Trainer", folder: Path) -> None:
    """Everything is written aside first, so that a failure leaves the folder's last checkpoint whole."""
    engine = trainer.engine
    engine.refresh_whole_copy()
    if not (engine.group.is_main or engine.sharded):
        return
    snapshot = _snapshot(trainer) if trainer.config.train.save_optimizer else None
    if not engine.group.is_main:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished") as scratch:
        draft = Path(scratch)
        if snapshot:
            Checkpoints(draft).save(snapshot, keep=1)
            (draft,) = draft.iterdir()
        trainer.save_pretrained(draft / MODEL)
        if (folder / MODEL).exists():
            shutil.move(folder / MODEL, Path(scratch, "replaced"))
        for name in (MODEL, WEIGHTS, MOMENTS, STATE):
            if (draft / name).exists():
                (draft / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)


@torch.no_grad()
def load(trainer: "Trainer", folder: Path) -> None:
    trainer.engine.group.gather(None)  # the main process may still be writing it
    if not folder.is_dir():
        raise UsageError(f"There is no checkpoint folder {folder}.")
    if (folder / WEIGHTS).exists() or (folder / MOMENTS).exists():
        _resume(trainer, Checkpoint.open(folder))
    else:
        _copy_weights(_changing(trainer), _weights_alone(trainer, folder), folder)
        log.warning("%s holds no state that sayso can resume. Only its weights were loaded.", folder)
    trainer.engine.refresh_whole_copy()


def _weights_alone(trainer: "Trainer", folder: Path) -> dict[str, Tensor]:
    stored = stored_weights(folder, (TRLX_PREFIX, *HEAD_PREFIXES), {})
    if any(name.startswith(TRLX_PREFIX) for name in stored):
        return stored
    source = folder / MODEL if (folder / MODEL).is_dir() else folder
    return dict(trainer.build_model(replace(trainer.config.model, model_path=source)).named_parameters())


def _copy_weights(own: dict[str, Tensor], stored: dict[str, Tensor], folder: Path) -> None:
    misfits = [name for name in own if name not in stored or stored[name].shape != own[name].shape]
    if misfits:
        raise UsageError(
            f"{folder} does not fit this config: {len(misfits)} weights differ, such as {misfits[0]}."
        )
    for name, weight in own.items():
        copy_into(weight, stored[name])


def _resume(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    if "trlx" not in checkpoint.state:
        raise UsageError(
            f"{checkpoint.folder} is a checkpoint of `sayso train`. Export it, and set model_path."
        )
    state, weights = checkpoint.state["trlx"], _changing(trainer)
    moments: dict[str, Any] = checkpoint.tensors(MOMENTS) | state["counters"]
    _copy_weights(weights, checkpoint.tensors(WEIGHTS), checkpoint.folder)
    trainer.opt.zero_grad()
    trainer.opt.state.clear()
    for key, value in moments.items():
        name, kind = key.rsplit("/", 1)
        if name not in weights:
            raise UsageError(f"{checkpoint.folder} trained {name}, which this config does not.")
        if kind == _GRADIENT:
            weights[name].grad = _placed_like(weights[name], value)
        else:
            trainer.opt.state[weights[name]][kind] = _placed_like(weights[name], value)
    vars(trainer.progress).update(state["progress"])
    trainer.updates.pending = state["pending"]
    # The closed form, so that a config with other rates or a longer schedule takes effect.
    trainer.scheduler.last_epoch = state["schedule"]
    for group, rate in zip(trainer.opt.param_groups, trainer.scheduler._get_closed_form_lr(), strict=True):
        group["lr"] = rate


def _placed_like(weight: Tensor, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.shape != weight.shape:
        return value.to(weight.device, copy=True)
    placed = torch.zeros_like(weight, dtype=value.dtype)
    copy_into(placed, value)
    return placed
