import json
from functools import partial

import accelerate
import families
import huggingface_hub
import oracle
import pytest
import runs
import tiny
import torch
import transformers

import sayso
from sayso import UsageError
from sayso.model import ValueHead, check_source, devices, load, loading

BATCH = [[1, 2, 3, 4], [1, 2, 9]], [[[5, 6], [7]], [[0, 8]]]


def test_a_folder_loads_quietly_with_or_without_its_weights(t5_folder, tok, capfd):
    lm, blank = (load(t5_folder, precision="float32", pretrained=flag) for flag in (True, False))
    assert capfd.readouterr() == ("", "")
    oracle.assert_same_scores(lm.score(*BATCH), oracle.scores(tiny.t5(tok), *BATCH))
    assert not torch.allclose(lm.score(*BATCH)[0], blank.score(*BATCH)[0], atol=0.01)
    assert (lm.hidden_size, lm.window, lm.is_encoder_decoder) == (32, None, True)
    assert lm.encode("go")[0][-1] == tok.eos_token_id


def test_what_is_not_a_language_model_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent.*no such folder"):
        load(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"config\.json"):
        check_source(tmp_path)
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="vit model"):
        check_source(tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"model\.safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UsageError, match="Cannot load the model"):
        load(tmp_path)


def test_pickled_weights_are_read_only_when_trusted(tmp_path, tok):
    model = tiny.gpt2(tok)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="Pickled"):
        load(tmp_path)
    lm = load(tmp_path, precision="float32", trust_remote_code=True)
    oracle.assert_same_scores(lm.score(*BATCH), oracle.scores(model, *BATCH))


def test_a_folders_own_code_runs_only_when_trusted(tmp_path, tok):
    tiny.gpt2(tok).save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class Config(GPT2Config):\n    model_type = 'own'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = '"own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"gpt2"', classes))
    with pytest.raises(UsageError, match="trust_remote_code"):
        load(tmp_path)
    assert type(load(tmp_path, trust_remote_code=True).model).__name__ == "Model"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"precision": "fp16"}, "precision.*'fp16'"),
        ({"truncate": True}, "truncate"),
        ({"layout": "shared_encoder"}, "'tree' or 'rows'"),
        ({"token_budget": 0}, "token_budget"),
        ({"lora": {"r": 4}}, "rank"),
        ({"lora": {"targets": ["nothing"]}}, "nothing"),
        ({"train_blocks": 3}, "2 blocks"),
        ({"quantize": "nf4"}, "name or folder"),
        ({"revision": "v1"}, "name or folder"),
        ({"device": "cuda:99"}, "no device 'cuda:99'.*cpu"),
    ],
)
def test_wrong_options_are_named(tok, wrong, message):
    with pytest.raises(UsageError, match=message):
        load(tiny.gpt2(tok), **wrong)


def test_bfloat16_is_close_and_keeps_weights_and_results_in_float32(tok):
    model = tiny.gpt2(tok, n_embd=256, n_layer=1).bfloat16()
    lm = load(model, precision="bfloat16", heads={"value": ValueHead(256)})
    out = lm.forward(*BATCH)
    error = (torch.cat(out.scores) - torch.cat(oracle.scores(model, *BATCH))).abs().max()
    assert 1e-5 < error < 0.05
    assert {x.dtype for x in (*lm.parameters(), *out.scores, out.heads["value"])} == {torch.float32}
    with lm.frozen():
        torch.testing.assert_close(lm.score(*BATCH), out.scores, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "tree"), ("gpt2", "tree"), ("t5", "shared_encoder"), ("bloom", "rows")]
)
def test_frozen_weights_may_stay_in_bfloat16(family, layout):
    lm = load(families.build(family).bfloat16(), precision="bfloat16", lora={})
    stats = lm.update(*BATCH, lambda out, _: (out.scores[0].sum(), 1), lm.optimizer(lr=0.01))
    assert (lm.layout, stats["skipped"]) == (layout, 0)
    assert any(parameter.dtype == torch.bfloat16 for parameter in lm.parameters())
    assert len(lm.generate([[1]], 3, end_tokens=[])[0][0].tokens) == 3


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_asks_the_hardware(monkeypatch, native, expected):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8 if native else 7, 5))
    assert {devices.choose_precision("auto", [torch.device(name)]) for name in ("cpu", "cuda:0")} == {
        expected
    }


def test_a_present_device_is_accepted_however_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for name in ("auto", 0, "0", "cuda", "CUDA:0", "gpu:0", torch.device("cuda"), [0]):
        assert devices.resolve(name) == [torch.device("cuda:0")]
    assert devices.resolve([1, "cpu"]) == [torch.device("cuda:1"), torch.device("cpu")]
    with pytest.raises(UsageError, match="cuda:0, cuda:1"):
        devices.resolve(2)


def test_a_model_placed_by_a_device_map_is_exact(tmp_path):
    model = families.build("llama")
    expected = oracle.scores(model, *BATCH)
    placement = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    lm = load(
        accelerate.dispatch_model(model, placement | {"model.layers.1": "disk"}, offload_dir=tmp_path),
        precision="float32",
    )
    assert lm.layout == "tree"
    oracle.assert_same_scores(lm.score(*BATCH), expected)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
def test_gpus_give_the_cpus_numbers(tok, make, count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")
    lm = load(make(tok), precision="float32", device=list(range(count)), heads={"value": ValueHead(32)})
    oracle.assert_same_scores([own.cpu() for own in lm.score(*BATCH)], oracle.scores(make(tok), *BATCH))
    sample = lm.generate([[1, 2]], 3, seed=0)[0][0]
    oracle.assert_same_scores(sample.logprobs.cpu(), oracle.token_logprobs(make(tok), [1, 2], sample.tokens))
    assert not lm.update(*BATCH, lambda out, _: (out.scores[0].sum(), 1), lm.optimizer(lr=0.01))["skipped"]


def test_a_refused_load_leaves_the_users_model_as_it_was(tok):
    model = tiny.gpt2(tok)
    with pytest.raises(UsageError, match="train_blocks"):
        load(model, lora={"rank": 2}, train_blocks=9)
    assert all(weight.requires_grad and "lora" not in name for name, weight in model.named_parameters())


def test_a_head_with_a_dense_layer_takes_frozen_weights_in_16_bits():
    model = families.build("bert").bfloat16()
    expected = oracle.scores(families.build("bert"), *BATCH)
    found = load(model, precision="bfloat16", lora={"rank": 2}).score(*BATCH)
    torch.testing.assert_close(found, expected, atol=0.2, rtol=0)


def test_the_layout_is_probed_without_tf32_which_then_comes_back(tok, request):
    matmul, seen, model = torch.backends.cuda.matmul, set(), tiny.gpt2(tok)
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    model.transformer.h[0].register_forward_hook(lambda *_: seen.add(matmul.fp32_precision))
    load(model, precision="float32")
    assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")


@pytest.fixture
def offline_hub(tmp_path, monkeypatch, tok):
    """A cache that holds two revisions of own/model, whose weights have the seeds 0 and 1."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "models--own--model"
    (home / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("main", "v1")):
        (home / "refs" / revision).write_text(str(seed) * 40)
        tiny.save(home / "snapshots" / (str(seed) * 40), tiny.gpt2(tok, seed), tok)


def test_a_revision_is_loaded_and_its_adapter_remembers_it(offline_hub, tmp_path, tok):
    lm = load("own/model", revision="v1", precision="float32", lora={"rank": 1})
    lm.model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for name, seed in (("own/model", 0), ("own/model@v1", 1), (tmp_path / "adapter", 1)):
        found = load(name, precision="float32").score(*BATCH)
        oracle.assert_same_scores(found, oracle.scores(tiny.gpt2(tok, seed), *BATCH))
    with pytest.raises(UsageError, match="is a folder"):
        load(tmp_path / "adapter", revision="v1")
    with pytest.raises(UsageError, match=r"own/model@v2.*HF_HUB_OFFLINE"):
        load("own/model", revision="v2")


@pytest.mark.slow
def test_a_run_starts_from_its_revision(offline_hub, tmp_path, tok, no_report):
    settings = {"model.revision": "v1", "model.layout": "rows", "model.cache_mb": 0, "model.train_blocks": 1}
    lm = sayso.load(runs.train(tmp_path / "run", "own/model", settings, {"updates": 1}))
    assert torch.equal(lm.model.transformer.wte.weight, tiny.gpt2(tok, 1).transformer.wte.weight)
    assert (lm.layout, lm.cache_mb) == ("rows", 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_a_multimodal_checkpoint_loads_by_name_and_trains_its_text_part(tmp_path, family):
    model = families.build_multimodal(family)
    model.save_pretrained(tmp_path)
    for lora in (None, {"rank": 1}):
        lm = load(tmp_path, precision="float32", lora=lora)
        assert lm.layout == "tree"
        oracle.assert_same_scores(lm.score(*BATCH), oracle.scores(model, *BATCH))
        lm.backward(*BATCH, lambda out, _: (out.scores[0].sum(), 1))
        assert all(weight.grad is not None for weight in lm.parameters() if weight.requires_grad)
        sample = lm.generate([[1, 2]], 3, seed=0)[0][0]
        oracle.assert_same_scores(sample.logprobs, oracle.token_logprobs(model, [1, 2], sample.tokens))


@pytest.mark.parametrize(
    ("method", "lora", "expected"),
    [
        ("fp8", None, "device_map"),
        ("mxfp4", None, "device_map"),
        ("mxfp4", {"rank": 1}, "quantization_config"),
    ],
)
def test_a_stored_quantisation_is_placed_as_it_is_read_or_widened_to_train(
    tmp_path, tok, monkeypatch, method, lora, expected
):
    config = tiny.gpt2(tok).config.to_dict() | {"quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    asked = {}
    monkeypatch.setattr(loading.hub, "read_model", lambda *_, **given: asked.update(given) or tiny.gpt2(tok))
    load(tmp_path, device="cpu", lora=lora)
    assert list(asked) == [expected]
    assert asked[expected].dequantize if lora else asked[expected] == {"": torch.device("cpu")}
