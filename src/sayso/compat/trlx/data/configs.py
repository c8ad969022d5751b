"""trlx's config and its sections."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError

from sayso.compat.classic.checks import field_names, refuse_unknown
from sayso.compat.trlx.data.method_configs import METHODS, Section
from sayso.errors import UsageError, one_of

__all__ = ["ModelConfig", "OptimizerConfig", "SchedulerConfig", "TRLConfig", "TokenizerConfig", "TrainConfig"]


@dataclass
class ModelConfig(Section):
    model_path: Any  # a name, a folder, or a transformers config for random weights
    model_arch_type: str = "causal"
    num_layers_unfrozen: int = -1
    peft_config: Any = None
    model_extra_configs: dict[str, Any] = field(default_factory=dict)


@dataclass
class TokenizerConfig(Section):
    tokenizer_path: str
    padding_side: str = "left"
    truncation_side: str = "right"
    tokenizer_extra_configs: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizerConfig(Section):
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class SchedulerConfig(Section):
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrainConfig(Section):
    total_steps: int
    seq_length: int
    epochs: int
    batch_size: int
    checkpoint_interval: int
    eval_interval: int
    pipeline: str
    trainer: str
    trainer_kwargs: dict[str, Any] = field(default_factory=dict)
    project_name: str = "trlx"
    run_name: str | None = None
    entity_name: str | None = None
    group_name: str | None = None
    checkpoint_dir: str = "ckpts"
    rollout_logging_dir: str | None = None
    save_best: bool = True
    save_optimizer: bool = True
    resume_from_checkpoint: str | None = None
    tracker: str | None = "wandb"
    logging_dir: str | None = None
    tags: list[str] = field(default_factory=list)
    seed: int = 1000
    minibatch_size: int | None = None


def _copied(value: Any) -> Any:
    """Dicts and lists are copied. Objects, such as a LoraConfig or a tensor, stay what they are."""
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    return list(value) if isinstance(value, list) else value


def _merge(target: dict[str, Any], changes: Mapping[str, Any], dotted: bool = True) -> None:
    """Apply nested or dotted changes. The sections refuse unknown keys when they are built."""
    for key, value in changes.items():
        # The keys of a nested dict, such as a device map's, stay whole.
        head, dot, rest = key.partition(".") if dotted else (key, "", "")
        if dot:
            value = {rest: value}
        if not isinstance(value, Mapping):
            target[head] = _copied(value)
            continue
        if not isinstance(target.get(head), dict):
            if dot and target.get(head) is not None:
                raise UsageError(f"Cannot set {key!r}, because {head!r} is not a dict.")
            target[head] = {}
        _merge(target[head], value, dotted=bool(dot))


@dataclass
class TRLConfig:
    method: Any
    model: ModelConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    tokenizer: TokenizerConfig
    train: TrainConfig

    @classmethod
    def load_yaml(cls, yml_fp: str | Path) -> "TRLConfig":
        try:
            # Unlike plain PyYAML, OmegaConf reads 1e-5 as a number.
            config: Any = OmegaConf.to_container(OmegaConf.load(yml_fp))
        except (OSError, UnicodeError, YAMLError) as error:
            raise UsageError(f"Cannot read the config {yml_fp}: {error}") from error
        return cls.from_dict(config)

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "TRLConfig":
        refuse_unknown(config, field_names(cls), "TRLConfig")
        for name in field_names(cls):
            if name not in config or not isinstance(config[name], Mapping):
                raise UsageError(f"TRLConfig needs the section {name!r}.")
        config = _copied(config)
        method = str(config["method"].get("name")).lower()
        one_of("method.name", method, METHODS)
        return cls(
            method=METHODS[method].from_dict(config["method"]),
            model=ModelConfig.from_dict(config["model"]),
            optimizer=OptimizerConfig.from_dict(config["optimizer"]),
            scheduler=SchedulerConfig.from_dict(config["scheduler"]),
            tokenizer=TokenizerConfig.from_dict(config["tokenizer"]),
            train=TrainConfig.from_dict(config["train"]),
        )

    @classmethod
    def update(cls, baseconfig: "TRLConfig | Mapping[str, Any]", config: Mapping[str, Any]) -> "TRLConfig":
        """A copy of `baseconfig` with the changes in `config`, whose keys are nested or dotted."""
        merged = baseconfig.to_dict() if isinstance(baseconfig, TRLConfig) else _copied(baseconfig)
        _merge(merged, config)
        return cls.from_dict(merged)

    def evolve(self, **changes: Any) -> "TRLConfig":
        return self.update(self, changes)

    def to_dict(self) -> dict[str, Any]:
        return {name: _copied(vars(getattr(self, name))) for name in field_names(self)}
