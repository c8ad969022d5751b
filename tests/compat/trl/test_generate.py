import pytest
import tiny
import torch
from peft import LoraConfig
from transformers import GenerationConfig

from sayso.compat.trl.core import LengthSampler, respond_to_batch, set_seed
from sayso.errors import UsageError

QUERIES = [torch.tensor(row) for row in ([1, 9, 3], [4], [0, 5])]  # one holds the end token
SAMPLING = {"do_sample": True, "top_k": 0.0, "top_p": 1.0, "min_length": -1, "pad_token_id": 9}


def lists(rows):
    return [row.tolist() for row in rows]


def plain(model, **options):
    rows = [
        model.eval().generate(input_ids=q[None], attention_mask=torch.ones(1, len(q)), **options)
        for q in QUERIES
    ]
    return [row[0].tolist() for row in rows]


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6},
        {"max_length": 7, "min_length": 5},
        {"max_new_tokens": 6, "min_new_tokens": 6, "repetition_penalty": 3.0},
        {"max_new_tokens": 4, "min_new_tokens": 4, "repetition_penalty": 3.0, "num_beams": 2},
    ],
)
def test_greedy_responses_are_transformers_own_and_end_only_at_a_generated_eos(build, tok, make, options):
    body = make(tok)
    assert lists(build(body).generate(QUERIES, **options)) == plain(body, **options)


def test_an_argument_switches_the_models_default_off_on_transformers_path_too(build, tok):
    body, options = tiny.gpt2(tok), {"max_new_tokens": 8, "min_new_tokens": 8, "bad_words_ids": [[7]]}
    body.generation_config.no_repeat_ngram_size = 1
    expected = plain(body, no_repeat_ngram_size=0, **options)
    assert lists(build(body).generate(QUERIES, no_repeat_ngram_size=0, **options)) == expected
    assert expected != plain(body, **options)


def test_defaults_on_the_models_config_apply_and_do_not_stop_a_save(build, tok, tmp_path):
    body = tiny.gpt2(tok)
    body.config.max_length = body.config.min_length = 7
    trainer = build(body)
    assert [len(row) for row in trainer.generate(QUERIES)] == [7, 7, 7]
    trainer.model.config.max_length = 9
    trainer.save_pretrained(tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).max_length == 9


def test_samples_end_at_their_first_eos_unless_the_tail_is_kept(build):
    trainer, options = build(), {**SAMPLING, "max_new_tokens": 30, "return_prompt": False}
    set_seed(1)
    cut = lists(trainer.generate(QUERIES, **options))
    set_seed(1)
    kept = lists(trainer.generate(QUERIES, remove_padding=False, pad_to_multiple_of=8, **options))
    assert len(set(map(len, cut))) > 1
    assert all(9 not in row[:-1] and (row[-1] == 9 or len(row) == 30) for row in cut)
    assert kept == [row + [9] * (max(map(len, cut)) - len(row)) for row in cut]


def test_a_float_top_k_of_zero_overrides_the_models_default(build):
    trainer = build()
    trainer.model.pretrained_model.generation_config.top_k = 1

    def first_tokens(**options):
        return {row[-1].item() for row in trainer.generate(QUERIES[:1] * 40, max_new_tokens=1, **options)}

    assert len(first_tokens(do_sample=True)) == 1
    assert len(first_tokens(**SAMPLING)) > 3


def test_each_chunk_draws_a_length(build):
    lengths = iter([2, 5])
    options = {"batch_size": 2, "return_prompt": False, "min_new_tokens": 9}
    assert [len(row) for row in build().generate(QUERIES, lambda: next(lengths), **options)] == [2, 2, 5]
    set_seed(0)
    assert {LengthSampler(2, 5)() for _ in range(50)} == {2, 3, 4}


def test_one_query_gives_a_row_and_a_matrix_is_refused(build):
    trainer = build()
    assert trainer.generate(QUERIES[0], max_new_tokens=4, eos_token_id=-1).shape == (1, 7)
    assert trainer.generate(QUERIES[0], max_new_tokens=1, attention_mask=torch.ones(1, 3)).shape == (1, 4)
    assert trainer.generate(QUERIES[0], max_new_tokens=1, num_return_sequences=3, **SAMPLING).shape == (3, 4)
    assert respond_to_batch(trainer.model, torch.tensor([[1, 2], [3, 4]]), txt_len=40).shape == (2, 40)
    with pytest.raises(ValueError, match="1-D"):
        trainer.generate(QUERIES[0][None])


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
def test_respond_to_batch_ignores_the_models_generation_config(build, tok, make):
    model = build(make(tok)).model

    def respond():
        set_seed(0)
        return respond_to_batch(model, torch.tensor([[1, 2], [3, 4]]), txt_len=12).tolist()

    expected = respond()
    model.body.generation_config.update(
        do_sample=True, repetition_penalty=5.0, min_p=0.9, num_beams=2, forced_eos_token_id=3
    )
    assert respond() == expected


def test_a_peft_reference_responds_with_its_adapters_off(build, tok):
    body = tiny.gpt2(tok, initializer_range=0.2)
    expected = plain(body, max_new_tokens=6)
    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False, lora_alpha=400)
    own, reference = build(body, peft_config=lora).generate(
        QUERIES, generate_ref_response=True, max_new_tokens=6
    )
    assert lists(reference) == expected != lists(own)


@pytest.mark.parametrize(
    "options",
    [
        {"tempreature": 2},
        {"topk": 0},
        {"return_dict_in_generate": True},
        {"num_return_sequences": 2, "num_beams": 2},
        {"attention_mask": torch.tensor([0, 1, 1])},
    ],
)
def test_an_unsupported_argument_is_refused_by_name(build, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        build().generate(QUERIES[0], **options)
