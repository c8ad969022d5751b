import weakref

import numpy as np
import oracle
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from sayso import UsageError
from sayso.model import ValueHead, load, scoring
from sayso.model.packing.patching import patched

CONTEXTS = [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7], [9, 0], [1, 2, 3, 4]]
CANDIDATES = [[[5, 6], [5, 7, 8], [0]], [[3]], [[4, 4, 4], [2]], [[9, 9]]]
PAIRS = [
    (i, j, CONTEXTS[i], candidate) for i, own in enumerate(CANDIDATES) for j, candidate in enumerate(own)
]

# Few distinct tokens make for many shared prefixes and repeats.
sequences = st.lists(st.integers(0, 2), min_size=1, max_size=6)
batches = st.lists(st.tuples(sequences, st.lists(sequences, min_size=1, max_size=3)), min_size=1, max_size=3)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@given(batch=batches, budget=st.sampled_from([1, 9, 500]))
@pytest.mark.slow
def test_any_batch_in_any_packing_gives_the_oracles_scores_and_gradient(lm, batch, budget):
    with patched([(lm, "token_budget", budget)]):
        oracle.assert_exact(lm, *zip(*batch, strict=True))


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
@pytest.mark.slow
def test_long_rows_that_are_cut_into_tiles_are_exact(tok, make):
    sizes = {"n_positions": 1024, "initializer_range": 0.2} if make is tiny.gpt2 else {}
    lm = load(make(tok, **sizes), precision="float32")
    ids = np.random.default_rng(0).integers(0, 300, 1300).tolist()
    contexts = [ids[:800], ids[:650], [*ids[:20], *ids[900:1200]], ids[1000:]]
    oracle.assert_exact(lm, contexts, [[ids[5:9], ids[5:7]], [ids[650:654]], [[0]], [ids[:40]]])


def test_heads_read_the_oracles_hidden_states_without_dropout(lm):
    lm.network.train()
    on_contexts = lm.forward(CONTEXTS, CANDIDATES).heads["pair"]
    on_tokens = lm.forward(CONTEXTS, CANDIDATES, token_heads=["pair"]).heads["pair"]
    assert all(module.training for module in lm.network.modules())
    found, wanted = 0, 0
    for i, j, context, candidate in PAIRS:
        expected = lm.heads["pair"][1](oracle.run(lm.model, context, candidate)[1])
        close(on_contexts[i], expected[0])
        close(on_tokens[i][j], expected)
        found += on_contexts[i].sum() + on_tokens[i][j].square().sum()
        wanted += expected[0].sum() + expected.square().sum()
    oracle.assert_same_gradient(*(oracle.gradient(total, lm.parameters()) for total in (found, wanted)))


def test_heads_can_be_left_out_and_need_no_candidates(lm):
    assert lm.forward(CONTEXTS, CANDIDATES, heads=()).heads == {}
    out = lm.forward(CONTEXTS[:2], [[], [[]]])
    close(out.heads["pair"], lm.forward(CONTEXTS, CANDIDATES).heads["pair"][:2])
    assert [scores.tolist() for scores in out.scores] == [[], [0.0]]
    assert lm.score([], []) == []


def test_a_value_head_starts_at_zero_with_one_number_a_row():
    assert ValueHead(8)(torch.randn(3, 5, 8)).tolist() == torch.zeros(3, 5).tolist()


@pytest.mark.parametrize("chunk", [1, scoring.CHUNK_LOGITS])
def test_temperature_reductions_and_kl_in_any_chunks(lm, build, chunk, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", chunk)
    other = build()
    other.model.get_input_embeddings().weight.data.mul_(0.5)
    reduce = {"entropy": lambda logprobs: -(logprobs.exp() * logprobs).sum(-1)}
    out = lm.forward(CONTEXTS, CANDIDATES, temperature=0.7, reduce=reduce, kl_to=other)
    found, wanted = 0, 0
    for i, j, context, candidate in PAIRS:
        ours, theirs = (
            torch.distributions.Categorical(logits=oracle.distributions(each.model, context, candidate, 0.7))
            for each in (lm, other)
        )
        actual = torch.stack(
            [out.token_logprobs[i][j], out.reduced["entropy"][i][j], out.reduced["kl"][i][j]]
        )
        kl = torch.distributions.kl_divergence(ours, theirs)
        expected = torch.stack([ours.log_prob(torch.tensor(candidate)), ours.entropy(), kl])
        close(actual, expected)
        found, wanted = found + actual.sum(), wanted + expected.sum()
    oracle.assert_same_gradient(*(oracle.gradient(total, lm.parameters()) for total in (found, wanted)))


@pytest.mark.parametrize("gradients", [False, True])
def test_kl_holds_the_other_models_logits_a_chunk_at_a_time(lm, build, gradients, monkeypatch):
    other, alive, most = build(), weakref.WeakSet(), []
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 4 * lm.token_rules.vocabulary_size)
    plain = scoring.log_softmax_with_temperature

    def watched(logits, temperature):
        logprobs = plain(logits, temperature)
        alive.add(logprobs.untyped_storage())
        most.append(sum(storage.nbytes() for storage in alive) / (4 * logprobs.shape[1]))
        return logprobs

    monkeypatch.setattr(scoring, "log_softmax_with_temperature", watched)
    with torch.set_grad_enabled(gradients):
        out = lm.forward([[1]], [[list(range(2, 102))]], kl_to=other)
    assert len(out.reduced["kl"][0][0]) == 100
    assert max(most) <= 4 * 4  # rows, of the 100 that each model predicts


def test_each_distinct_token_is_fed_once(gpt2, t5, fed):
    counts = fed(gpt2)
    gpt2.forward(CONTEXTS, CANDIDATES)
    assert counts == [7 + 2 + 1 + 2 + 1]  # the two paths, then the branches 7, 4 4 and 9
    encoded, decoded = fed(t5, encoder=True), fed(t5)
    t5.forward(CONTEXTS, CANDIDATES)
    assert (encoded, decoded) == ([4 + 7 + 2], [4 + 1 + 3])


def test_candidates_of_one_token_cost_nothing_beyond_their_context(build, fed):
    lm = build(token_budget=8)
    counts = fed(lm)
    lm.score([[1, 2, 3]], [[[token] for token in range(200)]])
    assert counts == [1 if lm.is_encoder_decoder else 3]


def test_ten_times_the_work_stays_within_the_budget(build, fed):
    lm = build(token_budget=64)
    counts = fed(lm)
    lm.score([[index, 1, 2, 3] for index in range(100)], [[[4, 5], [6]]] * 100)
    lm.score([[1, 2, 3]], [[[index, 4, 5] for index in range(200)]])
    assert len(counts) > 10
    assert max(counts) <= 64 + 6


def test_calls_repeat_bit_for_bit_and_leave_torchs_generator_alone(tok):
    model = tiny.gpt2(tok)
    state = torch.get_rng_state()
    lm = load(model, precision="float32")
    gradients = [
        oracle.gradient(torch.cat(lm.forward(CONTEXTS, CANDIDATES).scores).sum(), lm.parameters())
        for _ in range(2)
    ]
    lm.generate(CONTEXTS, 2, seed=0)
    assert torch.equal(*gradients)
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def test_a_failed_pass_leaves_a_plain_model(gpt2):
    before = oracle.run(gpt2.model, [1, 2], [3])
    hook = gpt2.model.transformer.h[1].register_forward_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        gpt2.score([[1, 2, 3, 4, 5]], [[[3]]])
    assert not any("forward" in vars(module) for module in gpt2.model.modules())
    assert torch.equal(oracle.run(gpt2.model, [1, 2], [3])[0], before[0])


def test_large_layers_are_exact_with_their_faster_kernel(tok):
    for model in (tiny.gpt2(tok, n_embd=256, n_layer=1), tiny.t5(tok, d_model=256, d_ff=512, num_layers=1)):
        oracle.assert_exact(load(model, precision="float32"), CONTEXTS, CANDIDATES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.score("a", ["b"]), "contexts must be a list"),
        (lambda lm: lm.score(["a"], "b"), "candidates must be a list"),
        (lambda lm: lm.score(["a", "b"], [["c"]]), "2 contexts but 1 lists"),
        (lambda lm: lm.score(["a", "b"], [["c"], "d"]), "not the string 'd'"),
        (lambda lm: lm.score([[1]], [[2, 3]]), "list of token ids, not 2"),
        (lambda lm: lm.score([[1, -100]], ["a"]), "Token id -100"),
        (lambda lm: lm.score(["a"], [[[9999]]]), "Token id 9999"),
        (lambda lm: lm.score(["a"], ["b"], temperature=-1), "temperature"),
        (lambda lm: lm.forward(["a"], ["b"], token_heads=["v"]), "no head named 'v'"),
        (lambda lm: lm.forward(["a"], ["b"], reduce={"sum": torch.sum}), "a row for each"),
        (lambda lm: lm.score(["caf\udce9"], ["b"]), "lone surrogate"),
        (lambda lm: lm.score(["a"], ["b", "\ud83d"]), "lone surrogate"),
        (lambda lm: lm.generate(["a \ud83d b"]), "lone surrogate"),
        (lambda lm: lm.add_head("a.b", torch.nn.Identity()), "a.b"),
    ],
)
def test_mistakes_are_named(gpt2, call, message):
    with pytest.raises(UsageError, match=message):
        call(gpt2)


def test_one_long_row_does_not_pad_many_short_ones(tok, fed):
    lm = load(tiny.gpt2(tok), precision="float32", layout="rows", token_budget=64)
    counts, batch = fed(lm), ([[1]], [[[2] * 40, *([token, 3] for token in range(3, 15))]])
    scores = lm.score(*batch)
    assert max(counts) <= 2 * lm.token_budget
    oracle.assert_same_scores(scores, oracle.scores(lm.model, *batch))
