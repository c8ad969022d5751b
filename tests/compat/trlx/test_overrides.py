"""Subclasses of trlx's classes, and the names that scripts use beside `train`."""

import logging

import pytest
import torch
from torch.testing import assert_close

from sayso.compat import trlx
from sayso.compat.trlx.models import modeling_ilql, modeling_ppo
from sayso.compat.trlx.trainer.accelerate_ppo_trainer import AcceleratePPOTrainer
from sayso.errors import UsageError

IDS = torch.tensor([[1, 2, 3]])
ONLINE = {"reward_fn": lambda samples, **_: [len(each) for each in samples], "prompts": ["a", "b c"]}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(trlx.trlx, "_TRAINERS", dict(trlx.trlx._TRAINERS))


@pytest.mark.parametrize("name", ["loss", "make_experience", "get_arch", "generate", "backward"])
def test_an_override_that_cannot_be_honoured_is_refused(configure, monkeypatch, name):
    trlx.trainer.register_trainer(type("Mine", (AcceleratePPOTrainer,), {name: lambda self: None}))
    with pytest.raises(UsageError, match=f"Mine overrides {name}, "):
        trlx.train(**ONLINE, config=configure("ppo", train__trainer="Mine"))
    monkeypatch.setattr(AcceleratePPOTrainer, name, lambda self: None, raising=False)
    with pytest.raises(UsageError, match=f"AcceleratePPOTrainer overrides {name}, "):
        trlx.train(**ONLINE, config=configure("ppo"))


def test_a_method_configs_own_loss_and_a_trainer_built_by_hand_are_refused(configure, folders):
    config = configure("ppo")
    with pytest.raises(UsageError, match=r"only trlx\.train builds a trainer"):
        AcceleratePPOTrainer(config, reward_fn=print)
    config.method = type("Mine", (modeling_ppo.PPOConfig,), {"loss": lambda self: 0})()
    with pytest.raises(UsageError, match=r"Mine overrides loss.*sayso\.Algorithm"):
        trlx.train(folders["causal"], **ONLINE, config=config)


def test_a_registered_trainer_evaluates_in_its_own_way(configure, logged):
    @trlx.trainer.register_trainer("other")
    class Mine(AcceleratePPOTrainer):
        def evaluate(self):
            return super().evaluate() | {"mine": 1.0}

    trlx.train(**ONLINE, config=configure("ppo", train__trainer="other"))
    assert logged["mine"] == [1, 1]


@pytest.mark.parametrize(
    "name", ["AutoModelForCausalLMWithValueHead", "AutoModelForCausalLMWithHydraValueHead"]
)
def test_a_trained_ppo_folder_loads_with_its_head(configure, tmp_path, name):
    trainer = trlx.train(**ONLINE, config=configure("ppo"))
    trainer.save_pretrained(tmp_path)
    model = getattr(modeling_ppo, name).from_pretrained(tmp_path)
    logits, *_, values = model(IDS)
    expected = trainer.model(IDS, return_dict=True)
    assert_close((logits, values), (expected.logits, expected.value))


def test_a_trained_ilql_folder_loads_with_its_heads(configure, tmp_path):
    trainer = trlx.train(samples=["a b", "c d"], rewards=[0, 1], config=configure("ilql"))
    trainer.save_pretrained(tmp_path)
    model = modeling_ilql.AutoModelForCausalLMWithILQLHeads.from_pretrained(tmp_path)
    _, qs, targets, values, _ = model(IDS, actions_ixs=torch.tensor([[1]]), states_ixs=torch.tensor([[1, 2]]))
    whole = trainer.model(IDS)
    assert_close(
        (qs[1], targets[0], values), (whole.qs[1][:, 1:2], whole.target_qs[0][:, 1:2], whole.value[:, 1:])
    )
    assert model.generate(IDS, max_new_tokens=1).shape == (1, 4)


def test_the_verbosity_silences_the_samples(configure, capsys):
    levels = {logging.getLogger(name): logging.getLogger(name).level for name in ("trlx", "sayso")}
    try:
        trlx.logging.set_verbosity(trlx.utils.logging.ERROR)
        trlx.train(samples=["a b"], config=configure("sft"))
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
    assert not capsys.readouterr().out
    assert [trlx.utils.significant(each) for each in (0.012345, 12345, "x")] == [0.0123, 12300, "x"]


@pytest.mark.parametrize("name", ["opt", "model", "reward_fn", "generate_kwargs", "loss", "generate"])
def test_what_a_constructor_replaces_in_vain_is_refused(configure, name):
    @trlx.trainer.register_trainer
    class Mine(AcceleratePPOTrainer):
        def __init__(self, config, **options):
            super().__init__(config, **options)
            setattr(self, name, print)

    with pytest.raises(UsageError, match=f"{name}, which sayso cannot honour"):
        trlx.train(**ONLINE, config=configure("ppo", train__trainer="Mine"))


def test_a_new_kl_weight_and_a_bodys_own_generate_are_used(configure, logged):
    calls = []

    @trlx.trainer.register_trainer
    class Mine(AcceleratePPOTrainer):
        def learn(self):
            self.kl_ctl.value, body = 0.25, self.model.base_model
            body.generate = lambda **options: calls.append(1) or type(body).generate(body, **options)
            super().learn()

    trlx.train(**ONLINE, config=configure("ppo", train__trainer="Mine"))
    assert calls
    assert set(logged["kl_ctl_value"]) == {0.25}
