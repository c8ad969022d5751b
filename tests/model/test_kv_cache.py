import oracle
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from sayso.model import load
from sayso.model.packing.patching import patched

ACTIONS = [[5, 6], [7]]


def test_a_repeated_prompt_is_answered_from_the_last_result(lm, fed):
    counts = fed(lm)
    with torch.no_grad(), lm.frozen():
        first = lm.forward([[1, 2], [3]], [ACTIONS] * 2)
        expected = first.scores[1].clone(), first.token_logprobs[1][0].clone(), first.heads["pair"][1].clone()
        for tensor in (first.scores[1], first.token_logprobs[1][0], first.heads["pair"]):
            tensor.zero_()
        again = lm.forward([[3]], [ACTIONS])
        assert len(counts) == 1
        torch.testing.assert_close(
            (again.scores[0], again.token_logprobs[0][0], again.heads["pair"][0]), expected
        )
        assert not torch.allclose(lm.forward([[3]], [ACTIONS], temperature=2).scores[0], expected[0])
        with torch.enable_grad():
            assert lm.forward([[3]], [ACTIONS]).scores[0].requires_grad


def test_what_is_forgotten_is_computed_again(gpt2, fed):
    counts = fed(gpt2)
    with gpt2.frozen():
        for _ in range(2):
            gpt2.score([[1, 2, 3]], [ACTIONS])
            gpt2.forget()
    assert counts == [4, 4]


def test_nothing_outlives_frozen(gpt2):
    with gpt2.frozen():
        gpt2.score([[1, 2, 3]], [ACTIONS])
    gpt2.model.transformer.wpe.weight.data.mul_(2)
    expected = oracle.scores(gpt2.model, [[1, 2, 3]], [ACTIONS])
    oracle.assert_same_scores(gpt2.score([[1, 2, 3]], [ACTIONS]), expected)
    with gpt2.frozen():
        oracle.assert_same_scores(gpt2.score([[1, 2, 3]], [ACTIONS]), expected)


@pytest.mark.parametrize(("cache_mb", "expected"), [(1, [11, 11, 11]), (0, [11, 21, 31])])
def test_a_growing_history_is_fed_once(tok, fed, cache_mb, expected):
    lm = load(tiny.gpt2(tok), cache_mb=cache_mb)
    counts = fed(lm)
    with lm.frozen():
        for length in (10, 20, 30):
            lm.score([list(range(100, 100 + length))], [ACTIONS])
    assert counts == expected


def test_a_dialogue_keeps_the_keys_of_its_own_replies(gpt2, fed):
    with gpt2.frozen():
        with torch.inference_mode():
            reply = gpt2.generate([[1, 2, 3]], 4, seed=0, end_tokens=[])[0][0].tokens
        counts = fed(gpt2)
        gpt2.generate([[1, 2, 3, *reply, 8, 9]], 1)
    assert counts == [3]


@given(
    calls=st.lists(
        st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), min_size=1, max_size=2), max_size=5
    ),
    cache_mb=st.sampled_from([0.001, 0.01, 1]),
)
@pytest.mark.slow
def test_any_calls_under_any_budget_are_exact(lm, calls, cache_mb):
    with torch.no_grad(), patched([(lm, "cache_mb", cache_mb)]), lm.frozen():
        for contexts in calls:
            candidates = [[[0, 1], [1]]] * len(contexts)
            oracle.assert_same_scores(
                lm.score(contexts, candidates), oracle.scores(lm.model, contexts, candidates)
            )
            sample = lm.generate(contexts[:1], 2, seed=0)[0][0]
            oracle.assert_same_scores(
                sample.logprobs, oracle.token_logprobs(lm.model, contexts[0], sample.tokens)
            )


def test_the_cache_keeps_to_its_budget_and_to_the_latest_prompts(tok, fed):
    lm = load(tiny.gpt2(tok), precision="float32", cache_mb=0.25)
    with lm.frozen():
        for first in range(150):
            lm.score([[first, *range(40)]], [ACTIONS])
        assert sum(array.nbytes for array in lm._cache.decoder.arrays.values()) <= 2**18
        counts = fed(lm)
        for first in (149, 0):
            lm.score([[first, *range(41)]], [[[7]]])
        lm.score([[1, *range(40)]], [ACTIONS])
    assert counts == [1, 42, 42]
