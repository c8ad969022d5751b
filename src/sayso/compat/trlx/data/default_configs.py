"""trlx's starting points for PPO, ILQL and SFT."""

from typing import Any

from sayso.compat.trlx.data.configs import (
    ModelConfig,
    OptimizerConfig,
    SchedulerConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
)
from sayso.compat.trlx.data.method_configs import ILQLConfig, PPOConfig, SFTConfig

__all__ = ["default_ilql_config", "default_ppo_config", "default_sft_config"]


def _default(method: Any, model: ModelConfig, lr: float, steps: int, **train: Any) -> TRLConfig:
    return TRLConfig(
        method=method,
        model=model,
        optimizer=OptimizerConfig(
            "adamw", {"lr": lr, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6}
        ),
        scheduler=SchedulerConfig("cosine_annealing", {"T_max": 1e12, "eta_min": lr}),
        tokenizer=TokenizerConfig("gpt2"),
        train=TrainConfig(
            total_steps=steps,
            epochs=100,
            eval_interval=100,
            pipeline="PromptPipeline",
            trainer=f"Accelerate{type(method).__name__.removesuffix('Config')}Trainer",
            **train,
        ),
    )


def default_ppo_config() -> TRLConfig:
    model = ModelConfig("lvwerra/gpt2-imdb", num_layers_unfrozen=2)
    return _default(
        PPOConfig(), model, 3e-5, 10000, seq_length=1024, batch_size=32, checkpoint_interval=10000
    )


def default_ilql_config() -> TRLConfig:
    model = ModelConfig("gpt2")
    return _default(ILQLConfig(), model, 5e-5, 1000, seq_length=64, batch_size=128, checkpoint_interval=1000)


def default_sft_config() -> TRLConfig:
    model = ModelConfig("gpt2")
    return _default(SFTConfig(), model, 1e-4, 1000, seq_length=1024, batch_size=8, checkpoint_interval=10000)
