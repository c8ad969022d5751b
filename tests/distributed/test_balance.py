from itertools import combinations_with_replacement, pairwise

from hypothesis import given
from hypothesis import strategies as st

from sayso.distributed.balance import CacheAffinity, divide

contexts = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), max_size=7)


def distinct_tokens(batch):
    return len({context[: end + 1] for context, _ in batch for end in range(len(context))})


def batch_of(contexts):
    return [(tuple(context), ()) for context in contexts]


@given(contexts, st.integers(1, 4))
def test_every_context_has_one_worker_and_no_cut_of_the_sorted_batch_is_better(contexts, workers):
    batch = batch_of(contexts)
    shares = divide(batch, workers, distinct_tokens)
    assert len(shares) == workers
    assert sorted(index for share in shares for index in share) == list(range(len(batch)))
    cuts = combinations_with_replacement(range(len(batch) + 1), workers - 1)
    best = min(max(distinct_tokens(sorted(batch)[a:b]) for a, b in pairwise([0, *cut, None])) for cut in cuts)
    assert max(distinct_tokens([batch[index] for index in share]) for share in shares) == best


def test_shares_are_even_in_tokens_and_paths_stay_whole():
    batch = batch_of([[1] * 30, [2] * 10, [1] * 10, [3] * 10, [1] * 20, [4] * 10])
    assert divide(batch, 2, distinct_tokens) == [[0, 2, 4], [1, 3, 5]]


def test_samples_of_one_prompt_are_divided():
    assert divide(batch_of([[1, 2]] * 4), 2, distinct_tokens, each=32) == [[0, 1], [2, 3]]


def test_a_growing_history_stays_with_its_cache():
    affinity, histories = CacheAffinity(continues=True), [[n] * 50 for n in range(4)]
    assert divide(batch_of(histories), 2, distinct_tokens, affinity=affinity) == [[0, 1], [2, 3]]
    longer = batch_of([[*history, 9] for history in histories[1:]] + [[7] * 5])
    assert divide(longer, 2, distinct_tokens) == [[0, 1], [2, 3]]
    assert divide(longer, 2, distinct_tokens, affinity=affinity) == [[0, 3], [1, 2]]


def test_histories_with_one_beginning_do_not_pile_up_on_one_worker():
    affinity = CacheAffinity(continues=True)
    divide(batch_of([[0] * 4]), 2, distinct_tokens, affinity=affinity)
    grown = batch_of([[0] * 4 + [n] * 20 for n in range(1, 9)])
    assert [len(share) for share in divide(grown, 2, distinct_tokens, affinity=affinity)] == [4, 4]
