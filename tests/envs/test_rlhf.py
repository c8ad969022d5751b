import functools
import json
import re

import numpy as np
import pytest

from sayso import UsageError
from sayso.envs import EVALUATION_SEEDS, EnvBatch, Reply, make, rlhf
from sayso.envs.contract import VALIDATION_SEEDS

ID = "sayso/Prompts-v0"
TEXTS = [f"prompt {number}" for number in range(20)]
ROWS = [{"prompt": "one", "Answer": 1, "topic": "a"}, {"prompt": "two", "Answer": 2}]
REPLY = Reply("a b", [5, 6], ["a", " b"])


def len_of(replies):
    return list(map(len, replies))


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
    test = set(walk(EVALUATION_SEEDS, held, prompts=TEXTS, eval_share=share))
    validation = set(walk(VALIDATION_SEEDS, held, prompts=TEXTS, eval_share=share))
    assert sorted([*training, *test, *(validation - set(training))]) == sorted(TEXTS)
    assert (len(test), test & validation) == ({1: 1, 2: 1, 5: 3}[held], set())
    assert training == walk(123 + 20 - held, 20 - held, prompts=TEXTS, eval_share=share)
    assert walk(0, 20, prompts=TEXTS, eval_share=0) != TEXTS


def test_a_repeated_prompt_is_never_on_both_sides():
    rows = TEXTS * 3
    assert not set(walk(0, 60, prompts=rows)) & set(walk(EVALUATION_SEEDS, 60, prompts=rows))


def test_eval_prompts_are_taken_out_of_training():
    rows = {"prompts": [{"q": "a"}, {"q": "b"}], "eval_prompts": ["b", "c"], "column": "q"}
    assert set(walk(0, 4, **rows)) == {"a"}
    assert set(walk(EVALUATION_SEEDS, 4, **rows)) == {"b", "c"}


def test_validation_never_plays_eval_prompts(caplog):
    rows = {"prompts": ["north", "south", "east"], "eval_prompts": ["up", "down"]}
    assert set(walk(VALIDATION_SEEDS, 6, **rows)) == {"north", "south", "east"}
    assert "validation_prompts" in caplog.text
    rows["validation_prompts"] = ["east", "UP", "west"]
    sides = [set(walk(first, 6, **rows)) for first in (0, VALIDATION_SEEDS, EVALUATION_SEEDS)]
    assert sides == [{"north", "south"}, {"east", "west"}, {"up", "down"}]


def test_texts_that_differ_in_spaces_or_case_are_on_one_side():
    rows = [*TEXTS, *(text.upper().replace(" ", "  ") for text in TEXTS)]
    sides = [
        walk(first, 40, prompts=rows, eval_share=0.6) for first in (0, VALIDATION_SEEDS, EVALUATION_SEEDS)
    ]
    training, validation, test = ({text.split()[1] for text in side} for side in sides)
    assert len(training) + len(validation) + len(test) == 20
    assert training | validation | test == set(map(str, range(20)))


def test_a_larger_share_keeps_validation_rows_out_of_the_test():
    validation = set(walk(VALIDATION_SEEDS, 20, prompts=TEXTS, eval_share=0.3))
    assert not validation & set(walk(EVALUATION_SEEDS, 20, prompts=TEXTS, eval_share=0.8))


def test_training_rows_are_those_of_stored_runs():
    batch = EnvBatch(ID, {"prompts": [*TEXTS, "PROMPT 3"], "reward": len_of, "eval_share": 0.3}, [0])
    assert batch.fingerprint() == "cb92e0d4f754e7aa29c2c0d9285c222bea026fa625eb03c4718384b3c14ef424"


def test_problems_name_each_row_and_its_side():
    kwargs = {"prompts": ["a", "b", "c"], "eval_prompts": ["d", "b"], "reward": len_of}
    assert EnvBatch(ID, kwargs, [3]).problems() == [
        ("prompts, row 1", "a", False),
        ("prompts, row 3", "c", False),
        ("eval_prompts, row 1", "d", True),
        ("eval_prompts, row 2", "b", True),
    ]


@pytest.mark.parametrize(("share", "held_out"), [(0, False), (0.1, True)])
def test_a_reset_says_whether_its_row_is_held_out(share, held_out):
    env = make(ID, {"prompts": TEXTS, "reward": len_of, "eval_share": share})
    assert [env.reset(seed=seed)[1]["held_out"] for seed in (0, EVALUATION_SEEDS)] == [False, held_out]


def test_every_part_of_a_reward_is_kept_or_named(caplog):
    def graded(weight):
        return [{"reward": weight, "style": np.float32(0.5), "right": True, "why": "neat", "unused": None}, 1]

    first, second = reward_rows(functools.partial(graded, weight=2))
    assert (first.rewards, second.rewards) == ({"graded": 2, "style": 0.5, "right": 1}, {"graded": 1})
    assert ["'why'" in message for message in caplog.messages] == [True]
    assert reward_rows(lambda: [[1, 2], 0])[0].rewards == {"reward": 3}


def test_the_reward_is_called_once_with_the_columns_that_it_takes():
    calls = []

    def some(replies, answer, scale=10):
        calls.append([reply.tokens for reply in replies])
        return np.array(answer) * scale

    def every(replies, **columns):
        calls.append(columns | {"replies": replies})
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
        (lambda solution: [], "needs 'solution', which is not a column"),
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
        ({"prompts": ["a", {"prompt": "b", "answer": ["\udce9"]}]}, "row 2 holds .* half of a character"),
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


@pytest.mark.parametrize("varies", ["user", "system"])
def test_a_conversation_is_on_one_side_whatever_stays_around_its_problem(varies):
    def problem(messages):
        return next(each["content"] for each in messages if each["role"] == varies)

    said = [{"system": way, "user": way, varies: text} for text in TEXTS for way in ("Be brief.", "Be kind.")]
    rows = [{"prompt": [{"role": role, "content": text} for role, text in each.items()]} for each in said]
    rows = rows if varies == "user" else rows[::2]
    training, test = (
        set(map(problem, walk(first, 40, prompts=rows, eval_share=0.3))) for first in (0, EVALUATION_SEEDS)
    )
    assert (len(training), len(test), training & test) == (14, 4, set())


def test_a_rows_own_tools_are_shown_and_its_other_columns_keep_their_names():
    asked, tools = np.array([{"role": "user", "content": "Ring."}]), [{"name": "ring", "parameters": {}}]
    rows = [{"prompt": asked, "tools": json.dumps(tools), "Instruction": np.arange(1000)}]
    env = make(
        ID,
        {
            "prompts": rows,
            "reward": lambda completions: [len(completions[0][0]["tool_calls"])],
            "eval_share": 0,
        },
    )
    _, info = env.reset(seed=0)
    assert (info["tools"], len(info["columns"]["Instruction"])) == (tools, 1001)
    assert env.step('<tool_call>{"name": "ring"}</tool_call>')[1:3] == (1, True)
