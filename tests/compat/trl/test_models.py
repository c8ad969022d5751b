import fractions
import sys

import peft
import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from sayso.compat.trl import AutoModelForCausalLMWithValueHead as Model
from sayso.compat.trl import BestOfNSampler, core, create_reference_model
from sayso.compat.trl.core import logprobs_from_logits, masked_mean, masked_var, masked_whiten
from sayso.errors import UsageError

IDS = torch.tensor([[1, 2, 3, 0]])


def lora(task="CAUSAL_LM"):
    return peft.LoraConfig(task_type=task, fan_in_fan_out=True, init_lora_weights=False)


def test_forward_gives_logits_loss_and_values_whatever_the_left_padding(gpt2_folder):
    model = Model.from_pretrained(gpt2_folder).eval()
    plain = model.pretrained_model(IDS, labels=IDS, output_hidden_states=True)
    head = model.v_head.summary
    expected = (plain.logits, plain.loss, plain.hidden_states[-1] @ head.weight[0] + head.bias)
    assert_close(model(IDS, labels=IDS), expected)

    mask = torch.tensor([[0, 0, 1, 1, 1, 1]])
    logits, loss, values, cache = model(
        torch.tensor([[7, 7, 1, 2, 3, 0]]), None, mask, return_past_key_values=True
    )
    assert_close((logits[:, 2:], loss, values[:, 2:]), (expected[0], None, expected[2]))
    assert cache.get_seq_length() == 6


def test_the_heads_options(gpt2_folder):
    options = {"summary_dropout_prob": 0.5, "v_head_init_strategy": "normal", "v_head_initializer_range": 50}
    head = Model.from_pretrained(gpt2_folder, **options).v_head
    assert (head.dropout.p, head.summary.bias.item()) == (0.5, 0)
    assert 25 < head.summary.weight.std() < 100


@pytest.mark.parametrize("adapter", [False, True])
def test_a_saved_model_loads_here_and_in_the_plain_libraries(gpt2_folder, tmp_path, build, adapter):
    trainer = build(
        transformers.GPT2LMHeadModel.from_pretrained(gpt2_folder), peft_config=lora() if adapter else None
    )
    folder = tmp_path / "not" / "yet"
    trainer.save_pretrained(folder)

    assert {"README.md", "tokenizer.json"} <= {path.name for path in folder.iterdir()}
    assert_close(Model.from_pretrained(folder).eval()(IDS), trainer.model(IDS))
    loader = peft.AutoPeftModelForCausalLM if adapter else transformers.AutoModelForCausalLM
    assert_close(loader.from_pretrained(folder)(IDS).logits, trainer.model(IDS)[0])
    for options in ({}, {"is_trainable": True}, {"peft_config": lora()}) if adapter else ():
        body = Model.from_pretrained(folder, **options).pretrained_model
        assert any(weight.requires_grad for weight in body.parameters()) == bool(options)


def test_an_old_pickled_checkpoint_loads_and_one_with_objects_is_refused(gpt2_folder, tmp_path):
    model = Model.from_pretrained(gpt2_folder).eval()
    model.config.save_pretrained(tmp_path)
    weights = model.pretrained_model.state_dict() | model.v_head.state_dict(prefix="v_head.")
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert_close(Model.from_pretrained(tmp_path).eval()(IDS), model(IDS))

    torch.save(weights | {"note": fractions.Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="not tensors"):
        Model.from_pretrained(tmp_path)


def test_arguments_of_transformers_4_are_translated(tok, tmp_path, build, batch):
    folder = tiny.save(tmp_path, tiny.gpt2(tok).bfloat16(), tok)
    model = Model.from_pretrained(folder, device_map={"": 0}, load_in_8bit=False)
    assert model.pretrained_model.dtype == torch.float32
    half = Model.from_pretrained(folder, torch_dtype=torch.bfloat16).pretrained_model
    assert half.dtype == torch.bfloat16
    trainer = build(half, peft_config=lora())
    assert trainer.step(*batch)["ppo/loss/value"] > 0
    assert trainer.model(IDS)[0].dtype == torch.float32


def test_an_8_bit_model_trains_its_adapter(tok, tmp_path, build, batch):
    pytest.importorskip("bitsandbytes")
    folder = tiny.save(tmp_path, tiny.gpt2(tok), tok)
    body = Model.from_pretrained(folder, load_in_8bit=True, device_map={"": 0}).pretrained_model
    assert body.transformer.h[0].mlp.c_fc.weight.dtype == torch.int8
    trainer = build(body, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"), learning_rate=0.01)
    assert abs(trainer.step(*batch)["objective/kl"]) < 1e-4 < abs(trainer.step(*batch)["objective/kl"])


def test_two_kinds_of_quantization_are_refused(gpt2_folder):
    with pytest.raises(UsageError, match="either quantization_config"):
        Model.from_pretrained(gpt2_folder, load_in_8bit=True, quantization_config={"load_in_4bit": True})


def test_an_adapter_imports_bitsandbytes_without_its_hub_kernel(gpt2_folder, monkeypatch):
    pytest.importorskip("bitsandbytes")
    kernels = []
    monkeypatch.setattr(
        "sayso.model.adapters.import_extra", lambda *_: kernels.append(sys.modules["kernels"])
    )
    Model.from_pretrained(gpt2_folder, peft_config=lora())
    assert kernels == [None]


def test_an_unknown_argument_is_refused_by_name(gpt2_folder, tok):
    for source in (gpt2_folder, tiny.gpt2(tok)):
        with pytest.raises(UsageError, match="colour"):
            Model.from_pretrained(source, colour=1)


def test_a_reward_adapter_scores_and_leaves_the_policy_as_it_was(gpt2_folder, tmp_path):
    classifier = transformers.GPT2ForSequenceClassification.from_pretrained(gpt2_folder, num_labels=1)
    judge = peft.get_peft_model(classifier, lora("SEQ_CLS")).eval()
    judge.save_pretrained(tmp_path)
    model = Model.from_pretrained(gpt2_folder, peft_config=lora(), reward_adapter=str(tmp_path)).eval()
    before = model(IDS)

    assert_close(model.compute_reward_score(IDS, torch.ones_like(IDS))[:, -1], judge(IDS).logits)
    assert_close(model(IDS), before)
    for name, weight in model.named_parameters():
        assert weight.requires_grad == (".default." in name or name.startswith("v_head")), name


def test_a_pattern_names_the_first_unshared_block(gpt2_folder):
    model = Model.from_pretrained(gpt2_folder)
    reference = create_reference_model(model, 1, pattern="transformer.h.{layer}")
    ours, theirs = (each.pretrained_model.transformer.h for each in (model, reference))
    assert [a.ln_1.weight is b.ln_1.weight for a, b in zip(ours, theirs, strict=True)] == [True, False]
    assert not reference.training
    assert not any(weight.requires_grad for weight in reference.parameters())
    with pytest.raises(UsageError, match="num_shared_layers is 2"):
        create_reference_model(model, 2)


def test_the_tensor_helpers():
    values, mask = torch.tensor([1.0, 3.0, 6.0]), torch.tensor([1, 1, 0])
    assert (masked_mean(values, mask), masked_var(values, mask)) == (2, 2)
    assert_close(masked_whiten(values, mask, shift_mean=False), (values - 2) / 2**0.5 + 2)
    assert_close(
        logprobs_from_logits(values.log()[None, None], torch.tensor([[1]])), torch.tensor([[0.3]]).log()
    )


def test_loading_options_for_a_loaded_model_draw_a_warning(tok, caplog):
    model = Model.from_pretrained(tiny.gpt2(tok), torch_dtype=torch.bfloat16, device_map={"": 0})
    assert model.pretrained_model.dtype == torch.float32
    assert "no effect: torch_dtype, device_map" in caplog.text
    with pytest.raises(UsageError, match="'dropout'"):
        Model.from_pretrained(tiny.gpt2(tok), dropout=0.1)


@pytest.mark.parametrize("key", ["target_modules", "modules_to_save"])
def test_a_misspelt_layer_in_the_peft_config_is_refused(gpt2_folder, key):
    names = {"target_modules": ["c_fc"], "modules_to_save": ["ln_f", "v_head"]}
    Model.from_pretrained(gpt2_folder, peft_config=peft.LoraConfig(fan_in_fan_out=True, **names))
    names[key].append("lm_haed")
    with pytest.raises(UsageError, match="'lm_haed' matches no layer"):
        Model.from_pretrained(gpt2_folder, peft_config=peft.LoraConfig(fan_in_fan_out=True, **names))


def test_an_adapter_that_was_frozen_later_is_refused_as_the_policy(tok, build):
    body = peft.prepare_model_for_kbit_training(peft.get_peft_model(tiny.gpt2(tok), lora()))
    with pytest.raises(UsageError, match=r"frozen.*is_trainable=True"):
        build(body)


def test_the_state_dict_has_plain_names_and_either_form_loads(tok):
    first, second = (Model.from_pretrained(tiny.gpt2(tok, seed)) for seed in (0, 1))
    state = first.state_dict()
    assert list(state) == [
        *first.pretrained_model.state_dict(),
        "v_head.summary.weight",
        "v_head.summary.bias",
    ]
    second.load_state_dict(state)
    assert_close(second.state_dict(), state)
    second.load_state_dict(
        {(k if "v_head" in k else f"pretrained_model.{k}"): 2 * x for k, x in state.items()}
    )
    assert_close(second.state_dict(), {name: 2 * weight for name, weight in state.items()})


def test_the_models_config_sets_the_heads_dropout(tok):
    assert Model.from_pretrained(tiny.gpt2(tok, summary_dropout_prob=0.3)).v_head.dropout.p == 0.3


def test_best_of_n_keeps_the_highest_scores(tok):
    judged = []

    def judge(texts):
        judged.append(texts)
        return [0.0, 2.0, -1.0, 5.0]

    sampler = BestOfNSampler(Model.from_pretrained(tiny.gpt2(tok)), tok, judge, lambda: 6, n_candidates=2)
    assert sampler.generate([[1, 2], IDS[0]], do_sample=True) == [[each[3], each[1]] for each in judged]
    assert sampler.generate([1, 2])[0][0].startswith("b c")


def test_the_helpers_for_subclasses():
    values = torch.tensor([1.0, 2.0, 6.0])
    assert_close(core.whiten(values, False), (values - 3) / 7**0.5 + 3)
    assert_close(core.entropy_from_logits(torch.zeros(1, 4)), torch.tensor([4.0]).log())
    assert core.clip_by_value(values, values * 0 + 2, values * 0 + 3).tolist() == [2, 2, 3]
    stacked = core.stack_dicts([core.flatten_dict({"a": {"b": each}}) for each in (values, values[0])])
    assert core.stats_to_np(stacked)["a/b"].tolist() == [[1, 2, 6], [1, -1, -1]]
    assert core.convert_to_scalar({"one": values[:1], "text": "x"}) == {"one": 1.0, "text": "x"}
