from collections import Counter

import oracle
import pytest
import tiny
import torch

from sayso import SaysoError, UsageError
from sayso.model import load

CONTEXTS = [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6], [9, 0, 7, 7]]


def tokens(groups):
    return [[sample.tokens for sample in group] for group in groups]


def scripted(ids):
    """A hook that makes every sample write these ids."""
    remaining = iter(ids)
    return lambda logits, hidden: logits.index_fill(1, torch.tensor([next(remaining)]), 1e4)


def test_recorded_logprobs_are_the_oracles_and_forward_repeats_them(lm):
    lm.model.generation_config.top_k = 2
    groups = lm.generate(CONTEXTS, 6, n=3, temperature=1.3, seed=0, end_tokens=range(40))
    again = lm.forward(CONTEXTS, tokens(groups), temperature=1.3, kl_to=lm.reference())
    assert {sample.reason for group in groups for sample in group} == {"end", "length"}
    for context, group, repeated, kl in zip(
        CONTEXTS, groups, again.token_logprobs, again.reduced["kl"], strict=True
    ):
        expected = [oracle.token_logprobs(lm.model, context, sample.tokens, 1.3) for sample in group]
        oracle.assert_same_scores([sample.logprobs for sample in group], expected)
        oracle.assert_same_scores(repeated, expected)
        assert torch.cat(kl).abs().max() < 1e-6
        assert all(sample.finished == (sample.tokens[-1] < 40) for sample in group)
        assert all(token >= 40 for sample in group for token in sample.tokens[:-1])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"top_k": 2}, [8, 4, 0, 0, 0]),
        ({"top_p": 0.8}, [8, 4, 2, 0, 0]),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
    ],
)
def test_samples_follow_the_distribution_that_is_recorded(gpt2, options, weights):
    ids, count = [200, 0, 1, 340, 77], 2000
    chances = torch.zeros(gpt2.model.config.vocab_size).index_put(
        (torch.tensor(ids),), torch.tensor([8.0, 4, 2, 1, 1])
    )
    samples = gpt2.generate([[1]], 1, n=count, seed=0, adjust=lambda *_: chances.log()[None], **options)[0]
    drawn = Counter(sample.tokens[0] for sample in samples)
    expected = {token: weight / sum(weights) for token, weight in zip(ids, weights, strict=True) if weight}
    assert set(drawn) == set(expected)
    assert all(
        abs(drawn[token] / count - p) <= 4 * (p * (1 - p) / count) ** 0.5 for token, p in expected.items()
    )
    assert [s.logprobs.exp().item() for s in samples[:50]] == pytest.approx(
        [expected[s.tokens[0]] for s in samples[:50]]
    )


def test_greedy_follows_the_oracle_and_the_hook_sees_its_hidden_states(lm):
    seen = []
    watch = lambda logits, hidden: seen.append(hidden) or logits  # noqa: E731
    sample = lm.generate(CONTEXTS[:1], 4, temperature=0, adjust=watch, end_tokens=[], heads=["pair"])[0][0]
    logits, hidden = oracle.run(lm.model, CONTEXTS[0], sample.tokens)
    assert sample.tokens == logits[:-1].argmax(-1).tolist()
    oracle.assert_same_scores(torch.cat(seen), hidden[:-1])
    oracle.assert_same_scores(sample.heads["pair"], lm.heads["pair"][1](hidden[:-1]))


def test_samples_depend_on_their_own_seed_alone(lm, build):
    together = tokens(lm.generate(CONTEXTS, 3, n=2, seed=5))
    assert (
        tokens(build(token_budget=1, cache_mb=0).generate(CONTEXTS[::-1], 3, n=2, seed=5)) == together[::-1]
    )
    assert tokens(lm.generate(CONTEXTS[1:2], 3, seed=lm.seeds(CONTEXTS, 5)[1:2])) == [together[1][:1]]
    assert tokens(lm.generate(CONTEXTS, 3, n=2, seed=6)) != together


def test_repeated_contexts_and_unseeded_calls_differ(gpt2):
    first, second = tokens(gpt2.generate([[1], [1]], 4, seed=0))
    assert first != second
    torch.manual_seed(0)
    calls = [tokens(gpt2.generate([[1]], 4)) for _ in range(2)]
    torch.manual_seed(0)
    assert tokens(gpt2.generate([[1]], 4)) == calls[0] != calls[1]


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_samples_share_the_context_and_leave_when_finished(tok, fed, layout):
    lm = load(tiny.gpt2(tok), precision="float32", layout=layout)
    counts = fed(lm)
    samples = [
        s for group in lm.generate([[1] * 20] * 2, 5, n=3, seed=0, end_tokens=range(99)) for s in group
    ]
    alive = [len({tuple(s.tokens[:step]) for s in samples if len(s.tokens) > step}) for step in range(1, 5)]
    assert counts == [20, *filter(None, alive)]
    assert alive[-1] < alive[0]


def test_an_encoder_runs_once(t5, fed):
    counts = fed(t5, encoder=True)
    t5.generate([[1] * 20] * 2, 3, n=3, seed=0)
    assert counts == [20]


def test_every_declared_end_token_ends_a_sample(tok):
    model = tiny.gpt2(tok)
    model.generation_config.eos_token_id = [7, 8]
    lm = load(model, tok)
    go = tok("go").input_ids
    for end in (7, 8, tok.eos_token_id):
        sample = lm.generate(["a"], adjust=scripted([*go, end]))[0][0]
        assert (sample.tokens, sample.text, sample.reason) == ([*go, end], "go", "end")
    assert lm.generate(["a"], 2, adjust=scripted([7, 7]), end_tokens=[])[0][0].reason == "length"
    early = lm.generate(["a"], 3, adjust=scripted([7, 7, 7]), min_new_tokens=2, seed=0)[0][0]
    assert [token == 7 for token in early.tokens] == [False, False, True]


def test_a_stop_string_may_span_tokens_and_the_contexts_space_is_not_repeated(gpt2, tok):
    ids = tok(" go left right").input_ids
    sample = gpt2.generate(["say "], stop=["never", "ft r"], adjust=scripted(ids))[0][0]
    assert (sample.text, sample.tokens, sample.reason, sample.finished) == ("go le", ids, "stop", True)
    assert sample.context == tuple(tok("say").input_ids)
    special = gpt2.generate(["a"], stop="</s>", end_tokens=[], adjust=scripted([ids[0], tok.eos_token_id]))[
        0
    ][0]
    assert (special.text, special.reason) == (" go", "stop")


def test_the_window_ends_a_sample_unless_truncation_makes_room(tok):
    model = tiny.gpt2(tok, n_positions=8)
    sample = load(model).generate([[1] * 6], 4, end_tokens=[], seed=0)[0][0]
    assert (len(sample.tokens), sample.reason, sample.finished) == (2, "window", False)
    sample = load(model, truncate="left").generate([[1, 2, 3, 4, 5, 6]], 4, end_tokens=[], seed=0)[0][0]
    assert (len(sample.tokens), sample.context) == (4, (3, 4, 5, 6))


@pytest.mark.parametrize(
    "wrong",
    [
        {"n": 0},
        {"max_new_tokens": 0},
        {"top_p": 0},
        {"top_k": -1},
        {"stop": [""]},
        {"seed": [1, 2]},
        {"min_new_tokens": 99},
    ],
)
def test_wrong_settings_are_named(gpt2, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        gpt2.generate(["a"], **wrong)


def test_broken_logits_are_an_error(gpt2):
    with pytest.raises(SaysoError, match="NaN"):
        gpt2.generate(["a"], adjust=lambda logits, hidden: logits * torch.nan)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_broken_logits_are_an_error_when_greedy_too(gpt2, value):
    with pytest.raises(SaysoError, match="No token can be sampled"):
        gpt2.generate([[1]], temperature=0, adjust=lambda logits, _: torch.full_like(logits, value))


def test_holding_back_the_end_leaves_the_hooks_tensor_alone(gpt2, tok):
    table = torch.zeros(1, len(tok))
    gpt2.generate([[1]], 2, min_new_tokens=1, adjust=lambda *_: table)
    assert not table.any()


@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 2.5}, {"n": 2.0}, {"temperature": None}, {"adjust": lambda *_: None}],
    ids=lambda options: next(iter(options)),
)
def test_an_argument_of_the_wrong_type_is_named(gpt2, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        gpt2.generate(CONTEXTS, **options)


def test_rows_sample_with_the_models_own_cache(tok, fed):
    lm = load(tiny.gpt2(tok), precision="float32", layout="rows")
    counts = fed(lm)
    lm.generate([[1, 2, 3, 4, 5]], 4, end_tokens=[])
    assert counts == [5, 1, 1, 1]
