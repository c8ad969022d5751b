"""Checking a config before any model is loaded."""

import logging
from collections.abc import Collection
from pathlib import Path

from sayso.compat.classic.checks import field_names, refuse_unknown, require_counts
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.compat.trlx.optimizers import OPTIMIZERS, SCHEDULERS
from sayso.errors import UsageError, one_of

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
    one_of("train.pipeline", train.pipeline, ["PromptPipeline"])
    one_of("train.tracker", train.tracker, ["wandb", "tensorboard", None])
    one_of("model.model_arch_type", config.model.model_arch_type, ["causal", "seq2seq"])
    one_of("optimizer.name", config.optimizer.name, OPTIMIZERS)
    one_of("scheduler.name", config.scheduler.name, SCHEDULERS)
    for side in ("padding_side", "truncation_side"):
        one_of(f"tokenizer.{side}", getattr(config.tokenizer, side), ["left", "right"])
    if getattr(config.method, "ref_mean", None) is not None:
        log.warning("method.ref_mean has no effect: as in trlx, scores are scaled but never centred.")
    if train.resume_from_checkpoint and not Path(train.resume_from_checkpoint).is_dir():
        raise UsageError(f"train.resume_from_checkpoint: there is no folder {train.resume_from_checkpoint}.")
    try:
        Path(train.checkpoint_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"train.checkpoint_dir cannot be made: {error}") from error
