import statistics

import pytest
import torch
from torch.testing import assert_close

from sayso.errors import UsageError
from sayso.functional import discounted_returns, gae, group_normalised, leave_one_out, whiten
from sayso.functional.advantages import on_last_token, scale_scores
from sayso.functional.statistics import Moments, masked_mean, masked_variance

ESTIMATORS = {
    "gae": lambda rewards: gae(rewards, *torch.full((4, len(rewards)), 0.5)),
    "returns": lambda rewards: discounted_returns(rewards, 0.9),
    "grpo": lambda rewards: group_normalised(rewards, torch.zeros(len(rewards), dtype=torch.long)),
    "rloo": lambda rewards: leave_one_out(rewards, torch.zeros(len(rewards), dtype=torch.long)),
}


@pytest.mark.parametrize("length", [1, 2, 7, 64, 3001])
def test_gae_equals_the_recursion(length):
    torch.manual_seed(length)
    rewards, values, next_values = torch.randn(3, 2, length)
    discounts = 0.99 * (torch.rand(2, length) > 0.01)
    traces = 0.95 * discounts * (torch.rand(2, length) > 0.01)

    found = gae(rewards, values, next_values, discounts, traces)

    for row in range(2):
        expected = [0.0]
        columns = (each[row].flip(0).tolist() for each in (rewards, values, next_values, discounts, traces))
        for reward, value, next_value, discount, trace in zip(*columns, strict=True):
            expected.append(reward + discount * next_value - value + trace * expected[-1])
        assert found[row].tolist() == pytest.approx(expected[:0:-1], abs=1e-4)


def test_an_end_bootstraps_from_zero_a_cut_from_its_state_and_no_credit_crosses_either():
    rewards, next_values = torch.tensor([1.0, 1.0, 100.0]), torch.tensor([8.0, 8.0, 0.0])
    found = gae(rewards, torch.zeros(3), next_values, torch.tensor([0.0, 0.5, 0.0]), torch.zeros(3))
    assert found.tolist() == [1.0, 5.0, 100.0]


def test_discounted_returns():
    assert discounted_returns(torch.tensor([1, 0, 4]), 0.5).tolist() == [2.0, 2.0, 4.0]


def test_groups_in_any_order_with_any_labels():
    returns, groups = torch.tensor([1.0, 10.0, 2.0, 5.0, 30.0, 6.0]), torch.tensor([7, -2, 7, 900, -2, 7])
    centred = [-2, -10, -1, 0, 10, 3]
    deviations = {7: statistics.stdev([1, 2, 6]), -2: statistics.stdev([10, 30]), 900: 1}
    scaled = [value / deviations[group] for value, group in zip(centred, groups.tolist(), strict=True)]

    assert group_normalised(returns, groups, scale=False).tolist() == pytest.approx(centred)
    assert group_normalised(returns, groups).tolist() == pytest.approx(scaled, abs=1e-5)
    assert leave_one_out(returns, groups).tolist() == pytest.approx([-3, -20, -1.5, 0, 20, 4.5])


@pytest.mark.parametrize("reward", [0.1, 1 / 3, -7e5 / 3])
@pytest.mark.parametrize("size", [1, 3, 7])
@pytest.mark.parametrize("estimate", [ESTIMATORS["grpo"], ESTIMATORS["rloo"], whiten])
def test_equal_rewards_give_exactly_zero(estimate, size, reward):
    assert estimate(torch.full((size,), reward)).tolist() == [0.0] * size


@pytest.mark.parametrize("estimate", [*ESTIMATORS.values(), whiten])
def test_neither_the_rewards_dtype_nor_an_empty_batch_matters(estimate):
    rewards = torch.tensor([1.0, 0.0, 0.0, 1.0, 1.0])
    for dtype in (torch.bool, torch.long, torch.bfloat16, torch.float16, torch.float64):
        assert_close(estimate(rewards.to(dtype)).float(), estimate(rewards))
    assert estimate(torch.zeros(0)).shape == (0,)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("estimate", ESTIMATORS.values())
def test_a_reward_that_is_not_finite_is_refused(estimate, bad):
    with pytest.raises(UsageError, match=rf"index \[1\] is {bad}"):
        estimate(torch.tensor([0.0, bad]))


@pytest.mark.parametrize(("mask", "mean"), [([0, 0, 0], 0), ([0, 1, 0], 2)])
def test_a_mask_of_one_or_none_is_finite_whatever_the_padding_holds(mask, mean):
    values, mask = torch.tensor([torch.nan, 2.0, torch.inf]), torch.tensor(mask)
    assert whiten(values, mask).tolist() == [0, 0, 0]
    assert masked_mean(values, mask) == mean
    assert masked_variance(values, mask) == 0


def test_whitening_a_share_by_the_moments_of_all_shares():
    shares = [torch.tensor([1.0, 2.0]), torch.zeros(0), torch.tensor([9.0])]
    moments = sum(map(Moments.of, shares), Moments())
    expected = [(value - 4) / statistics.stdev([1, 2, 9]) for value in (1, 2)]
    assert whiten(shares[0], moments=moments).tolist() == pytest.approx(expected)


def test_a_score_sits_on_the_last_token_that_counts():
    mask = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0]])
    assert on_last_token(torch.tensor([3, 5]), mask).tolist() == [[0, 0, 3, 0], [0, 0, 0, 0]]


def test_equal_scores_are_not_blown_up_by_their_deviation():
    scores = torch.tensor([-1.0, -1.0])
    assert scale_scores(scores, Moments.of(scores)).tolist() == [-1, -1]
    assert scale_scores(scores, Moments.of(scores), centre=True).tolist() == [0, 0]
