import os

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from sayso.compat import trlx
from sayso.compat.trlx.data.configs import SchedulerConfig
from sayso.errors import UsageError

IDS = torch.tensor([[1, 2, 3]])
LORA = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": True}
ONLINE = {"reward_fn": lambda outputs, **_: [len(output) for output in outputs], "prompts": ["a", "b c", "d"]}
DATA = {
    "ppo": ONLINE,
    "rft": ONLINE,
    "sft": {"samples": [f"a {word}" for word in "abcdef"]},
    "ilql": {"samples": list("abcdef"), "rewards": range(6)},
}
ADAPTIVE = {
    "method__target": 6,
    "method__horizon": 4,
    "method__scale_reward": "running",
    "method__ppo_epochs": 2,
}


@pytest.mark.parametrize(
    ("method", "changes", "launch"),
    [
        ("ppo", ADAPTIVE, "{}"),
        ("ppo", {"model__peft_config": LORA}, "{}"),
        ("ppo", {"method__num_value_layers_unfrozen": 1}, "{}"),
        ("ilql", {"method__steps_for_target_q_sync": 2, "method__alpha": 0.5}, "{}"),
        ("sft", {}, '{"accumulation": 2}'),
        ("rft", {}, "{}"),
    ],
)
def test_a_resumed_run_matches_an_unbroken_one(
    configure, tmp_path, monkeypatch, logged, method, changes, launch
):
    monkeypatch.setenv("SAYSO_LAUNCH", launch)
    config = configure(method, train__total_steps=5, train__checkpoint_interval=3, **changes)
    config.scheduler = SchedulerConfig("linear", {"total_iters": 9})
    unbroken = trlx.train(**DATA[method], config=config)
    rates = logged.pop("learning_rate_group_0")
    config.train.resume_from_checkpoint = str(tmp_path / "ckpts" / "checkpoint_3")
    resumed = trlx.train(**DATA[method], config=config)

    assert logged["learning_rate_group_0"] == pytest.approx(rates[3:])
    assert rates[0] < rates[-1]
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=1e-6)
    assert resumed.progress.held.get("kl_weight") == unbroken.progress.held.get("kl_weight")


def test_folders_are_numbered_and_the_best_is_kept(configure, tmp_path):
    scores = iter([9, 1, 3, 2])
    config = configure("sft", train__total_steps=10, train__checkpoint_interval=8, train__eval_interval=4)
    trainer = trlx.train(**DATA["sft"], metric_fn=lambda **_: {"reward": next(scores)}, config=config)
    trainer.save_pretrained()
    folder = tmp_path / "ckpts"
    assert sorted(os.listdir(folder)) == ["best_checkpoint", "checkpoint_08", "checkpoint_10", "hf_model"]
    trainer.load(folder / "best_checkpoint")
    assert (trainer.progress.step, trainer.progress.best) == (8, 3)

    (folder / "checkpoint_10" / "optimizer.safetensors").unlink()
    with pytest.raises(UsageError, match=r"optimizer\.safetensors is missing"):
        trainer.load(folder / "checkpoint_10")


@pytest.mark.parametrize(("method", "lora"), [("ppo", None), ("ilql", None), ("ppo", LORA)])
def test_hf_model_loads_in_the_plain_libraries_and_here_with_its_heads(configure, tmp_path, method, lora):
    settings = {"train__save_optimizer": False, "train__save_best": False, "model__peft_config": lora}
    trainer = trlx.train(**DATA[method], config=configure(method, **settings))
    folder = tmp_path / "ckpts" / "checkpoint_2"
    assert [os.listdir(folder.parent), os.listdir(folder)] == [["checkpoint_2"], ["hf_model"]]

    loader = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    assert_close(loader.from_pretrained(folder / "hf_model")(IDS).logits, trainer.model(IDS).logits)
    trained = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    for weight in filter(lambda weight: weight.requires_grad, trainer.model.parameters()):
        weight.data.zero_()
    trainer.load(folder)
    assert_close(trainer.model.state_dict(), trained)


@pytest.mark.parametrize("method", ["ppo", "ilql"])
def test_a_checkpoint_in_trlxs_layout_loads(configure, tmp_path, method):
    trainer = trlx.train(**DATA[method], config=configure(method))
    old = trainer.model.state_dict()
    head = {"ppo": "v_head.2.bias", "ilql": "ilql_heads.target_q_heads.1.0.weight"}[method]
    assert {"base_model.transformer.wte.weight", head} <= old.keys()
    trainer.model.config.save_pretrained(tmp_path / "old")
    torch.save(old | {"frozen_head.lm_head.weight": torch.ones(1)}, tmp_path / "old" / "pytorch_model.bin")

    still = {"optimizer__kwargs__lr": 0.0, "scheduler__kwargs__eta_min": 0.0, "train__seed": 5}
    by_path = trlx.train(str(tmp_path / "old"), **DATA[method], config=configure(method, **still))
    config = configure(method, train__resume_from_checkpoint=str(tmp_path / "old"), **still)
    for loaded in (by_path, trlx.train(**DATA[method], config=config)):
        assert_close(loaded.model.state_dict(), old)


@pytest.mark.parametrize(("name", "kind"), [("adam", "Adam"), ("adamw_8bit_bnb", "AdamW8bit")])
def test_other_optimisers_resume(configure, tmp_path, name, kind):
    if name.endswith("bnb"):
        pytest.importorskip("bitsandbytes")
    config = configure("sft", optimizer__name=name, train__checkpoint_interval=1)
    unbroken = trlx.train(**DATA["sft"], config=config)
    config.train.resume_from_checkpoint = str(tmp_path / "ckpts" / "checkpoint_1")
    assert type(unbroken.opt).__name__ == kind
    assert_close(trlx.train(**DATA["sft"], config=config).model.state_dict(), unbroken.model.state_dict())


def test_saving_again_keeps_the_users_own_files_and_no_stale_weights(configure, tmp_path):
    trainer, model = trlx.train(samples=["a b"], config=configure("sft")), tmp_path / "kept" / "hf_model"
    model.mkdir(parents=True)
    for name in ("NOTES.md", "pytorch_model.bin", "adapter_config.json"):
        (model / name).write_text("old")
    trainer.save(model.parent)
    assert [file.name for file in model.iterdir() if file.read_bytes() == b"old"] == ["NOTES.md"]
