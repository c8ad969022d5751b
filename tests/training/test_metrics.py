"""The figures in metrics.jsonl, against the episodes that were logged."""

import statistics

import gymnasium as gym
import pytest
import runs
from toy_envs import Echo

RANDOM = {"policy.kind": "random", "env.id": f"{__name__}:Lottery", "env.count": 32, "algorithm.steps": 2}


class Lottery(gym.Env):
    """A quarter of the levels are won at once. The others are lost after `length` steps."""

    def __init__(self, length=9):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.left = 1 if seed % 4 == 0 else self.length
        self.wins = self.left == 1
        return "wait", {"actions": ["a", "b"]}

    def step(self, action):
        self.left -= 1
        return "wait", float(self.wins), not self.left, False, {"actions": ["a", "b"]}


class Counting(Echo):
    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | {"metrics": {"letters": len(action)}}


def test_the_curve_is_not_that_of_the_first_episodes_to_end(tmp_path):
    lines = runs.metrics(runs.train(tmp_path, "none", RANDOM, {"updates": 12}))
    assert lines[0]["success"] == 1
    points = [line for line in lines if "policy_success" in line]
    assert [line["update"] for line in points] == [1, 5, 9]  # measuring takes 224 steps, and an update 64
    assert {(line["policy_success"], line["policy_return"]) for line in points} == {(0.25, 0.25)}


def test_measuring_changes_nothing_else_and_resumes(gpt2_folder, tmp_path):
    settings = {"env.id": "toy_envs:Mixed", "eval.episodes": 4, "updates": 4}
    whole = runs.train(tmp_path / "whole", gpt2_folder, settings)
    without = runs.train(tmp_path / "without", gpt2_folder, settings, "eval.curve=false")
    assert runs.outcome(whole)[1:] == runs.outcome(without)[1:]
    assert not any("policy_return" in line for line in runs.metrics(without))
    for updates in (1, 4):
        broken = runs.train(tmp_path / "broken", gpt2_folder, settings, {"updates": updates})
    assert runs.outcome(broken) == runs.outcome(whole)


def test_endless_episodes_give_no_figure_and_cost_a_bounded_share(tmp_path, monkeypatch):
    steps, step = [], Lottery.step
    monkeypatch.setattr(Lottery, "step", lambda *arguments: steps.append(1) or step(*arguments))
    endless = {"env.kwargs.length": 10**6, "env.count": 2, "algorithm.steps": 100, "updates": 20}
    assert not any(
        "policy_return" in line for line in runs.metrics(runs.train(tmp_path, "none", RANDOM, endless))
    )
    assert len(steps) < 3.5 * 4000


def test_an_experts_success_is_not_the_policys(word_model, tmp_path):
    (line,) = runs.metrics(
        runs.train(tmp_path, word_model, "env.id=toy_envs:Echo", "algorithm.name=sft", "updates=1")
    )
    assert line["success"] == 1
    assert line["policy_success"] < 0.4


@pytest.mark.parametrize(("reward", "defined"), [(0.2, False), (1.0, True), (0.0, True)])
def test_success_needs_a_verdict_or_returns_of_0_and_1(reward, defined, tmp_path):
    env = {"id": "toy_envs:Corridor", "kwargs": {"reward": reward}, "max_steps": 1}
    run = runs.train(tmp_path, "none", {"env": env, "policy.kind": "random", "updates": 1})
    (line,) = runs.metrics(run)
    assert (line["success"], line["policy_return"]) == (reward > 0, pytest.approx(reward))
    assert ("policy_success" in line) == line.get("has_success", True) == defined
    assert {each.get("has_success", True) for each in runs.episodes(run)} == {defined}


def test_the_keys_for_watching_a_run(word_model, tmp_path):
    settings = {"env.id": f"{__name__}:Counting", "env.count": 32, "algorithm.name": "grpo", "updates": 1}
    run = runs.train(tmp_path, word_model, settings)
    (line,), episodes = runs.metrics(run), runs.episodes(run)
    steps = [episode["steps"][0] for episode in episodes]
    returns = [episode["return"] for episode in episodes]
    expected = {
        "env/letters": statistics.mean(len(step["action"]) for step in steps),
        "reply_tokens": statistics.mean(len(step["tokens"]) for step in steps),
        "cut_share": statistics.mean(not step["finished"] for step in steps),
        "flat_groups": statistics.mean(a == b for a, b in zip(returns[::2], returns[1::2], strict=True)),
        "return_std": statistics.pstdev(returns),
        "policy_return": statistics.mean(returns),
        "mixed_groups": 0,
    }
    assert {key: line[key] for key in expected} == pytest.approx(expected)
    assert 0 < line["flat_groups"] < 1
    assert 0 < line["cut_share"] < 1


def test_whole_episodes_serve_the_curve_once_cloning_is_over(gpt2_folder, tmp_path):
    settings = {"env.kwargs.rooms": 2, "algorithm": {"name": "grpo", "clone_updates": 1}, "updates": 3}
    lines = runs.metrics(runs.train(tmp_path, gpt2_folder, settings))[1:]
    assert [line["policy_return"] for line in lines] == [line["return"] for line in lines]
