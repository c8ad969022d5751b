"""The stand-ins that `sayso launch --as` installs, and the example programs under them."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from transformers import pipelines

from sayso.compat.classic.loading import translate_all_loading
from sayso.compat.launch.script import launch_script, run_as_library, stand_in
from sayso.errors import UsageError

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(params=["trl", "trlx"])
def name(request):
    stand_in(request.param)
    yield request.param
    for module in [module for module in sys.modules if module.partition(".")[0] == request.param]:
        del sys.modules[module]


@pytest.mark.slow
def test_the_example_trains_and_saves(name, gpt2_folder, tmp_path, monkeypatch):
    tok = tiny.tokenizer()
    config = tiny.gpt2(tok, id2label={0: "NEGATIVE", 1: "POSITIVE"}).config
    judge = tiny.save(tmp_path / "judge", transformers.GPT2ForSequenceClassification(config), tok)
    monkeypatch.setattr(
        sys, "argv", ["", f"--model={gpt2_folder}", f"--judge={judge}", "--steps=1", f"--output={tmp_path}"]
    )

    runpy.run_path(str(EXAMPLES / f"{name}_ppo.py"))

    folders = (tmp_path if name == "trl" else tmp_path / "hf_model", gpt2_folder)
    trained, initial = (transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in folders)
    assert not trained.transformer.ln_f.weight.equal(initial.transformer.ln_f.weight)


def test_a_submodule_is_ours_once_and_a_missing_one_is_named(name):
    submodule = {"trl": "core", "trlx": "models.modeling_ilql"}[name]
    assert sys.modules[f"{name}.{submodule}"] is sys.modules[f"sayso.compat.{name}.{submodule}"]
    with pytest.raises(ModuleNotFoundError, match=f"{name}.colour"):
        __import__(f"{name}.colour")


def test_cuda_is_not_started_before_the_script_chooses_its_gpus(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("sayso.compat.launch.script.stand_in", lambda _: seen.append(dict(os.environ)))
    monkeypatch.setattr("sayso.compat.launch.script.restore_removed_apis", list)
    monkeypatch.setattr("sayso.compat.classic.loading.translate_all_loading", list)
    monkeypatch.setattr("sayso.compat.launch.script.run_as_main", list)
    run_as_library("trl", [__file__])
    assert seen == [{"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}]


def test_a_scripts_own_models_load_as_in_transformers_4(tmp_path, monkeypatch):
    for owner, name in [(transformers.PreTrainedModel, "from_pretrained"), (pipelines, "load_model")]:
        monkeypatch.setattr(owner, name, vars(owner)[name])  # to put it back afterwards
    translate_all_loading()
    tok = tiny.tokenizer()
    judge = tiny.save(tmp_path, transformers.GPT2ForSequenceClassification(tiny.gpt2(tok).config).half(), tok)
    old = {"load_in_8bit": False, "use_auth_token": None, "device_map": {"": 0}}
    assert transformers.AutoModel.from_pretrained(judge, **old).dtype == torch.float32
    assert transformers.GPT2Model.from_pretrained(judge, torch_dtype="auto").dtype == torch.float16
    assert transformers.pipeline("text-classification", judge).model.dtype == torch.float32
    small = transformers.pipeline(
        "text-classification", judge, device_map={"": 0}, model_kwargs={"load_in_8bit": True}
    )
    assert small.model.is_loaded_in_8bit
    assert small("go")[0]["label"].startswith("LABEL")


def test_an_unknown_library_is_refused_before_any_process_starts():
    with pytest.raises(UsageError, match="--as must be one of 'trl', 'trlx', not 'verl'"):
        launch_script(__file__, run_as="verl")
