"""What a run stored, opened as a model, as an agent and as an export."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import runs
import torch

import sayso

pytestmark = pytest.mark.slow

CONTEXT, CANDIDATES = "You see red", [" red", " green door"]
STRONG = {"optimizer.lr": 1e-2}

WITHOUT_SAYSO = """
import json, sys, torch, transformers
context, candidates, *folders = json.loads(sys.argv[1])
found = []
for kind, folder in folders:
    library = __import__("peft") if "Peft" in kind else transformers
    model = getattr(library, kind).from_pretrained(folder).eval()
    tok = transformers.AutoTokenizer.from_pretrained(folder)
    start, scores = tok(context).input_ids, []
    for ids in tok(candidates, add_special_tokens=False).input_ids:
        if "Causal" in kind:
            logits = model(input_ids=torch.tensor([start + ids])).logits[0, len(start) - 1 :]
        else:
            logits = model(input_ids=torch.tensor([start]), labels=torch.tensor([ids])).logits[0]
        scores.append(logits.log_softmax(-1)[range(len(ids)), ids].sum().item())
    found.append(scores)
assert "sayso" not in sys.modules
print(json.dumps(found))
"""


def scores(source):
    return sayso.load(source, precision="float32").score([CONTEXT], CANDIDATES)[0].tolist()


def probabilities(source, *settings):
    agent = sayso.load_agent(source, "model.precision=float32", *settings)
    assert agent.act("You see red", ["red", "green door"], goal="open the door") in ("red", "green door")
    return [math.exp(logprob) for logprob in agent.last.distribution]


def test_exports_give_the_runs_scores_without_sayso(gpt2_folder, t5_folder, tmp_path):
    cases = [
        ("AutoModelForCausalLM", gpt2_folder, {}),
        ("AutoModelForSeq2SeqLM", t5_folder, {"model.freeze_embeddings": True}),
        ("AutoModelForCausalLM", gpt2_folder, {"model.lora.rank": 2}),
        ("AutoPeftModelForCausalLM", gpt2_folder, {"model.lora.rank": 2}),
    ]
    expected, folders = [], []
    for number, (kind, model, settings) in enumerate(cases):
        run = runs.train(tmp_path / f"run{number}", model, STRONG, settings)
        folders.append((kind, str(sayso.export(run, tmp_path / f"export{number}", adapter="Peft" in kind))))
        expected.append(scores(run))
        assert expected[-1] != pytest.approx(scores(model), abs=1e-2)
        assert probabilities(folders[-1][1]) == pytest.approx(probabilities(run), abs=1e-4)
    arguments = [sys.executable, "-c", WITHOUT_SAYSO, json.dumps([CONTEXT, CANDIDATES, *folders])]
    found = json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout)
    assert found == [pytest.approx(each, abs=1e-4) for each in expected]
    assert "sayso/NamedDoor-v0" in (tmp_path / "export0" / "README.md").read_text()


def test_an_export_of_a_4_bit_run_gives_its_scores(gpt2_folder, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = runs.train(tmp_path / "run", gpt2_folder, STRONG, {"model.quantize": "nf4", "model.lora.rank": 2})
    export = sayso.export(run, tmp_path / "export")
    assert "quantization_config" not in (export / "config.json").read_text()
    assert probabilities(export) == pytest.approx(probabilities(run), abs=1e-4)


def test_a_loaded_run_has_its_last_weights_and_its_value_head(gpt2_folder, tmp_path):
    run = runs.train(tmp_path, gpt2_folder)
    loaded = dict(sayso.load(run, precision="float32").named_parameters())
    assert "heads.value.layers.3.weight" in loaded
    for name, weight in runs.weights(run).items():
        assert torch.equal(loaded[name], weight)


def test_a_loaded_agent_acts_as_the_run_did(gpt2_folder, tmp_path):
    earlier = shutil.copytree(runs.train(tmp_path / "run", gpt2_folder, STRONG), tmp_path / "earlier")
    episode = runs.episodes(runs.train(tmp_path / "run", gpt2_folder, STRONG, "updates=3"))[-1]
    agent, (step,) = sayso.load_agent(earlier), episode["steps"]
    choice = agent.act(step["observation"], step["candidates"], goal=episode["goal"])
    assert [math.exp(x) for x in agent.last.distribution] == pytest.approx(step["probabilities"], abs=1e-4)
    assert choice == step["candidates"][step["probabilities"].index(max(step["probabilities"]))]


@pytest.mark.parametrize("start", ["run", "adapter"])
def test_training_goes_on_from_an_earlier_policy_with_that_as_its_reference(start, gpt2_folder, tmp_path):
    first = runs.train(tmp_path / "first", gpt2_folder, STRONG, "model.lora.rank=2")
    source = first if start == "run" else sayso.export(first, tmp_path / "adapter", adapter=True)
    second = runs.train(tmp_path / "second", source, "updates=0", "algorithm.kl=0.1")
    assert probabilities(second) == pytest.approx(probabilities(first), abs=1e-4)
    kls = [line["kl"] for line in runs.metrics(runs.train(second, source, "algorithm.kl=0.1"))]
    assert abs(kls[0]) < 1e-5 < abs(kls[1])
    assert scores(sayso.export(second, tmp_path / "export")) == pytest.approx(scores(second), abs=1e-4)


def test_export_overwrites_nothing(gpt2_folder, tmp_path):
    run = runs.train(tmp_path / "run", gpt2_folder)
    with pytest.raises(sayso.UsageError, match="not an empty folder"):
        sayso.export(run, run)
    with pytest.raises(sayso.UsageError, match="no adapter"):
        sayso.export(run, tmp_path / "export", adapter=True)


def test_a_run_folder_of_format_1_opens_resumes_and_exports(tmp_path, monkeypatch):
    """Never regenerate this folder: it stands for what users have stored."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "data" / "format-1", tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    for source in ("run", "export", sayso.export("run", "again")):
        assert probabilities(source) == pytest.approx(expected["probabilities"], abs=1e-5)
    resumed = runs.metrics(sayso.train("run", updates=3))
    assert [line["update"] for line in resumed] == [1, 2, 3]
    third = expected["third_update"]
    assert {key: resumed[-1][key] for key in third} == pytest.approx(third, abs=1e-4)


def test_an_adapter_is_exported_alone_only_with_the_base_that_peft_would_load(gpt2_folder, tmp_path):
    first = runs.train(tmp_path / "first", gpt2_folder, "updates=0", "model.lora.rank=2")
    continued = runs.train(
        tmp_path / "continued", sayso.export(first, tmp_path / "a", adapter=True), "updates=0"
    )
    assert (sayso.export(continued, tmp_path / "b", adapter=True) / "adapter_config.json").exists()
    stacked = runs.train(tmp_path / "stacked", first, "updates=0", "model.lora.rank=2")
    with pytest.raises(sayso.UsageError, match="PEFT cannot load"):
        sayso.export(stacked, tmp_path / "c", adapter=True)


def test_a_model_beside_another_trainers_files_is_no_run(gpt2_folder, tmp_path):
    folder = shutil.copytree(gpt2_folder, tmp_path / "model")
    (folder / "config.yaml").write_text("epochs: 3")
    assert probabilities(folder) == probabilities(gpt2_folder)


def test_a_run_outlives_the_one_that_it_started_from(gpt2_folder, tmp_path):
    first = runs.train(tmp_path / "first", gpt2_folder, STRONG)
    second = runs.train(tmp_path / "second", first, STRONG)
    third = runs.train(tmp_path / "third", second, STRONG)
    expected = scores(second), scores(third)
    runs.train(first, gpt2_folder, STRONG, "updates=3")
    assert scores(second) == expected[0]
    for earlier in (first, second):
        shutil.rmtree(earlier)
    moved = third.rename(tmp_path / "moved")
    assert scores(moved) == expected[1]
    assert len(runs.metrics(sayso.train(moved, updates=3))) == 3


def test_a_run_starts_from_the_best_checkpoint_of_another(gpt2_folder, tmp_path):
    first = runs.train(
        tmp_path / "first", gpt2_folder, STRONG, "updates=3", "eval.every=2", "eval.episodes=1"
    )
    best = scores(sayso.export(first, tmp_path / "best", checkpoint="best"))
    second = runs.train(tmp_path / "second", first, "updates=0", "model.checkpoint=best")
    assert scores(second) == pytest.approx(best, abs=1e-5) != scores(first)
    for model, named in [(second, "no best checkpoint"), (gpt2_folder, "is for a run")]:
        with pytest.raises(sayso.UsageError, match=named):
            runs.train(tmp_path / "third", model, "model.checkpoint=best")


def test_a_run_in_a_new_environment_calibrates_its_new_actions(gpt2_folder, tmp_path):
    first = runs.train(tmp_path / "first", gpt2_folder, "updates=0")
    second = runs.train(tmp_path / "second", first, "updates=0", "env.id=toy_envs:Corridor")
    assert {"go", "no"} <= set(runs.state(second)["agent"]["offsets"])


@pytest.mark.parametrize(("model", "target"), [("gpt2", "lm_head"), ("gpt2", "wte"), ("t5", "lm_head")])
def test_an_adapter_on_a_tied_layer_is_merged_into_that_layer_alone(model, target, request, tmp_path):
    folder = request.getfixturevalue(f"{model}_folder")
    run = runs.train(tmp_path / "run", folder, STRONG, f"model.lora.targets=[{target}]")
    assert scores(run) != pytest.approx(scores(folder), abs=1e-2)
    assert scores(sayso.export(run, tmp_path / "export")) == pytest.approx(scores(run), abs=1e-4)


def test_a_replaced_adapter_is_refused(gpt2_folder, tmp_path):
    first = runs.train(tmp_path / "first", gpt2_folder, STRONG, "model.lora.rank=2", "updates=1")
    adapter = sayso.export(first, tmp_path / "adapter", adapter=True)
    second = runs.train(tmp_path / "second", gpt2_folder, {"model.adapter": adapter})
    shutil.rmtree(adapter)
    sayso.export(sayso.train(first, updates=2), adapter, adapter=True)
    with pytest.raises(sayso.UsageError, match="the starting weights changed"):
        sayso.train(second, updates=3)
