"""A checkpoint: `hf_model/`, and beside it the run's state in the format of sayso's own checkpoints."""

import logging
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sayso.compat.classic.loading import TRLX_PREFIX, stored_weights
from sayso.compat.trlx.models.base import HEAD_PREFIXES
from sayso.distributed.tensors import copy_into, load_optimizer_state, optimizer_state, placed_like
from sayso.errors import UsageError
from sayso.runs.checkpoints import MOMENTS, STATE, WEIGHTS, Checkpoint, Checkpoints, Snapshot
from sayso.training.checkpointing import copied

if TYPE_CHECKING:
    from sayso.compat.trlx.trainer.base import Trainer

log = logging.getLogger("sayso")
MODEL = "hf_model"
_GRADIENT = "pending_gradient"
# Left over from another model, these would be loaded with the new one.
_MODEL_FILE = re.compile(r"(adapter_)?config\.json|(adapter_|pytorch_)?model[-.].*|heads\.safetensors")


def _trained_weights(trainer: "Trainer") -> dict[str, Tensor]:
    """The weights that training changes, ILQL's target heads among them."""
    named = trainer.model.named_parameters()
    return {name: weight for name, weight in named if weight.requires_grad or name.startswith(HEAD_PREFIXES)}


def _snapshot(trainer: "Trainer") -> Snapshot:
    weights, group = _trained_weights(trainer), trainer.engine.group
    pending = {f"{name}/{_GRADIENT}": p.grad for name, p in weights.items() if p.grad is not None}
    moments = optimizer_state(trainer.opt, weights) | pending
    tensors = {key: value for key, value in moments.items() if isinstance(value, Tensor)}
    state = {
        "update": trainer.progress.step,
        "best": None,
        "trlx": {
            "progress": asdict(trainer.progress),
            "pending": trainer.accumulation.pending,
            "counters": {key: value for key, value in moments.items() if key not in tensors},
            "schedule": trainer.scheduler.last_epoch,
        },
    }
    return Snapshot(state, copied(weights, group), copied(tensors, group))


def save(trainer: "Trainer", folder: Path) -> None:
    """Write a checkpoint. It is written aside first, so that a failure leaves the last one whole."""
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
            for old in (folder / MODEL).iterdir():  # such as a model card that the user has added
                if not (draft / MODEL / old.name).exists() and not _MODEL_FILE.fullmatch(old.name):
                    (shutil.copytree if old.is_dir() else shutil.copy2)(old, draft / MODEL / old.name)
            shutil.move(folder / MODEL, Path(scratch, "replaced"))
        for name in (MODEL, WEIGHTS, MOMENTS, STATE):
            if (draft / name).exists():
                (draft / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)


@torch.no_grad()
def load(trainer: "Trainer", folder: Path) -> None:
    trainer.engine.group.barrier()  # the main process may still be writing it
    if not folder.is_dir():
        raise UsageError(f"There is no checkpoint folder {folder}.")
    if (folder / WEIGHTS).exists() or (folder / MOMENTS).exists():
        _resume(trainer, Checkpoint.open(folder))
    else:
        _copy_weights(_trained_weights(trainer), _weights_alone(trainer, folder), folder)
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
    state, weights = checkpoint.state["trlx"], _trained_weights(trainer)
    moments: dict[str, Any] = checkpoint.tensors(MOMENTS) | state["counters"]
    _copy_weights(weights, checkpoint.tensors(WEIGHTS), checkpoint.folder)
    if unknown := {key.rsplit("/", 1)[0] for key in moments} - weights.keys():
        raise UsageError(f"{checkpoint.folder} trained {min(unknown)}, which this config does not.")
    for name, weight in weights.items():
        weight.grad = placed_like(weight, moments.pop(f"{name}/{_GRADIENT}", None))
    load_optimizer_state(trainer.opt, weights, moments)
    vars(trainer.progress).update(state["progress"])
    trainer.accumulation.pending = state["pending"]
    # The closed form, so that a config with other rates or a longer schedule takes effect.
    trainer.scheduler.last_epoch = state["schedule"]
    for group, rate in zip(trainer.opt.param_groups, trainer.scheduler._get_closed_form_lr(), strict=True):
        group["lr"] = rate
