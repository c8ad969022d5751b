"""The `method` section of a trlx config: one class for each way to train."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self

from sayso.compat.classic.checks import field_names, refuse_unknown
from sayso.errors import UsageError


@dataclass
class Section:
    """The base of every section of a config."""

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        refuse_unknown(config, field_names(cls), cls.__name__)
        for each in fields(cls):
            if each.name not in config and each.default is MISSING and each.default_factory is MISSING:
                raise UsageError(f"{cls.__name__} needs {each.name!r}.")
        return cls(**config)


def _sampling() -> dict[str, Any]:
    return {"max_new_tokens": 40, "top_k": 0, "top_p": 1.0, "do_sample": True}


@dataclass
class PPOConfig(Section):
    name: str = "PPOConfig"
    ppo_epochs: int = 4
    num_rollouts: int = 128
    chunk_size: int = 128
    init_kl_coef: float = 0.001
    target: float | None = None
    horizon: int = 10000
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 1.0
    scale_reward: str | None = "ignored"
    ref_mean: float | None = None
    ref_std: float | None = None
    cliprange_reward: float | None = 10
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)
    gen_experience_kwargs: dict[str, Any] | None = None
    num_value_layers_unfrozen: int = 0


@dataclass
class ILQLConfig(Section):
    name: str = "ilqlconfig"
    tau: float = 0.7
    gamma: float = 0.99
    cql_scale: float = 0.1
    awac_scale: float = 1.0
    alpha: float = 0.001
    beta: float = 0.0
    steps_for_target_q_sync: int = 5
    two_qs: bool = True
    gen_kwargs: dict[str, Any] = field(
        default_factory=lambda: {"max_new_tokens": 56, "top_k": 20, "beta": 1, "temperature": 1.0}
    )


@dataclass
class SFTConfig(Section):
    name: str = "sftconfig"
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)


@dataclass
class RFTConfig(Section):
    name: str = "RFTConfig"
    gen_kwargs: dict[str, Any] = field(default_factory=_sampling)
    start_percentile: float = 0.7
    end_percentile: float = 0.95
    n_improve_steps: int = 4
    n_generations_per_prompt: int = 32


METHODS: dict[str, type[Section]] = {
    method.__name__.lower(): method for method in (PPOConfig, ILQLConfig, SFTConfig, RFTConfig)
}
