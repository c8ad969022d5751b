"""Steps, tools and rewards that wait run at the same time, and their order changes no number."""

import asyncio
import itertools
import threading

import chats
import gymnasium as gym
import pytest
import runs
import toy_envs
from chats import say

import sayso
from sayso.envs.rlhf import Prompts

MIXED = {
    "algorithm.epochs": 1,
    "algorithm.kl": 0.1,
    "prompt.history": "all",
    "eval": {"every": 2, "episodes": 6},
}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


def assert_alike(run, expected):
    actions = [
        [[step["action"] for step in line["steps"]] for line in runs.episodes(each)]
        for each in (run, expected)
    ]
    assert actions[0] == actions[1]
    for own, other in zip(runs.metrics(run), runs.metrics(expected), strict=True):
        assert own == pytest.approx(other, abs=1e-3)


@pytest.mark.parametrize(("algorithm", "limit"), [("ppo", 256), ("grpo", 2)])
def test_an_episode_goes_on_while_anothers_step_waits(algorithm, limit, word_model, tmp_path):
    calls, done = itertools.count(), []

    class Blocking(toy_envs.Echo):
        async def step(self, action):
            if next(calls) == 0:
                await until(lambda: len(done) == 9)  # all three steps of the three others
            done.append(action)
            return super().step(action)

    settings = {"env.id": Blocking, "env.kwargs.turns": 3, "algorithm.name": algorithm, "updates": 1}
    run = runs.train(tmp_path, word_model, settings, {"env.concurrency": limit})
    assert runs.metrics(run)[0]["steps"] == 12


@pytest.mark.parametrize("waiting", ["environment", "wrapper"])
def test_an_async_step_works_under_gymnasiums_time_limit(waiting, word_model, tmp_path, monkeypatch):
    begun = []

    async def meet():
        begun.append(True)
        await until(lambda: len(begun) >= 4)

    class Inner(toy_envs.Echo):
        async def step(self, action):
            await meet()
            return super().step(action)

    class Outer(gym.Wrapper):
        async def step(self, action):
            await meet()
            return super().step(action)

    make = {"environment": lambda: Inner(turns=9), "wrapper": lambda: Outer(toy_envs.Echo(turns=9))}[waiting]
    monkeypatch.setitem(
        gym.registry, "Met-v0", gym.envs.registration.EnvSpec("Met-v0", make, max_episode_steps=2)
    )
    run = runs.train(tmp_path, word_model, {"env.id": "Met-v0", "updates": 1})
    assert [(line["stop"], len(line["steps"])) for line in runs.episodes(run)] == [("time_limit", 2)] * 4


def test_a_subclass_keeps_its_step_many_beside_an_async_reward(word_model, tmp_path):
    async def one(replies):
        return [1.0] * len(replies)

    class Doubled(Prompts):
        @staticmethod
        async def step_many(envs, actions):
            results = await asyncio.to_thread(Prompts.step_many, envs, actions)
            return [(seen, 2 * reward, *rest) for seen, reward, *rest in results]

    env = {"id": Doubled, "kwargs": {"prompts": ["say red", "say blue"], "reward": one}}
    assert runs.metrics(runs.train(tmp_path, word_model, {"env": env, "updates": 1}))[0]["return"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"algorithm.name": "grpo", "rollout.lag": 1}], ids=["ppo", "lagged grpo"]
)
def test_the_order_in_which_steps_end_changes_nothing(settings, gpt2_folder, tmp_path):
    jittery = MIXED | settings | {"env.id": "waiting_envs:Jittery"}
    whole = runs.train(tmp_path / "whole", gpt2_folder, jittery)
    runs.train(tmp_path / "halves", gpt2_folder, jittery, "updates=1")
    assert runs.outcome(runs.train(tmp_path / "halves", gpt2_folder, jittery)) == runs.outcome(whole)
    assert_alike(whole, runs.train(tmp_path / "plain", gpt2_folder, jittery, "env.id=toy_envs:Mixed"))


@pytest.mark.parametrize(
    ("limit", "kind"), [(1, "language"), (3, "language"), (256, "language"), (256, "random")]
)
def test_as_many_steps_run_at_once_as_the_limit_allows(limit, kind, word_model, tmp_path):
    running, seen = [], []

    class Counting(toy_envs.ChosenEcho):
        async def step(self, action):
            running.append(self)
            seen.append(len(running))
            await until(lambda: max(seen) >= min(limit, 8))
            await asyncio.sleep(0.01)
            running.pop()
            return super().step(action)

    settings = {"env": {"id": Counting, "count": 8, "concurrency": limit}, "policy.kind": kind, "updates": 1}
    runs.train(tmp_path, word_model, settings, "algorithm.steps=1")
    assert max(seen) == min(limit, 8)


@pytest.mark.slow
def test_parallel_runs_more_steps_at_once_than_there_are_cores(gpt2_folder, tmp_path, monkeypatch):
    (tmp_path / "meeting").mkdir()
    monkeypatch.setenv("MEETING", str(tmp_path / "meeting"))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1}, raising=False)
    settings = {"env.count": 6, "eval.curve": False, "algorithm.epochs": 1}
    own = {"env": {"id": "waiting_envs:Meeting", "kwargs": {"count": 6}, "parallel": True}}
    run = runs.train(tmp_path / "parallel", gpt2_folder, settings, own)
    assert_alike(run, runs.train(tmp_path / "plain", gpt2_folder, settings, "env.id=toy_envs:Mixed"))


@pytest.mark.slow
def test_a_step_that_fails_is_named_though_another_hangs_and_all_are_closed(word_model, tmp_path):
    calls, played, closed = itertools.count(), [], []

    class Fragile(toy_envs.Echo):
        async def step(self, action):
            played.append(self)
            if next(calls) == 0:
                await asyncio.Event().wait()
            raise RuntimeError("no answer")

        def close(self):
            closed.append(self)

    with pytest.raises(sayso.UsageError, match=r"step \(seed \d+\) raised RuntimeError: no answer"):
        runs.train(tmp_path, word_model, {"env.id": Fragile})
    assert len(played) == 4
    assert set(played) <= set(closed)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return chats.caller(tmp_path_factory.mktemp("caller"))


def train_with_tool(folder, model, tool, reward, *settings):
    prompts = [[say("user", f"Ring {number}")] for number in range(9)]
    kwargs = {
        "prompts": [{"prompt": each} for each in prompts],
        "reward": reward,
        "tools": [tool],
        "max_turns": 4,
    }
    env = {"id": "sayso/Prompts-v0", "count": 8, "kwargs": kwargs}
    algorithm = {"name": "grpo", "steps": 1, "group_size": 4, "epochs": 1}
    return runs.train(folder, model, {"env": env, "algorithm": algorithm, "updates": 1}, *settings)


def test_an_async_tool_holds_up_only_its_group_whose_replies_are_rewarded_together(caller, tmp_path):
    calls, batches = itertools.count(), []

    async def ring():
        """Ring the bell."""
        if next(calls) == 0:
            await until(lambda: batches)
        return "ding"

    def longest(prompts, completions):
        assert threading.current_thread() is threading.main_thread()
        batches.append([prompt[0]["content"] for prompt in prompts])
        return [len(each) / max(map(len, completions)) for each in completions]

    run = train_with_tool(tmp_path, caller, ring, longest)
    assert [(len(batch), len(set(batch))) for batch in batches] == [(4, 1), (4, 1)]
    assert runs.metrics(run)[0]["first_ratio_error"] < 1e-5


@pytest.mark.slow
def test_a_lagged_run_that_fails_calls_no_tool_twice(caller, tmp_path):
    calls, failures = [], []

    async def ring():
        """Ring the bell."""
        calls.append(True)
        return "ding"

    def length(completions, trainer_state):
        if trainer_state.global_step == 2 and failures:
            raise failures.pop()
        return list(map(len, completions))

    settings = {"rollout.lag": 1, "updates": 2, "accept_changes": True}
    whole = train_with_tool(tmp_path / "whole", caller, ring, length, settings)
    count = len(calls)
    failures.append(RuntimeError("no verdict"))
    with pytest.raises(sayso.UsageError, match="no verdict"):
        train_with_tool(tmp_path / "broken", caller, ring, length, settings)
    resumed = train_with_tool(tmp_path / "broken", caller, ring, length, settings)
    assert runs.outcome(resumed) == runs.outcome(whole)
    assert len(calls) == 2 * count > 0


def test_parallel_runs_plain_tools_and_rewards_at_the_same_time(caller, tmp_path):
    calls, tools, rewards = itertools.count(), threading.Barrier(2), threading.Barrier(2)

    def ring():
        """Ring the bell."""
        if next(calls) < 2:
            tools.wait(20)
        return "ding"

    def length(completions):
        rewards.wait(60)
        return list(map(len, completions))

    run = train_with_tool(tmp_path, caller, ring, length, "env.parallel=true")
    assert runs.metrics(run)[0]["env/tool_exceptions"] == 0
    assert next(calls) > 2
