"""Checking a config before any model is loaded."""

import logging
from collections.abc import Collection
from pathlib import Path

from sayso.compat.classic.checks import field_names, refuse_unknown, require_counts, require_one_of
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.compat.trlx.optimizers import OPTIMIZERS, SCHEDULERS
from sayso.errors import UsageError

log = logging.getLogger("sayso")

_TRAIN_COUNTS = ("total_steps", "seq_length", "epochs", "batch_size", "checkpoint_interval", "eval_interval")
_METHOD_COUNTS = (
    *("ppo_epochs", "num_rollouts", "chunk_size", "steps_for_target_q_sync"),
    *("n_improve_steps", "n_generations_per_prompt"),
)


def check_config(config: TRLConfig, method: type, trainer_kwargs: Collection[str]) -> None:
    train = config.train
    if not isinstance(config.method, method):
        found = type(config.method).__name__
        raise UsageError(
            f"train.trainer is {train.trainer}, so method must be a {method.__name__}, not a {found}."
        )
    for name in field_names(config):
        # A script can assign to a misspelt attribute.
        section = getattr(config, name)
        refuse_unknown(vars(section), field_names(section), f"The config's {name} section")
    refuse_unknown(train.trainer_kwargs, trainer_kwargs, f"train.trainer_kwargs, for {train.trainer},")
    require_counts(
        train, *_TRAIN_COUNTS, *["minibatch_size"] * (train.minibatch_size is not None), prefix="train."
    )
    require_counts(
        config.method, *(name for name in _METHOD_COUNTS if hasattr(config.method, name)), prefix="method."
    )
    if train.batch_size % (train.minibatch_size or 1):
        raise UsageError(
            f"train.minibatch_size ({train.minibatch_size}) must divide batch_size ({train.batch_size})."
        )
    require_one_of(train.pipeline, ["PromptPipeline"], "train.pipeline")
    require_one_of(train.tracker, ["wandb", "tensorboard", None], "train.tracker")
    require_one_of(config.model.model_arch_type, ["causal", "seq2seq"], "model.model_arch_type")
    require_one_of(config.optimizer.name, OPTIMIZERS, "optimizer.name")
    require_one_of(config.scheduler.name, SCHEDULERS, "scheduler.name")
    for side in ("padding_side", "truncation_side"):
        require_one_of(getattr(config.tokenizer, side), ["left", "right"], f"tokenizer.{side}")
    if getattr(config.method, "ref_mean", None) is not None:
        log.warning("method.ref_mean has no effect: as in trlx, scores are scaled but never centred.")
    if train.resume_from_checkpoint and not Path(train.resume_from_checkpoint).is_dir():
        raise UsageError(f"train.resume_from_checkpoint: there is no folder {train.resume_from_checkpoint}.")
    try:
        Path(train.checkpoint_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"train.checkpoint_dir cannot be made: {error}") from error
