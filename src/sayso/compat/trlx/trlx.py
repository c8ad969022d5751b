"""`trlx.train`: choosing the trainer, and checking what it is given."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from sayso.compat.names import refuse_overrides
from sayso.compat.trlx.data import default_configs
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.compat.trlx.task import Task, as_list, checked_rewards
from sayso.compat.trlx.trainer.accelerate_ilql_trainer import AccelerateILQLTrainer
from sayso.compat.trlx.trainer.accelerate_ppo_trainer import AcceleratePPOTrainer
from sayso.compat.trlx.trainer.accelerate_rft_trainer import AccelerateRFTTrainer
from sayso.compat.trlx.trainer.accelerate_sft_trainer import AccelerateSFTTrainer
from sayso.compat.trlx.trainer.base import Trainer
from sayso.compat.trlx.validation import check_config
from sayso.errors import UsageError, one_of

__all__ = ["register_trainer", "train"]

log = logging.getLogger("sayso")

_TRAINERS: dict[str, type[Trainer]] = {
    trainer.__name__.lower(): trainer
    for trainer in (AcceleratePPOTrainer, AccelerateILQLTrainer, AccelerateSFTTrainer, AccelerateRFTTrainer)
}


def register_trainer(name: Any) -> Any:
    """A decorator, with or without a name, that lets `train.trainer` name a subclass of one of the four."""

    def register(kind: type[Trainer]) -> type[Trainer]:
        if not issubclass(kind, Trainer):
            raise UsageError(
                f"{kind.__name__} must derive from one of trlx's four trainers. Or use sayso.Algorithm."
            )
        _TRAINERS[(name if isinstance(name, str) else kind.__name__).lower()] = kind
        return kind

    return register if isinstance(name, str) else register(name)


def train(
    model_path: Any = None,
    reward_fn: Callable[..., Any] | None = None,
    dataset: Any = None,
    samples: Any = None,
    rewards: Any = None,
    prompts: Any = None,
    eval_prompts: Any = None,
    metric_fn: Callable[..., Any] | None = None,
    config: TRLConfig | None = None,
    stop_sequences: Sequence[str] | None = (),
) -> Trainer:
    """Train online with `reward_fn` on `prompts`, or offline on `samples`, and return the trainer."""
    if dataset is not None:
        if samples is not None or rewards is not None or len(dataset) != 2:
            raise UsageError("dataset must be the pair (samples, rewards), given in place of those two.")
        samples, rewards = dataset
    if reward_fn is None and samples is None:
        raise UsageError("train needs reward_fn, to learn online, or samples, to learn from data.")
    config = _default_config(reward_fn, rewards) if config is None else config
    if not isinstance(config, TRLConfig):
        raise UsageError(f"config must be a TRLConfig, not a {type(config).__name__}.")
    refuse_overrides(config.method)
    if model_path is not None:
        config = config.evolve(model={"model_path": model_path})
    one_of("train.trainer, in lower case,", str(config.train.trainer).lower(), _TRAINERS)
    kind = _TRAINERS[config.train.trainer.lower()]
    check_config(config, kind.METHOD, kind.KWARGS)
    task = Task(
        reward_fn=reward_fn,
        metric_fn=metric_fn,
        samples=as_list("samples", samples),
        rewards=None if rewards is None else checked_rewards("rewards", as_list("rewards", rewards)),
        prompts=as_list("prompts", prompts),
        eval_prompts=as_list("eval_prompts", eval_prompts),
        stop_sequences=_stops(stop_sequences),
    )
    _check_task(task, kind)
    trainer = kind(config, task=task)
    if config.train.resume_from_checkpoint:
        trainer.load(config.train.resume_from_checkpoint)
    trainer.learn()
    return trainer


def _default_config(reward_fn: Any, rewards: Any) -> TRLConfig:
    if reward_fn is not None:
        return default_configs.default_ppo_config()
    return default_configs.default_sft_config() if rewards is None else default_configs.default_ilql_config()


def _stops(given: Any) -> list[str]:
    stops = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise UsageError(f"stop_sequences must hold strings that are not empty, not {given!r}.")
    return stops


def _check_task(task: Task, kind: type[Trainer]) -> None:
    for name in kind.NEEDS:
        if getattr(task, name) is None:
            raise UsageError(f"{kind.__name__} needs {name}. train.trainer chooses the method.")
    if task.rewards is not None:
        if "rewards" not in kind.NEEDS:
            raise UsageError(f"{kind.__name__} does not support rewards. ILQL learns from them.")
        if len(task.rewards) != len(task.samples):
            raise UsageError(f"There are {len(task.samples)} samples but {len(task.rewards)} rewards.")
    unused = "prompts" if "samples" in kind.NEEDS else "samples"
    if getattr(task, unused) is not None:
        log.warning("%s has no effect on %s.", unused, kind.__name__)
