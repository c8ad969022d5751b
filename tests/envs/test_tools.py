"""Tools in sayso/Prompts-v0, played by hand."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chats import add, call, say, tagged

from sayso import UsageError
from sayso.envs import EnvBatch, Reply, make
from sayso.envs.contract import Origin

ID = "sayso/Prompts-v0"
ROWS = [{"prompt": [say("user", "1 + 2?")], "answer": "3"}]


def right(replies, answer):
    return [float(reply == expected) for reply, expected in zip(replies, answer, strict=True)]


def settings(*tools, **kwargs):
    return {"prompts": ROWS, "reward": right, "eval_share": 0, "tools": list(tools), **kwargs}


def started(*tools, **kwargs):
    env = make(ID, settings(*tools, **kwargs))
    env.reset(seed=0)
    return env


def test_a_call_is_answered_and_the_last_reply_rewarded():
    seen = {}

    def spy(completions, completion_ids):
        seen.update(messages=completions[0], ids=completion_ids[0])
        return [None]

    env = make(ID, settings("chats:add", reward=[right, spy]))
    prompt, info = env.reset(seed=0)
    assert (prompt, info["tools"][0]["function"]["name"]) == (ROWS[0]["prompt"], "add")
    results = [say("tool", "3", name="add"), say("tool", "4", name="add")]
    both = Reply(f"Let me see.\n{tagged('add', a=1, b=2)}{tagged('add', a=2, b=2)}", [5, 6])
    assert env.step(both) == (results, 0.0, False, False, {})
    _, reward, terminated, _, info = env.step(Reply("3", [7]))
    assert (reward, terminated) == (1.0, True)
    assert [info["metrics"][name] for name in ("turns", "tool_calls", "tool_errors")] == [2, 2, 0]
    asked = say("assistant", "Let me see.", tool_calls=[call("add", a=1, b=2), call("add", a=2, b=2)])
    assert seen == {"messages": [asked, *results, say("assistant", "3")], "ids": [5, 6, 7]}


def misbehave(how: str) -> str:
    """Misbehave.

    Args:
        how: In which way.
    """
    while how == "spin":
        try:
            sum(range(1000))
        except Exception:
            continue
    if how == "exit":
        raise SystemExit(3)
    return {"long": "x" * 10**6, "huge": 10**5000, "half": "\udce9"}[how]


async def misbehave_later(how: str) -> str:
    """Misbehave.

    Args:
        how: In which way.
    """
    await asyncio.sleep(60 if how == "spin" else 0)
    return misbehave(how)


@pytest.mark.parametrize(
    ("reply", "kind", "text"),
    [
        (tagged("subtract"), "unknown_tools", "There is no tool 'subtract'. The tools are: add, misbehave"),
        (tagged("add", a=1), "tool_exceptions", "TypeError: add() missing 1 required"),
        ("<tool_call>{add}</tool_call>", "broken_calls", "cannot be read: Expecting property name"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1', "broken_calls", "</tool_call> is missing"),
        ('<tool_call>{"name": "add", "arguments": [1, 2]}</tool_call>', "broken_calls", "a JSON object"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', "broken_calls", "cannot be read"),
        ("<tool_call>" + "[" * 10**5 + "</tool_call>", "broken_calls", "cannot be read"),
        *(
            (tagged(name, how=how), kind, text)
            for name in ("misbehave", "misbehave_later")
            for how, kind, text in [
                ("spin", "tool_timeouts", "timed out after 0.1 seconds"),
                ("exit", "tool_exceptions", "SystemExit: 3"),
                ("other", "tool_exceptions", "KeyError: 'other'"),
                ("huge", "tool_exceptions", "ValueError"),
            ]
        ),
    ],
    ids=lambda value: value[:60],
)
def test_a_failed_call_is_told_to_the_model_and_counted(reply, kind, text):
    env = started(add, misbehave, misbehave_later, tool_timeout=0.1 if kind == "tool_timeouts" else 30)
    (message,), _, terminated, _, _ = env.step(reply)
    assert (message["role"], terminated) == ("tool", False)
    assert text in json.loads(message["content"])["error"]
    counts = env.step("3")[4]["metrics"]
    assert {name for name, count in counts.items() if count == 1} == {"tool_calls", "tool_errors", kind}


def test_a_result_is_cut_and_mended():
    env = started(misbehave, max_result_chars=5)
    long, half = env.step(tagged("misbehave", how="long") + tagged("misbehave", how="half"))[0]
    assert (long["content"], half["content"]) == ("xxxxx… [999995 more characters were cut]", "\ufffd")


def test_the_time_limit_holds_outside_the_main_thread():
    released = threading.Event()

    def block() -> bool:
        """Wait."""
        return released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        (message,), *_ = pool.submit(started(block, tool_timeout=0.05).step, tagged("block")).result()
    released.set()
    assert "timed out" in message["content"]


def test_max_turns_ends_the_episode_without_a_last_call():
    calls = []

    def note() -> int:
        """Count."""
        calls.append(1)
        return len(calls)

    env = started(note, max_turns=3)
    assert [env.step(tagged("note"))[2] for _ in range(3)] == [False, False, True]
    assert len(calls) == 2


def test_async_calls_run_together_and_keep_their_order():
    gates = [asyncio.Event() for _ in range(5)]
    gates[4].set()

    async def follow(place: int) -> int:
        """End only after the next call has.

        Args:
            place: The call's own.
        """
        await gates[place + 1].wait()
        gates[place].set()
        return place

    with EnvBatch(ID, settings(follow), [0, 1]) as batch:
        batch.reset({0: 0, 1: 0})
        replies = {at: tagged("follow", place=2 * at) + tagged("follow", place=2 * at + 1) for at in (0, 1)}
        assert [outcome.view.observation for outcome in batch.step(replies).values()] == ["0\n1", "2\n3"]


def test_the_journal_gives_back_each_call_that_was_made(tmp_path):
    calls, journal = [], tmp_path / "journal"

    def note() -> int:
        """Count."""
        calls.append(1)
        return len(calls)

    def result(seed):
        reply = Reply(tagged("note"), origin=Origin(journal=str(journal), seed=seed))
        return started(note).step(reply)[0][0]["content"]

    assert [result(1), result(2)] == ["1", "2"]
    journal.write_text(journal.read_text()[:-3])  # as a kill may leave it
    assert [result(1), result(2), result(2), result(3)] == ["1", "3", "3", "4"]


def undescribed(a: int):
    """It says nothing of its argument."""


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"tools": [lambda a: a]}, "the tool '<lambda>' has no schema"),
        ({"tools": [add, undescribed]}, "the tool 'undescribed' has no schema"),
        ({"tools": [add, "chats:add"]}, "two tools are named 'add'"),
        ({"tools": ["chats:nothing"]}, "cannot import 'chats:nothing'"),
        ({"tools": [{"name": "add"}]}, "tools must be functions or module:callable"),
        ({"max_turns": 0}, "max_turns must be"),
        ({"tool_timeout": "long"}, "tool_timeout must be"),
        ({"max_result_chars": -1}, "max_result_chars must be"),
    ],
)
def test_a_bad_tool_is_named(kwargs, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make(ID, settings() | kwargs)
