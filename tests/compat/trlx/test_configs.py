import pytest
import yaml
from peft import LoraConfig

from sayso.compat import trlx
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.compat.trlx.data.default_configs import default_ilql_config, default_ppo_config, default_sft_config
from sayso.errors import UsageError


@pytest.mark.parametrize(
    ("default", "expected"),
    [
        (
            default_ppo_config,
            (1024, 32, 10000, 10000, "lvwerra/gpt2-imdb", 2, 3e-5, 40, "AcceleratePPOTrainer"),
        ),
        (default_ilql_config, (64, 128, 1000, 1000, "gpt2", -1, 5e-5, 56, "AccelerateILQLTrainer")),
        (default_sft_config, (1024, 8, 1000, 10000, "gpt2", -1, 1e-4, 40, "AccelerateSFTTrainer")),
    ],
)
def test_the_defaults_survive_a_yaml_file(default, expected, tmp_path):
    text = yaml.safe_dump(default().to_dict()).replace(".0e-05", "e-5").replace("ilqlconfig", "ILQLConfig")
    (tmp_path / "config.yml").write_text(text)
    config = TRLConfig.load_yaml(tmp_path / "config.yml")
    train, model = config.train, config.model
    sizes = (train.seq_length, train.batch_size, train.total_steps, train.checkpoint_interval)
    rest = (config.optimizer.kwargs["lr"], config.method.gen_kwargs["max_new_tokens"], train.trainer)
    assert (*sizes, model.model_path, model.num_layers_unfrozen, *rest) == expected


def test_update_adds_kwargs_and_leaves_its_input_intact():
    base = default_ppo_config().to_dict()
    changes = {
        "train.batch_size": 3,
        "method": {"gen_kwargs": {"temperature": 2}},
        "model.peft_config": LoraConfig(),
    }
    config = TRLConfig.update(base, changes).evolve(train={"seed": 1})
    assert (config.train.batch_size, config.train.seed, config.model.peft_config) == (3, 1, LoraConfig())
    assert config.method.gen_kwargs == base["method"]["gen_kwargs"] | {"temperature": 2}
    assert base == default_ppo_config().to_dict()


@pytest.mark.parametrize(
    "changes", [{"train.sead": 1}, {"method": {"sead": 1}}, {"sead": {}}, {"train.seed.sead": 1}]
)
def test_a_typo_is_refused_by_name(changes):
    with pytest.raises(UsageError, match="sead"):
        TRLConfig.update(default_ppo_config(), changes)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("train__trainer", "NeMoPPOTrainer", "train.trainer"),
        ("train__trainer", "AccelerateILQLTrainer", "method must be a ILQLConfig"),
        ("train__pipeline", "Other", "train.pipeline"),
        ("train__minibatch_size", 3, "train.minibatch_size"),
        ("train__eval_interval", 0, "train.eval_interval"),
        ("train__seq_length", float("inf"), "train.seq_length"),
        ("train__resume_from_checkpoint", "nowhere", "train.resume_from_checkpoint"),
        ("train__trainer_kwargs__colour", 1, "colour"),
        ("optimizer__name", "lion", "optimizer.name"),
        ("optimizer__kwargs__colour", 1, "colour"),
        ("scheduler__kwargs__colour", 1, "colour"),
        ("method__gen_kwargs__colour", 1, "colour"),
        ("model__model_extra_configs__colour", 1, "colour"),
        ("model__peft_config", {"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(configure, key, value, named):
    with pytest.raises(UsageError, match=named):
        trlx.train(samples=["a b"], config=configure("sft", **{key: value}))


def test_a_misspelt_attribute_is_refused(configure):
    config = configure("sft")
    config.train.batchsize = 2
    with pytest.raises(UsageError, match=r"'batchsize'\. Did you mean 'batch_size'"):
        trlx.train(samples=["a b"], config=config)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("sft", {}, "needs reward_fn"),
        ("sft", {"samples": []}, "samples is empty"),
        ("sft", {"samples": ["a b", ["a", "b", "c"]]}, r"samples\[1\] must be"),
        ("sft", {"samples": ["a b"], "rewards": [1]}, "does not support rewards"),
        ("ilql", {"dataset": (["a", "b"], [1])}, "2 samples but 1 rewards"),
        ("ilql", {"samples": ["a", "b"], "rewards": [1, None]}, "sample 1 is None"),
        ("ppo", {"reward_fn": len, "prompts": [{"text": "a"}]}, r"prompts\[0\], or its 'prompt'"),
        ("ppo", {"reward_fn": lambda **_: [1.0]}, "1 rewards for 4 samples"),
        ("ppo", {"reward_fn": lambda **_: [0, 0, [float("nan")], 0]}, r"sample 2 is \[nan\]"),
    ],
)
def test_bad_data_is_named(configure, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        trlx.train(**arguments, config=configure(method))


def test_the_keys_of_a_nested_dict_stay_whole(configure):
    extra = {"device_map": {"transformer.h": 0}, "max_memory": {0: "1GB"}}
    for changes in ({"model": {"model_extra_configs": extra}}, {"model.model_extra_configs": extra}):
        assert configure("ppo").evolve(**changes).model.model_extra_configs == extra
