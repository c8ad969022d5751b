from dataclasses import asdict, dataclass, field

import pytest
import tyro
from transformers import HfArgumentParser

from sayso.compat.trl import PPOConfig


@dataclass
class Arguments:
    ppo_config: PPOConfig = field(default_factory=PPOConfig)


def by_tyro(flags):
    return tyro.cli(
        Arguments, args=[f"--ppo-config.{name}={value}" for name, value in flags.items()]
    ).ppo_config


def by_transformers(flags):
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    return HfArgumentParser(PPOConfig).parse_args_into_dataclasses(arguments)[0]


@pytest.mark.parametrize("parse", [by_tyro, by_transformers])
def test_flags_give_the_config_with_its_derived_values(parse):
    flags = {"batch_size": 16, "gradient_accumulation_steps": 4, "project_kwargs": '{"logging_dir": "logs"}'}
    found = parse(flags).to_dict()
    assert (found["mini_batch_size"], found["backward_batch_size"], found["total_ppo_epochs"]) == (1, 4, 1250)
    assert found["project_kwargs/logging_dir"] == "logs"


def test_a_config_comes_back_from_its_fields_and_any_can_be_assigned():
    config = PPOConfig(batch_size=8, mini_batch_size=4, is_peft_model=True)
    assert PPOConfig(**asdict(config)) == config
    config.total_ppo_epochs = 3
    assert config.to_dict()["total_ppo_epochs"] == 3


def test_defaults_and_aliases():
    assert PPOConfig().mini_batch_size == PPOConfig(batch_size=256).mini_batch_size == 128
    assert PPOConfig(forward_batch_size=4).mini_batch_size == 4
    assert PPOConfig(optimize_cuda_cache=True).optimize_device_cache


@pytest.mark.parametrize(
    "settings",
    [
        {"mini_batch_size": 5},
        {"batch_size": 0},
        {"kl_penalty": "k3"},
        {"log_with": "paper"},
        {"num_ppo_epochs": 2},
    ],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        PPOConfig(**settings)
