"""Scripts that import trl and trlx, on two real processes."""

import json
import random
from pathlib import Path
from statistics import mean

import peft
import pytest
import tiny
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from sayso.compat import trlx
from sayso.compat.launch.script import launch_script
from sayso.compat.trlx.data.default_configs import default_ppo_config

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
ZERO3 = {
    "distributed_type": "DEEPSPEED",
    "num_processes": 2,
    "deepspeed_config": {
        "zero_stage": 3,
        "zero3_init_flag": True,
        "zero3_save_16bit_model": True,
        "offload_param_device": "cpu",
        "offload_optimizer_device": "cpu",
        "gradient_accumulation_steps": 2,
    },
}


def reports(folder):
    return [json.loads((folder / f"report{rank}.json").read_text()) for rank in range(2)]


def test_trl_949_trains_with_lora_a_device_map_and_cpu_rewards_in_flat_memory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tok = tiny.word_tokenizer("abcdefgh")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=10, eos_token_id=9, initializer_range=0.3, **sizes)
    tiny.save("meta-llama/Llama-2-7b-chat-hf", transformers.LlamaForCausalLM(config), tok)
    rows = (" ".join(random.Random(row).choices("bcdefgh", k=8)) for row in range(800))
    Path("questions.csv").write_text("\n".join(["context", *rows]))
    flags = {"batch-size": 4, "gradient-accumulation-steps": 2, "ppo-epochs": 1, "learning-rate": 0.01}

    arguments = [f"--ppo-config.{name}={value}" for name, value in flags.items()]
    assert launch_script(HERE / "scripts" / "trl_lora.py", arguments, run_as="trl", workers=2) == 0

    first, second = reports(tmp_path)
    assert first["columns"] == ["input_ids", "query", "response"]
    assert first["weights"] == second["weights"]
    assert first["replies"] != second["replies"]
    assert len(first["scores"]) == 100
    assert mean(first["scores"][5:15]) < 0 < mean(first["scores"][-10:])
    for early, late in (first["memory"], second["memory"]):
        # The count varies by a few between runs. A leak would add at least one in each of the 80 steps.
        assert late["tensors"] < early["tensors"] + 10
        assert late["resident"] < early["resident"] + 8 * 2**20
    trained = peft.AutoPeftModelForCausalLM.from_pretrained("trained")
    assert all(weight.any() for name, weight in trained.named_parameters() if "lora_B" in name)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """The folder in which scripts/sharded.py has run under a ZeRO-3 file, and its trlx config."""
    folder, tok = tmp_path_factory.mktemp("sharded"), tiny.word_tokenizer("abcdefgh")
    model = tiny.save(folder / "model", tiny.gpt2(tok, initializer_range=0.1), tok)
    tiny.save(folder / "judge", transformers.GPT2ForSequenceClassification(tiny.gpt2(tok).config), tok)
    config = default_ppo_config().evolve(
        train={"batch_size": 2, "total_steps": 8, "checkpoint_interval": 5, "tracker": None},
        model={"model_path": model, "num_layers_unfrozen": 1},
        tokenizer={"tokenizer_path": model},
        optimizer={"kwargs": {"lr": 0.01, "eps": 1e-3}},
        method={"num_rollouts": 3, "chunk_size": 2, "ppo_epochs": 2, "gen_kwargs": {"max_new_tokens": 5}},
    )
    (folder / "config.yaml").write_text(yaml.safe_dump(config.to_dict()))
    (folder / "zero3.yaml").write_text(yaml.safe_dump(ZERO3))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(HERE.parent / "support"), prepend=":")
        assert launch_script(HERE / "scripts" / "sharded.py", config_file="zero3.yaml", run_as="trlx") == 0
    return folder, config


def test_trlx_461_trains_under_zero3_as_one_process_does_and_transformers_loads_it(sharded, monkeypatch):
    folder, config = sharded
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SAYSO_LAUNCH", '{"accumulation": 2}')
    judge = transformers.AutoModelForSequenceClassification.from_pretrained("judge")

    def reward_fn(samples, tokenizer, **_):
        return [
            judge(tokenizer(text, return_tensors="pt").input_ids).logits.softmax(-1)[0, 1] for text in samples
        ]

    doubled = config.evolve(
        train={"batch_size": 4, "checkpoint_dir": "alone"}, method={"num_rollouts": 6, "chunk_size": 4}
    )
    alone = trlx.train(reward_fn=reward_fn, prompts=["a b c", "d", "e f", "g", "h a"], config=doubled)

    trained, initial = (
        transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("trained", "model")
    )
    assert_close(trained.state_dict(), alone.model.base_model.state_dict(), rtol=0, atol=1e-4)
    assert_close(
        load_file("trained/heads.safetensors"),
        alone.model.v_head.state_dict(prefix="v_head."),
        rtol=0,
        atol=1e-4,
    )
    assert_close(load_file("trained_again/model.safetensors"), load_file("trained/model.safetensors"))
    for name, weight in initial.named_parameters():
        assert torch.equal(weight, trained.get_parameter(name)) != (".h.1." in name or "ln_f" in name), name
    for report in reports(folder):
        assert report["sharded"] == {"policy": True, "reference": True, "judge": False}
        assert report["top_k"] == [[0, 2]]


def test_a_sharded_trl_step_gives_the_originals_statistics(sharded):
    recorded = json.loads((HERE / "data" / "trl_0.11.4_steps.json").read_text())
    for case, steps in reports(sharded[0])[1]["steps"].items():
        # An adaptive KL weight counts both processes' samples, so only a fixed one repeats the second step.
        for found, expected in zip(steps[: 1 + (case == "abs")], recorded[case], strict=False):
            keys = [key for key in found if not key.startswith("time/")]
            assert {key: found[key] for key in keys} == pytest.approx(
                {key: expected[key] for key in keys}, abs=1e-4
            )


def test_a_subclasss_loss_or_update_trains_two_processes_as_the_fast_path_does(sharded):
    first, second = (torch.tensor(report["replicated"]) for report in reports(sharded[0]))
    assert torch.equal(first, second)
    assert_close(first, first[0].expand(3, -1), rtol=0, atol=1e-4)


def test_sharded_trl_generates_unevenly_steps_its_own_optimiser_and_saves_from_one_process(sharded):
    folder = sharded[0]
    assert [report["lengths"] for report in reports(folder)] == [[1, 1], [5, 5]]
    assert reports(folder)[1]["shared"] == [True] * 14 + [False] * 14  # two embeddings and a block of 12
    saved, initial = (
        transformers.AutoModelForCausalLM.from_pretrained(folder / name)(torch.tensor([[1, 2]])).logits[0, 1]
        for name in ("by_trl", "model")
    )
    assert saved.log_softmax(-1)[3].item() == pytest.approx(reports(folder)[1]["logprob"], abs=1e-5)
    assert not torch.allclose(saved, initial, atol=1e-3)
    body = transformers.AutoModelForCausalLM.from_pretrained(folder / "by_body")
    assert torch.equal(body(torch.tensor([[1, 2]])).logits[0, 1], saved)
    assert not reports(folder)[0]["adapter_sharded_at_stage_2"]
