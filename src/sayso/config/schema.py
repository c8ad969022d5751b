"""Every setting of a run. docs/configuration.md explains each key."""

import os
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sayso.files import flatten

FORMAT = 1
LANGUAGE_KINDS = ("language", "action_head")  # the values of policy.kind that load model.name


def _as_text(value: object) -> object:
    # `output=2024` reads as a number, and Python callers pass paths.
    return str(value) if isinstance(value, os.PathLike) or type(value) is int else value


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Weight = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class LoraConfig(Section):
    rank: Count = 8
    alpha: Positive = 16.0
    targets: list[str] | None = None


class ModelConfig(Section):
    name: Text = "google/flan-t5-small"
    revision: Text | None = None
    checkpoint: Literal["last", "best"] | Natural = "last"  # of a run that `name` names
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    device: str | int | list[str | int] = "auto"
    special_tokens: bool = True
    truncate: Literal["left", "right"] | None = None
    lora: LoraConfig | None = None
    adapter: Text | None = None
    quantize: Literal["nf4"] | None = None
    train_blocks: Natural | None = None
    freeze_embeddings: bool | Literal["auto"] = False
    gradient_checkpointing: bool = False
    pretrained: bool | Literal["embeddings"] = True
    token_budget: Count | None = None
    cache_mb: Natural | None = None
    layout: Literal["tree", "shared_encoder", "rows"] | None = None
    trust_remote_code: bool = False


class EnvConfig(Section):
    id: Text = "BabyAI-GoToRedBallNoDists-v0"
    kwargs: dict[str, Any] = {}
    count: Annotated[int, Field(ge=1, le=65_536)] = 32
    parallel: bool = False
    concurrency: Count = 256
    reward_scale: Positive = 1.0
    max_steps: Count = 10_000


class PromptConfig(Section):
    template: Text = "auto"
    history: Count | Literal["all", "auto"] = "auto"
    chat: bool | Literal["auto"] = "auto"
    chat_kwargs: dict[str, Any] = {}
    system: Text | None = None
    omit: list[Text] = []
    goal_first: bool = False


class PolicyConfig(Section):
    kind: Literal["language", "action_head", "drrn", "symbolic", "random", "bot"] = "language"
    normalise: Literal["sum", "tokens", "words"] = "tokens"
    calibrate: bool = False
    repeat_penalty: Weight = 0.0
    temperature: Positive = 1.0
    max_new_tokens: Count = 16
    stop: list[Text] = []
    value_head: Literal["small", "glam"] = "small"


class IlqlConfig(Section):
    expectile: Share = 0.7
    cql_weight: Weight = 0.1
    awac_weight: Weight = 1.0
    target_rate: Share = 0.05
    guidance: Weight = 4.0
    top_k: Count | None = 20


class ReplayConfig(Section):
    size: Count = 100_000
    draws: Count = 64


class AlgorithmConfig(Section):
    name: Text = "ppo"
    kwargs: dict[str, Any] = {}
    steps: Count = 8
    group_size: Annotated[int, Field(ge=2)] = 8
    epochs: Count = 2
    minibatch: Count = 64
    entropy: Weight = 0.0
    kl: Weight = 0.0
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000
    clip: Positive = 0.2
    gamma: Share = 0.99
    lam: Share = 0.95
    token_lam: Share = 0.95
    value_weight: Weight = 0.5
    value_clip: Positive | None = None
    whiten: bool = True
    time_limit: Literal["bootstrap", "end"] = "bootstrap"
    cut_reply: Literal["bootstrap", "end"] = "end"
    step_weight: Weight = 1.0
    quantile: Share = 0.75
    clone_updates: Natural = 0
    ilql: IlqlConfig = IlqlConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _adaptive_kl_needs_a_start(self) -> Self:
        if self.kl_target is not None and self.kl == 0:
            raise ValueError("kl_target adapts algorithm.kl, which must then start above 0")
        return self


class RolloutConfig(Section):
    lag: Annotated[int, Field(ge=0, le=64)] = 0
    # Never stored: a URL may hold a password, and no folder may say which host is contacted.
    server: Text | None = Field(default=None, exclude=True)
    max_ratio: Annotated[float, Field(ge=1)] = 2.0
    max_gap: Positive = 0.2


class DataConfig(Section):
    path: Text | None = None
    columns: dict[str, Text] = {}
    batch: Count = 64
    min_return: float | None = None
    eval_share: Decay = 0.1
    eval_path: Text | None = None

    @model_validator(mode="after")
    def _a_filter_needs_rows(self) -> Self:
        if self.min_return is not None and self.path is None:
            raise ValueError("min_return filters the rows of data.path, which is not set")
        return self


class OptimizerConfig(Section):
    lr: Weight = 1e-5
    head_lr: Weight = 1e-3
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2, strict=False)] = [0.9, 0.999]
    eps: Positive = 1e-8
    weight_decay: Weight = 0.0
    max_grad_norm: Positive | None = 1.0
    warmup: Natural = 0
    decay: Count | None = None
    floor: Share = 0.1


class CheckpointConfig(Section):
    every: Natural = 10
    minutes: Positive | None = 10.0
    keep: Count = 1
    on_interrupt: bool | Literal["auto"] = "auto"


class EvalConfig(Section):
    every: Natural = 0
    episodes: Count = 32
    curve: bool = True


class DistributedConfig(Section):
    shard: bool = False
    offload: bool = False
    timeout: Positive = 600.0
    restarts: Natural = 0

    @model_validator(mode="after")
    def _offload_needs_shards(self) -> Self:
        if self.offload and not self.shard:
            raise ValueError("offload moves shards to the CPU, so it needs distributed.shard=true")
        return self


class LogConfig(Section):
    trackers: list[Literal["tensorboard", "wandb"]] = []


class Config(Section):
    format: Literal[1] = 1
    output: Text | None = None
    seed: Natural = 0
    updates: Natural = 100
    workers: Annotated[int, Field(ge=1, le=1024)] = 1
    accept_changes: bool = Field(default=False, exclude=True)  # holds for one command, so it is never stored
    model: ModelConfig = ModelConfig()
    env: EnvConfig = EnvConfig()
    prompt: PromptConfig = PromptConfig()
    policy: PolicyConfig = PolicyConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    rollout: RolloutConfig = RolloutConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    distributed: DistributedConfig = DistributedConfig()
    log: LogConfig = LogConfig()


@cache
def known_keys() -> tuple[str, ...]:
    """Every setting, by its dotted key."""
    keys = [key for key, _ in flatten(Config().model_dump())]
    return (
        *keys,
        "accept_changes",
        "rollout.server",
        *(f"model.lora.{name}" for name in LoraConfig.model_fields),
    )


def template_of(config: Config) -> str:
    """The prompt's template. It is still "auto" only where no environment has brought its own."""
    return "plain" if config.prompt.template == "auto" else config.prompt.template
