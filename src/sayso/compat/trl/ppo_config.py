"""The settings of classic TRL's PPO, with the defaults of 0.11.4."""

import json
import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sayso.compat.classic.checks import field_names, require_counts
from sayso.errors import UsageError, one_of
from sayso.files import flatten

__all__ = ["PPOConfig"]


class _Unset(int):
    """Marks a default, so that it is recognised even after an argument parser has passed it on."""


class _JsonDict:
    """Parses JSON, since HfArgumentParser calls a field's type on the text of its flag."""

    def __new__(cls, text: str) -> Any:
        return json.loads(text)


if TYPE_CHECKING:
    JsonDict = dict[str, Any]
elif find_spec("tyro"):
    import tyro

    _FROM_JSON = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=lambda words: json.loads(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value, default=str)],
    )
    JsonDict = Annotated[_JsonDict, tyro.conf.arg(constructor_factory=lambda: Annotated[dict, _FROM_JSON])]
else:
    JsonDict = _JsonDict


@dataclass
class PPOConfig:
    """The settings of `PPOTrainer`. Batch sizes count the samples of one process."""

    exp_name: str = field(default_factory=lambda: Path(sys.argv[0]).stem)
    seed: int = 0
    log_with: Literal["wandb", "tensorboard"] | None = None
    task_name: str | None = None
    model_name: str | None = "gpt2"
    query_dataset: str | None = "stanfordnlp/imdb"
    reward_model: str | None = "sentiment-analysis:lvwerra/distilbert-imdb"
    remove_unused_columns: bool = True
    tracker_kwargs: JsonDict = field(default_factory=dict)
    accelerator_kwargs: JsonDict = field(default_factory=dict)
    project_kwargs: JsonDict = field(default_factory=dict)
    tracker_project_name: str = "trl"
    push_to_hub_if_best_kwargs: JsonDict = field(default_factory=dict)
    steps: int = 20000
    learning_rate: float = 1.41e-5
    adap_kl_ctrl: bool = True
    init_kl_coef: float = 0.2
    kl_penalty: Literal["kl", "abs", "mse", "full"] = "kl"
    target: float = 6.0
    horizon: float = 10000.0
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 0.1
    batch_size: int = 128
    forward_batch_size: int | None = None
    mini_batch_size: int = _Unset(128)
    gradient_accumulation_steps: int = 1
    ppo_epochs: int = 4
    max_grad_norm: float | None = None
    optimize_cuda_cache: bool | None = None
    optimize_device_cache: bool = False
    early_stopping: bool = False
    target_kl: float = 1.0
    compare_steps: int = 1
    ratio_threshold: float = 10.0
    use_score_scaling: bool = False
    use_score_norm: bool = False
    score_clip: float | None = None
    whiten_rewards: bool = False
    gradient_checkpointing: bool = False
    dataset_num_proc: int | None = None
    # These follow from the others, or the trainer fills them.
    backward_batch_size: int = 0
    world_size: int | None = None
    global_batch_size: int | None = None
    global_backward_batch_size: int | None = None
    is_encoder_decoder: bool | None = None
    is_peft_model: bool | None = None

    def __post_init__(self) -> None:
        if self.forward_batch_size is not None:
            self.mini_batch_size = self.forward_batch_size
        if self.optimize_cuda_cache is not None:
            self.optimize_device_cache = self.optimize_cuda_cache
        counts = (
            "batch_size",
            "mini_batch_size",
            "gradient_accumulation_steps",
            "ppo_epochs",
            "compare_steps",
        )
        require_counts(self, *counts)
        one_of("kl_penalty", self.kl_penalty, ("kl", "abs", "mse", "full"))
        one_of("log_with", self.log_with, (None, "wandb", "tensorboard"))
        if isinstance(self.mini_batch_size, _Unset):
            # Up to 0.7.10 the default was 1, and scripts of that time set only a small batch_size.
            fits = self.batch_size % (128 * self.gradient_accumulation_steps) == 0
            self.mini_batch_size = _Unset(128 if fits else 1)
        self.backward_batch_size = self.mini_batch_size * self.gradient_accumulation_steps
        if self.batch_size % self.backward_batch_size:
            raise UsageError(
                f"batch_size ({self.batch_size}) must be a multiple of mini_batch_size × "
                f"gradient_accumulation_steps ({self.mini_batch_size} × {self.gradient_accumulation_steps})."
            )

    @cached_property
    def total_ppo_epochs(self) -> int:
        return math.ceil(self.steps / self.batch_size)

    def to_dict(self) -> dict[str, Any]:
        """All settings, with the entries of nested dicts under keys like `project_kwargs/logging_dir`."""
        names = [*field_names(self), "total_ppo_epochs"]
        values = {name: getattr(self, name) for name in names}
        leaves = flatten({**values, "mini_batch_size": int(self.mini_batch_size)}, "/")
        return {key: value for key, value in leaves if not isinstance(value, dict)}
