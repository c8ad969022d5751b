"""Lists of rewards, async ones, and those that were written for TRL."""

import asyncio
import re

import pytest
from chats import add, say

from sayso import UsageError
from sayso.envs import EnvBatch, Reply
from sayso.envs.contract import Origin

ROWS = [{"prompt": [say("user", "one")], "task": "sum"}, {"prompt": [say("user", "two")], "task": "poem"}]
REPLY = Reply("a b", [5, 6], origin=Origin(update=3, updates=10))


def outcomes(reward, rows=ROWS, **kwargs):
    """Those of a reply to each row, in the rows' order."""
    kwargs |= {"prompts": rows, "reward": reward, "eval_share": 0}
    with EnvBatch("sayso/Prompts-v0", kwargs, range(len(rows))) as batch:
        views = batch.reset({at: at for at in range(len(rows))})
        order = sorted(views, key=lambda at: views[at].info["row"])
        return list(batch.step(dict.fromkeys(order, REPLY)).values())


def length(completions, **kwargs):
    return [len(completion[0]["content"]) for completion in completions]


async def sums(task, **kwargs):
    return [10.0 if each == "sum" else None for each in task]


def test_rewards_are_weighted_and_logged_where_they_apply():
    first, second = outcomes([length, sums, length], reward_weights=[1, -0.5, 0])
    assert (first.reward, first.rewards) == (-2, {"length": 3, "sums": 10, "length_2": 3})
    assert (second.reward, second.rewards) == (3, {"length": 3, "length_2": 3})


def test_a_reply_to_which_no_reward_applies_is_logged_as_0_and_named(caplog):
    assert [each.reward for each in outcomes([sums])] == [10, 0]
    assert "gave None for row 2 ('two')" in caplog.text


def test_parts_token_rewards_and_verdicts_are_combined():
    def early():
        return [{"reward": [1, 0], "style": 4, "success": True}] * 2

    def late():
        return [{"reward": [0, 1], "style": 5, "early": 6, "success": False}, 1]

    first, second = outcomes([early, late], reward_weights=[2, 3])
    assert (first.reward, first.token_rewards, first.success) == (5, (2, 3), False)
    assert first.rewards == {"early": 1, "style": 4, "late": 1, "late/style": 5, "late/early": 6}
    assert (second.reward, second.token_rewards, second.success) == (5, (2, 0), True)


def test_a_function_for_trl_gets_trls_arguments():
    seen = {}

    def reward(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        seen.update(
            prompt=list(prompts[0]), completion=completions[0], ids=completion_ids[0], task=columns["task"]
        )
        prompts[0].append("changed")
        log_metric("share", 0.5)
        log_extra("guess", ["x", "y"])
        return [trainer_state.global_step / trainer_state.max_steps] * len(prompts)

    first, second = outcomes([reward, reward])
    assert seen == {
        "prompt": [say("user", "one")],
        "completion": [say("assistant", "a b")],
        "ids": [5, 6],
        "task": ["sum", "poem"],
    }
    assert (first.reward, first.metrics, second.view.info["columns"]) == (0.6, {"share": 0.5}, {"guess": "y"})
    assert outcomes(lambda completions: [completions == ["a b"]], ["text"])[0].reward == 1


def test_async_rewards_run_together_even_inside_an_event_loop():
    heard = asyncio.Event()

    async def waits():
        await asyncio.wait_for(heard.wait(), 30)
        return [1, 1]

    class Answers:
        async def __call__(self):
            heard.set()
            return [2, 2]

    async def notebook():
        return outcomes([waits, Answers()])

    assert asyncio.run(notebook())[0].rewards == {"waits": 1, "Answers": 2}


async def fails():
    raise OSError("no judge")


@pytest.mark.parametrize(
    ("reward", "weights", "message"),
    [
        ([length, sums], [1], "one weight for each reward. It has 1, and reward has 2: length, sums"),
        (length, [1, 2], "It has 2, and reward has 1"),
        ([length], ["heavy"], "each of reward_weights must be a finite number"),
        ([length], 2, "reward_weights must be a list"),
        ([], None, "reward is an empty list"),
        ([length, fails], None, "the reward function fails raised OSError: no judge (test_rewards.py, line"),
        ([length, lambda: [1, "x"]], None, "the reward of reward for row 2 ('two') must be a finite number"),
    ],
)
def test_a_bad_list_of_rewards_is_named(reward, weights, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        outcomes(reward, reward_weights=weights)


def test_tools_that_the_model_is_not_shown_are_named(caplog):
    outcomes(length, [ROWS[0] | {"tools": [{"name": "other"}]}], tools=[add])
    assert "The column 'tools' goes to the reward alone" in caplog.text


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"Instruction": "Add.", "Input": "1, 2", "Output": "3"}, "3"),
        ({"messages": [say("user", "Add.\n\n1, 2"), say("assistant", "It is 3.")], "completion": "3"}, "3"),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, "3"),
        (
            {"conversations": [{"from": "human", "value": "Add.\n\n1, 2"}, {"from": "gpt", "value": "3"}]},
            [say("assistant", "3")],
        ),
        ({"messages": [say("user", "Add.\n\n1, 2"), say("assistant", "3")]}, [say("assistant", "3")]),
    ],
)
def test_a_rows_answer_goes_to_the_reward_and_not_to_the_model(row, answer):
    seen = []
    outcomes(
        lambda prompts, completion: seen.extend(prompts + completion) or [0], [row | {"system": "Be good"}]
    )
    assert seen == [[say("system", "Be good"), say("user", "Add.\n\n1, 2")], answer]
