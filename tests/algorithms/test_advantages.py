"""Advantages, against sums worked out by hand."""

import pytest

from sayso.algorithms.gigpo import gigpo_advantages
from sayso.algorithms.grpo import grpo_advantages
from sayso.algorithms.minibatches import bundle_steps, shuffle_bundles
from sayso.algorithms.ppo import gae_advantages
from sayso.algorithms.rft import best_of_group
from sayso.algorithms.rloo import rloo_advantages
from sayso.config.schema import AlgorithmConfig
from sayso.envs import View
from sayso.types import Decision, Episode, Step


def chosen(reward, value=0.0, observation="here", **more):
    decision = Decision("go", choice=0, logprobs=(-1.0,), values=(value,), **more)
    return Step(View(observation, ("go",)), decision, reward)


def written(reward, values, token_rewards=(), **more):
    moves = len(values)
    decision = Decision("x", options=((0,) * moves,), logprobs=(-1.0,) * moves, values=values, **more)
    return Step(View("here"), decision, reward, token_rewards)


def episode(*steps, stop="end", group=0, final_value=0.0):
    return Episode(steps, 0, group, stop, final_value=final_value)


def gae(*episodes, **settings):
    return gae_advantages(episodes, AlgorithmConfig(**{"gamma": 0.5, "lam": 0.5, "token_lam": 1, **settings}))


@pytest.mark.parametrize(
    ("stop", "time_limit", "after"),
    [("end", "bootstrap", 0), ("time_limit", "bootstrap", 8), ("time_limit", "end", 0), ("open", "end", 8)],
)
def test_an_end_bootstraps_from_zero_and_a_cut_from_its_final_state(stop, time_limit, after):
    played = episode(chosen(0, value=1), chosen(3, value=2), stop=stop, final_value=8)
    last = 3 + 0.5 * after - 2
    assert gae(played, episode(chosen(100)), time_limit=time_limit)[0] == [0.5 * 2 - 1 + 0.25 * last, last]


def test_the_reward_sits_on_the_last_token_and_time_passes_between_steps_alone():
    played = episode(written(0, (0, 0)), written(4, (0, 0, 0)))
    assert gae(played, lam=1) == [[2, 2, 4, 4, 4]]
    assert gae(played, token_lam=0) == [[0, 0, 0, 0, 4]]


def test_a_cut_reply_bootstraps_from_the_value_after_its_last_token():
    assert gae(episode(written(1, (0,), finished=False, value_after=6))) == [[1 + 0.5 * 6]]


def test_token_rewards_and_the_kl_penalty_fall_on_their_own_tokens():
    reply = written(7, (0, 0), token_rewards=(2, 1), reference=(-3.0, -1.0))
    assert gae(episode(reply), token_lam=0, kl=0.5) == [[2 - 0.5 * 2, 1 + 4]]


def test_group_estimators():
    episodes = [
        episode(chosen(reward), group=group) for reward, group in [(0, 7), (1, 7), (5, 7), (2, 3), (2, 3)]
    ]
    settings, deviation = AlgorithmConfig(quantile=0.5), 7**0.5
    grpo = [-2 / deviation, -1 / deviation, 3 / deviation, 0, 0]
    assert grpo_advantages(episodes, settings) == pytest.approx(grpo, abs=1e-5)
    assert rloo_advantages(episodes, settings) == pytest.approx([-3, -1.5, 4.5, 0, 0])
    assert best_of_group(episodes, settings) == [0, 1, 1, 0, 0]


def test_gigpo_compares_steps_from_one_observation_within_one_group():
    quick = episode(chosen(0, observation="hall"), chosen(1, observation="door"))
    slow = episode(
        chosen(0, observation="hall"), chosen(0, observation="yard"), chosen(1, observation="door")
    )
    other = episode(chosen(9, observation="hall"), group=1)
    found = gigpo_advantages([quick, slow, other], AlgorithmConfig(gamma=0.5, step_weight=2))
    assert found == [pytest.approx(row, abs=1e-4) for row in ([2**0.5, 0], [-(2**0.5), 0, 0], [0])]


def test_gigpo_knows_a_state_by_its_id():
    def leaving(reward, text):
        return episode(Step(View(text, info={"state_id": 7}), Decision("go", choice=0), reward))

    found = gigpo_advantages([leaving(1, "at noon"), leaving(0, "at night")], AlgorithmConfig(step_weight=2))
    assert found == [pytest.approx([sign * 3 * 0.5**0.5], abs=1e-3) for sign in (1, -1)]


def test_minibatches_hold_every_step_once_and_keep_a_path_whole():
    def growing(root, group):
        later = [chosen(0, context=(root, turn), continues=True) for turn in range(2)]
        return episode(chosen(0, context=(root,)), *later, group=group)

    episodes = [growing(root, group=root) for root in range(5) for _ in range(2)]
    batches = shuffle_bundles(bundle_steps(episodes, 8), 8, seed=0)
    assert sorted(number for batch in batches for number in batch) == list(range(30))
    assert len(batches) == 4
    for group in range(5):
        assert any(set(range(6 * group, 6 * group + 6)) <= set(batch) for batch in batches)
