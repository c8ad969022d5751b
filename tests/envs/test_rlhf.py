import re

import numpy as np
import pytest

from sayso import UsageError
from sayso.envs import EVALUATION_SEEDS, EnvBatch, Reply, make, rlhf

ID = "sayso/Prompts-v0"
TEXTS = [f"prompt {number}" for number in range(20)]
ROWS = [{"prompt": "one", "Answer": 1, "topic": "a"}, {"prompt": "two", "Answer": 2}]
REPLY = Reply("a b", [5, 6], ["a", " b"])


def walk(first, count, **kwargs):
    env = make(ID, {"reward": "scripted_envs:reply_length", **kwargs})
    return [env.reset(seed=first + step)[0] for step in range(count)]


def reward_rows(reward):
    """The outcomes of replies to the rows "one" and "two"."""
    batch = EnvBatch(ID, {"prompts": ROWS, "reward": reward, "eval_share": 0}, [0, 1])
    if batch.reset({0: 0, 1: 1})[0].observation != "one":
        batch.reset({0: 1, 1: 0})
    return list(batch.step({0: REPLY, 1: REPLY}).values())


@pytest.mark.parametrize(("share", "held"), [(0.1, 2), (0.25, 5), (0.001, 1)])
def test_seeds_walk_a_shuffle_and_evaluation_has_prompts_of_its_own(share, held):
    training = walk(123, 20 - held, prompts=TEXTS, eval_share=share)
    evaluation = walk(EVALUATION_SEEDS + 2**29, held, prompts=TEXTS, eval_share=share)
    assert sorted(training + evaluation) == sorted(TEXTS)
    assert training == walk(123 + 20 - held, 20 - held, prompts=TEXTS, eval_share=share)
    assert walk(0, 20, prompts=TEXTS, eval_share=0) != TEXTS


def test_a_repeated_prompt_is_never_on_both_sides():
    rows = TEXTS * 3
    assert not set(walk(0, 60, prompts=rows)) & set(walk(EVALUATION_SEEDS, 60, prompts=rows))


def test_eval_prompts_are_taken_out_of_training():
    rows = {"prompts": [{"q": "a"}, {"q": "b"}], "eval_prompts": ["b", "c"], "column": "q"}
    assert set(walk(0, 4, **rows)) == {"a"}
    assert set(walk(EVALUATION_SEEDS, 4, **rows)) == {"b", "c"}


def test_the_reward_is_called_once_with_the_columns_that_it_takes():
    calls = []

    def some(replies, answer, scale=10):
        calls.append([reply.tokens for reply in replies])
        return np.array(answer) * scale

    def every(**columns):
        calls.append(columns)
        return [True, 0]

    assert [(each.reward, each.terminated, each.success) for each in reward_rows(some)] == [
        (10.0, True, None),
        (20.0, True, None),
    ]
    assert [each.reward for each in reward_rows(every)] == [1.0, 0.0]
    assert calls == [
        [(5, 6), (5, 6)],
        {"prompts": ["one", "two"], "replies": ["a b", "a b"], "Answer": [1, 2], "topic": ["a", None]},
    ]


def test_rewards_per_token_and_with_success():
    first, second = reward_rows(lambda: [[0.5, 1.0], {"reward": 3, "success": False}])
    assert (first.reward, first.token_rewards) == (1.5, (0.5, 1.0))
    assert (second.reward, second.success, second.token_rewards) == (3.0, False, None)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda: 1 / 0, "the reward function raised ZeroDivisionError: division by zero (test_rlhf.py, line"),
        (lambda: 1.0, "must return a list with a reward for each reply"),
        (lambda: [1.0], "returned 1 rewards for 2 replies"),
        (lambda: [1.0, None], "the reward for row 2 ('two') must be a finite number, not None"),
        (lambda: [np.nan, 1.0], "row 1 ('one') must be a finite number, not nan"),
        (lambda: [1.0, [0.0, np.inf]], "row 2 ('two'), at token 1, must be a finite number"),
        (lambda: [1.0, [0.0]], "row 2 ('two') has 1 numbers for a reply of 2 tokens"),
        (lambda: [{"score": 1}, 1.0], "row 1 ('one') has no key 'reward'"),
        (lambda completions: [], "needs 'completions', which is not a column"),
        (3, "reward must be a function"),
    ],
)
def test_a_bad_reward_is_named(reward, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        reward_rows(reward)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({}, "needs prompts"),
        ({"prompts": ["only"]}, "no prompt is left for training"),
        ({"prompts": TEXTS, "eval_share": 1}, "eval_share must be"),
        ({"prompts": [{"prompt": 7}]}, "the 'prompt' of row 1 must be text"),
        ({"prompts": ROWS, "eval_prompts": TEXTS}, "eval_prompts: the reward function needs 'answer'"),
    ],
)
def test_bad_prompts_are_refused_at_the_start(kwargs, message):
    with pytest.raises(UsageError, match=message):
        make(ID, {"reward": lambda answer: answer, **kwargs})


def test_a_batch_reads_its_file_once(monkeypatch):
    sources = []
    monkeypatch.setattr(rlhf, "read_rows", lambda source, _: sources.append(source) or [*map(dict, ROWS)])
    EnvBatch(ID, {"prompts": "a.csv", "reward": "scripted_envs:reply_length"}, range(8))
    assert sources == ["a.csv"]
