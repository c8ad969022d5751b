import numpy as np
import oracle
import pytest
import tiny
import torch
from lamorel_runs import CONTEXTS, ids, wrap
from transformers import GenerationConfig

TOK = tiny.tokenizer()
kinds = pytest.mark.parametrize("build", [tiny.gpt2, tiny.t5])


def plain(model, context, **options):
    prompt = torch.tensor([ids(TOK, context)])
    out = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, **options
    )
    return out, out.sequences[:, 1 if model.config.is_encoder_decoder else prompt.shape[1] :]


@kinds
@pytest.mark.parametrize("options", [{"max_new_tokens": 4}, {"max_length": 20, "repetition_penalty": 9.0}])
def test_greedy_text_is_that_of_each_context_alone(build, options):
    model = build(TOK)
    results = wrap(model, TOK).generate(CONTEXTS, False, **options)
    for context, (result,) in zip(CONTEXTS, results, strict=True):
        out, (tokens,) = plain(model, context, **options, output_scores=True)
        expected = torch.cat(out.scores).softmax(-1)[range(len(tokens)), tokens]
        np.testing.assert_allclose(result["tokens_probability"], expected, 1e-3)
        assert result.keys() == {"text", "tokens", "tokens_probability", "text_probability"}
        assert result["tokens"].tolist() == tokens.tolist()
        assert result["text"] == TOK.decode(tokens, skip_special_tokens=True)
        assert result["text_probability"].shape == ()
        np.testing.assert_allclose(
            result["text_probability"], result["tokens_probability"].prod(), 1e-4, 1e-37
        )


@kinds
def test_samples_stop_at_the_end_token_and_have_the_sampled_distribution(build):
    model, ends = build(TOK), list(range(0, len(TOK), 3))
    options = {"do_sample": True, "temperature": 2.0, "top_k": 20, "eos_token_id": ends}
    model.generate = None  # sayso's own sampler has these options
    results = wrap(model, TOK).generate(CONTEXTS, True, **options, max_new_tokens=6, num_return_sequences=4)
    assert len({len(sample["tokens"]) for samples in results for sample in samples}) > 1
    for context, samples in zip(CONTEXTS, results, strict=True):
        assert len(samples) == 4
        for sample in samples:
            tokens = sample["tokens"].tolist()
            assert not set(tokens[:-1]) & set(ends)
            assert tokens[-1] in ends or len(tokens) == 6
            full = oracle.distributions(model, ids(TOK, context), tokens, 2.0).detach()
            expected = full[range(len(tokens)), tokens] - full.topk(20).values.logsumexp(-1)
            np.testing.assert_allclose(sample["tokens_logprob"], expected, atol=1e-4)
            np.testing.assert_allclose(sample["text_logprob"], expected.sum(), atol=1e-4)


def test_a_generation_config_keeps_the_models_end_tokens():
    model = tiny.gpt2(TOK)
    ends = model.generation_config.eos_token_id = list(range(1, len(TOK), 2))
    config = GenerationConfig(do_sample=True, max_new_tokens=20, num_return_sequences=8)
    (samples,) = wrap(model, TOK).generate(["go"], True, generation_config=config)
    assert len({len(sample["tokens"]) for sample in samples}) > 1
    assert all(sample["tokens"][-1] in ends and np.isfinite(sample["text_logprob"]) for sample in samples)


def test_an_option_of_none_switches_the_models_end_token_off():
    model = tiny.gpt2(TOK)
    model.generation_config.eos_token_id = list(range(len(TOK)))
    options = {"max_new_tokens": 4, "eos_token_id": None}
    ((written,),) = wrap(model, TOK).generate(["go"], True, **options)
    assert written["tokens"].tolist() == plain(model, "go", **options)[1][0].tolist()


@kinds
def test_beams(build):
    model, options = build(TOK), {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 3}
    for context, beams in zip(CONTEXTS, wrap(model, TOK).generate(CONTEXTS, True, **options), strict=True):
        out, sequences = plain(model, context, output_scores=True, **options)
        np.testing.assert_allclose([beam["beam_score"] for beam in beams], out.sequences_scores, atol=1e-4)
        for beam, sequence in zip(beams, sequences.tolist(), strict=True):
            tokens = beam["tokens"].tolist()
            assert tokens == sequence[: len(tokens)]
            expected = oracle.token_logprobs(model, ids(TOK, context), tokens).detach()
            np.testing.assert_allclose(beam["tokens_logprob"], expected, atol=1e-4)


def test_a_stopping_rule_leaves_no_padding_and_unknown_options_are_named():
    def at_even(sequences, scores, **_):
        return sequences[:, -1] % 2 == 0

    wrapper = wrap(tiny.gpt2(TOK), TOK)
    options = {
        "do_sample": True,
        "max_new_tokens": 30,
        "num_return_sequences": 6,
        "stopping_criteria": [at_even],
    }
    (samples,) = wrapper.generate(["go"], True, **options)
    assert [int((sample["tokens"] % 2 == 0).sum()) for sample in samples] == [1] * 6
    assert all(sample["tokens"][-1] % 2 == 0 for sample in samples)
    with pytest.raises(ValueError, match="max_tokens"):
        wrapper.generate(["go"], True, max_tokens=3)
