"""What the wrapper computes, and what heads are shown."""

import families
import numpy as np
import oracle
import pytest
import tiny
import torch
from lamorel_runs import CANDIDATES, CONTEXTS, Spy, Value, ids, true_scores, wrap

from lamorel import BaseModuleFunction
from sayso import UsageError

pytestmark = pytest.mark.slow

TOK = tiny.tokenizer(appends_eos=True)
ROWS = [(index, candidate) for index, own in enumerate(CANDIDATES) for candidate in own]
kinds = pytest.mark.parametrize("build", [tiny.gpt2, tiny.t5])
encodings = pytest.mark.parametrize("pre_encoded", [False, True])


def column(results, key="__score"):
    return [result[key] for result in results]


def seen_by_a_head(build, pre_encoded, v3=False, **options):
    spy = Spy()
    wrapper = wrap(build(TOK), TOK, v3, {"spy": spy}, pre_encode_inputs=pre_encoded, minibatch_size=5)
    wrapper(["spy"], contexts=CONTEXTS, candidates=CANDIDATES, **options)
    return spy.seen


@kinds
@encodings
@pytest.mark.parametrize("keys", [["__score"], ["__score", "value"]])
@pytest.mark.parametrize("size", [1, 2, 64])
def test_scores_and_gradients_are_those_of_unpadded_sequences(build, pre_encoded, keys, size):
    model, value = build(TOK), Value(pre_encoded)
    value.initialize()
    wrapper = wrap(model, TOK, heads={"value": value}, pre_encode_inputs=pre_encoded)
    results = wrapper(keys, contexts=CONTEXTS, candidates=CANDIDATES, require_grad=True, minibatch_size=size)
    actual, expected = column(results), true_scores(model, TOK)
    if "value" in keys:
        actual += [own[:, 0] for own in column(results, "value")]
        for context, own in zip(CONTEXTS, CANDIDATES, strict=True):
            expected.append(value.layer(oracle.run(model, ids(TOK, context), [])[1][0]).expand(len(own)))
    oracle.assert_same_scores(actual, expected)
    found, wanted = (
        oracle.gradient(torch.cat(s).square().sum(), model.parameters()) for s in (actual, expected)
    )
    oracle.assert_same_gradient(found, wanted)


@encodings
@pytest.mark.parametrize("family", ["llama", "mistral", "opt", "gpt_neo", "bloom", "mamba", "lfm2", "bart"])
def test_other_families_give_heads_exact_logits(family, pre_encoded):
    model = families.build(family)
    wrapper = wrap(model, TOK, heads={"spy": Spy()}, pre_encode_inputs=pre_encoded, minibatch_size=3)
    results = wrapper(["__score", "spy"], contexts=families.CONTEXTS, candidates=families.CANDIDATES)
    oracle.assert_same_scores(column(results), oracle.scores(model, families.CONTEXTS, families.CANDIDATES))


@encodings
@pytest.mark.parametrize(("v3", "pad"), [(False, 0), (True, TOK.pad_token_id)])
def test_causal_rows(pre_encoded, v3, pad):
    seen = seen_by_a_head(tiny.gpt2, pre_encoded, v3, tag="x", **({"pad_contexts": True} if v3 else {}))
    width = max(len(ids(TOK, context)) for context in CONTEXTS)
    assert len(seen) == 2
    for start, (outputs, minibatch, contexts, kwargs) in zip((0, 5), seen, strict=True):
        rows = [(ids(TOK, CONTEXTS[index]), ids(TOK, text)) for index, text in ROWS[start : start + 5]]
        longest = max(len(candidate) for _, candidate in rows)
        whole = [[pad] * (width - len(a)) + a + b + [pad] * (longest - len(b)) for a, b in rows]
        mask = [[0] * (width - len(a)) + [1] * len(a + b) + [0] * (longest - len(b)) for a, b in rows]
        first = width - 1 if pre_encoded else 0
        assert minibatch["input_ids"].tolist() == [row[first:] for row in whole]
        assert minibatch["attention_mask"].tolist() == mask
        assert [context["input_ids"] for context in contexts] == [row[: width - 1] for row in whole]
        assert [context["attention_mask"] for context in contexts] == [row[: width - 1] for row in mask]
        assert outputs["logits"].shape == (len(rows), width + longest - first, len(TOK))
        assert [states.shape for states in outputs["hidden_states"]] == [
            (*outputs["logits"].shape[:2], 32)
        ] * 3
        numbers = {"current_minibatch_ids": list(range(start, start + len(rows)))}
        assert kwargs == {"tag": "x", **(numbers if v3 else {})}
        if pre_encoded:
            past = minibatch["past_key_values"]
            assert past.get_seq_length() == past[1][0].shape[2] == width - 1


@encodings
def test_seq2seq_rows(pre_encoded):
    outputs, minibatch, contexts, _ = seen_by_a_head(tiny.t5, pre_encoded)[0]
    rows = [(ids(TOK, CONTEXTS[index]), ids(TOK, text)) for index, text in ROWS[:5]]
    width, longest = (max(len(row[side]) for row in rows) for side in (0, 1))
    padded = [a + [0] * (width - len(a)) for a, _ in rows]
    assert [context["input_ids"] for context in contexts] == padded
    assert minibatch["decoder_input_ids"].tolist() == [[0, *b] + [0] * (longest - len(b)) for _, b in rows]
    assert minibatch["decoder_attention_mask"].sum(1).tolist() == [1 + len(b) for _, b in rows]
    assert minibatch["attention_mask"].sum(1).tolist() == [len(a) for a, _ in rows]
    assert outputs["encoder_last_hidden_state"].shape == (5, width, 32)
    assert len(outputs["decoder_hidden_states"]) == 3
    assert ("encoder_hidden_states" in outputs) != pre_encoded
    if pre_encoded:
        assert [states.shape for states in minibatch["encoder_outputs"]] == [(5, width, 32)]
    else:
        assert minibatch["input_ids"].tolist() == padded


@kinds
@encodings
def test_one_token_contexts_and_missing_candidates(build, pre_encoded):
    model = build(TOK)
    wrapper = wrap(model, TOK, heads={"spy": Spy()}, pre_encode_inputs=pre_encoded)
    results = wrapper(
        ["__score", "spy"], contexts=np.array(["a", "b"]), candidates=np.array([[" go"], [" up"]])
    )
    oracle.assert_same_scores(column(results), true_scores(model, TOK, ["a", "b"], [[" go"], [" up"]]))
    for keys in (["__score"], ["__score", "spy"]):
        for nothing in (None, [], [[], None]):
            assert [own.tolist() for own in column(wrapper(keys, CONTEXTS[:2], nothing))] == [[0.0], [0.0]]
    assert wrapper(["spy"], contexts=[], candidates=[]) == []


@kinds
def test_v3_gives_probabilities_and_takes_its_options(build):
    model = build(TOK)
    wrapper, expected = wrap(model, TOK, v3=True), true_scores(model, TOK)
    probabilities = column(wrapper(["__score"], CONTEXTS, CANDIDATES))
    oracle.assert_same_scores([own.log() for own in probabilities], expected)
    ended = wrapper(["__score"], CONTEXTS[:1], [["go"]], return_logprobs=True, add_eos_on_candidates=True)
    oracle.assert_same_scores(column(ended), true_scores(model, TOK, CONTEXTS[:1], [["go</s>"]]))


def test_v3_padding_options():
    lengths = [len(ids(TOK, CONTEXTS[index])) - 1 for index, _ in ROWS[:5]]
    _, minibatch, contexts, _ = seen_by_a_head(tiny.gpt2, False, v3=True)[0]
    assert [len(context["input_ids"]) for context in contexts] == lengths
    assert minibatch["attention_mask"][:, 0].all()
    _, minibatch, contexts, _ = seen_by_a_head(
        tiny.gpt2, False, True, forced_context_len=30, forced_sequence_len=50
    )[0]
    assert (minibatch["input_ids"].shape[1], {len(context["input_ids"]) for context in contexts}) == (
        50,
        {29},
    )
    assert seen_by_a_head(tiny.t5, True, True, forced_context_len=30)[0][1]["attention_mask"].shape[1] == 30
    for name in ("forced_context_len", "forced_sequence_len"):
        with pytest.raises(UsageError, match=f"{name} is 2"):
            seen_by_a_head(tiny.gpt2, False, True, **{name: 2})


def test_v3_pad_token_id_counts_only_without_a_pad_token():
    bare = tiny.tokenizer()
    bare.pad_token = None
    pads = [wrap(tiny.gpt2(TOK), tok, True, pad_token_id=7).pad_token for tok in (TOK, bare)]
    assert [*pads, wrap(tiny.gpt2(TOK), bare, True).pad_token] == [TOK.pad_token_id, 7, bare.eos_token_id]


def test_a_head_may_return_a_dict_and_must_give_each_row_an_entry():
    class Numbers(BaseModuleFunction):
        def forward(self, outputs, current_minibatch_ids, rows=None, **kwargs):
            return {"number": torch.tensor(current_minibatch_ids[:rows])}

    wrapper = wrap(tiny.gpt2(TOK), TOK, True, {"n": Numbers()}, minibatch_size=2)
    numbers = [own["number"].tolist() for own in column(wrapper(["n"], CONTEXTS, CANDIDATES), "n")]
    assert numbers == [[0, 1, 2], [3], [4, 5, 6], [7, 8]]
    with pytest.raises(UsageError, match=r"'n' must return .* 2 rows, not shape \[1\]"):
        wrapper(["n"], CONTEXTS, CANDIDATES, rows=1)


@kinds
@encodings
def test_a_swapped_in_adapter_trains_with_checkpointing_and_can_be_disabled(build, pre_encoded):
    import peft

    base, model = build(TOK), build(TOK)
    wrapper = wrap(model, TOK, True, {"spy": Spy()}, pre_encode_inputs=pre_encoded)
    wrapper(["__score"], CONTEXTS, CANDIDATES)
    model.gradient_checkpointing_enable()
    targets = {"target_modules": ["q", "v"]} if build is tiny.t5 else {"fan_in_fan_out": True}
    lora = peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, **targets)
    adapted = wrapper._modules["_LLM_model"] = peft.get_peft_model(model, lora)
    adapted.config.use_cache = False
    passes = []
    block = (model.decoder.block if build is tiny.t5 else model.transformer.h)[0]
    for keys in (["__score"], ["__score", "spy"]):
        actual = column(wrapper(keys, CONTEXTS, CANDIDATES, require_grad=True, return_logprobs=True))
        inner = block.layer[0] if build is tiny.t5 else block.attn
        with inner.register_forward_pre_hook(lambda *_: passes.append(1)):
            found = oracle.gradient(torch.cat(actual).sum(), adapted.parameters())
        assert passes
        passes.clear()
        expected = true_scores(adapted, TOK)
        oracle.assert_same_scores(actual, expected)
        oracle.assert_same_gradient(found, oracle.gradient(torch.cat(expected).sum(), adapted.parameters()))
        with adapted.disable_adapter():
            plain = column(wrapper(keys, CONTEXTS, CANDIDATES, return_logprobs=True))
        oracle.assert_same_scores(plain, true_scores(base, TOK))


@kinds
@encodings
@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_stay_next_to_the_context(build, pre_encoded, method):
    import peft

    task = "SEQ_2_SEQ_LM" if build is tiny.t5 else "CAUSAL_LM"
    model = peft.get_peft_model(build(TOK), getattr(peft, method)(task_type=task, num_virtual_tokens=3))
    wrapper = wrap(model, TOK, heads={"spy": Spy()}, pre_encode_inputs=pre_encoded)
    actual = column(wrapper(["__score", "spy"], CONTEXTS, CANDIDATES, require_grad=True))
    expected = true_scores(model, TOK)
    oracle.assert_same_scores(actual, expected)
    found, wanted = (oracle.gradient(torch.cat(s).sum(), model.parameters()) for s in (actual, expected))
    oracle.assert_same_gradient(found, wanted)


def test_a_bare_string_is_one_candidate_of_a_head():
    value = Value()
    value.initialize()
    wrapper = wrap(tiny.t5(TOK), TOK, heads={"value": value})
    flat, nested = (wrapper(["value"], ["a", "b"], each) for each in (["go", "up"], [["go"], ["up"]]))
    torch.testing.assert_close(flat, nested)
    with pytest.raises(UsageError, match="one list for each context"):
        wrapper(["value"], ["a"], ["go", "up"])


def test_a_head_of_lamorels_first_version_sees_one_whole_context():
    class Old(BaseModuleFunction):
        def forward(self, outputs, minibatch, tokenized_context):
            return torch.tensor([tokenized_context["input_ids"][-1]] * len(minibatch["input_ids"]))

    results = wrap(tiny.gpt2(TOK), TOK, heads={"old": Old()}, minibatch_size=2)(["old"], CONTEXTS, CANDIDATES)
    expected = [ids(TOK, context)[-1:] * len(own) for context, own in zip(CONTEXTS, CANDIDATES, strict=True)]
    assert [own.tolist() for own in column(results, "old")] == expected


def test_an_initializer_may_replace_the_built_in_score():
    wrapper = wrap(tiny.gpt2(TOK), TOK, heads={"__score": Spy()})
    assert wrapper(["__score"], ["a"], [["go"]])[0]["__score"].tolist() == [0]


def test_scores_can_be_divided_in_place_and_follow_an_outer_no_grad():
    wrapper = wrap(tiny.gpt2(TOK), TOK)
    halves = column(wrapper(["__score"], CONTEXTS, CANDIDATES, require_grad=True))
    for own in halves:
        own /= 2
    with torch.no_grad():
        whole = column(wrapper(["__score"], CONTEXTS, CANDIDATES, require_grad=True))
    oracle.assert_same_scores([2 * own for own in halves], whole)
    assert (halves[0].requires_grad, whole[0].requires_grad) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidates": ["left", "right"]}, r"one list for each context, such as \[\["),
        ({"candidates": [["left"]]}, "2 contexts but 1 lists"),
        ({"contexts": ["go", ""]}, "Context 1 is empty"),
        ({"contexts": "go"}, "contexts must be a list"),
        ({"contexts": ["go", None]}, "a string or a list of token ids"),
        ({"contexts": ["go", "x" * 600]}, "longer than the model's window of 512"),
        ({"module_function_keys": ["valeu"]}, "no head 'valeu'"),
        ({"module_function_keys": "__score"}, "keys must be a list"),
        ({"minibatch_size": 0}, "minibatch_size must be"),
        ({"temperature": 2}, "'temperature'"),
        ({"peft_adapter": "a"}, "'peft_adapter'"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        wrap(tiny.gpt2(TOK), TOK)(
            **{"module_function_keys": ["__score"], "contexts": ["a", "b"], **arguments}
        )
