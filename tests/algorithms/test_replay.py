from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import sayso
from sayso.algorithms.drrn import drrn
from sayso.algorithms.self_imitation import Successes, imitate_or_avoid_loss, wasted, without_loops
from sayso.commands.train import training_config
from sayso.distributed.group import Group
from sayso.envs.contract import View
from sayso.policies.baselines import RandomPolicy
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.training.build import build_policy, build_stages
from sayso.types import Decision, Step

pytestmark = pytest.mark.slow


class Chain:
    """Three steps that no action changes. The last one pays."""

    def __init__(self, cut=False, pay=0.5):
        self.cut, self.pay = cut, pay

    def reset(self, seed=None):
        self.place = 0
        return "at 0", {"actions": ["on", "go on"]}

    def step(self, action):
        self.place += 1
        last = self.place == 3
        stops = last and not self.cut, last and self.cut
        return f"at {self.place}", self.pay * last, *stops, {"actions": ["on", "go on"]}


def chain(**settings):
    env = {"id": f"{__name__}:Chain", "count": 2, "kwargs": settings.pop("kwargs", {})}
    prompt = {"template": "raw", "history": 1}
    config = training_config("drrn", [{"env": env, "prompt": prompt, "algorithm": {"steps": 3, **settings}}])
    return config, closing(Environments(config.env, 2, Group.alone()))


@pytest.mark.parametrize(
    ("seen", "rewarded", "kept"),
    [
        ("abc", (), [0, 1, 2]),
        ("aabbc", (), [1, 3, 4]),
        ("abcadb", (), [3, 4, 5]),
        ("abcbdc", (), [0, 3, 4, 5]),
        ("abab", (1,), [0, 1, 2, 3]),
    ],
)
def test_loops_that_earn_nothing_are_cut(seen, rewarded, kept):
    steps = [Step(View(view), Decision(str(at)), float(at in rewarded)) for at, view in enumerate(seen)]
    assert [int(step.decision.action) for step in without_loops(steps)] == kept
    named = [
        replace(step, view=View(f"at {at}", info={"state_id": seen[at]})) for at, step in enumerate(steps)
    ]
    assert [int(step.decision.action) for step in without_loops(named)] == kept


def test_a_choice_that_changes_and_earns_nothing_is_wasted():
    played = [("a", 0, 0.0), ("a", 0, 0.0), ("a", 1, 0.0), ("b", 2, 1.0), ("b", 3, 0.0), ("b", 4, 0.0)]
    steps = [Step(View(view), Decision("", choice=choice), reward) for view, choice, reward in played]
    assert [step.decision.choice for step in wasted(steps)] == [0, 3]


def test_wasted_choices_are_avoided_and_the_others_imitated():
    moves = SimpleNamespace(
        logprobs=torch.tensor([0.8, 0.8, 1.0]).log(), advantages=torch.tensor([1.0, -1.0, -1.0])
    )
    losses = imitate_or_avoid_loss(moves, None)
    assert losses.neg().exp().tolist() == pytest.approx([0.8, 0.2, 0.0], abs=1e-5)
    assert losses.isfinite().all()


def drawn(updates=1, **settings):
    config, opened = chain(**settings)
    with opened as envs:
        source = Successes(RolloutRunner(RandomPolicy(), envs), config)
        return source, [source.collect(update) for update in range(updates)][-1]


def test_the_replay_is_bounded_and_draws_are_not_counted_as_steps():
    source, batch = drawn(3, replay={"size": 10, "draws": 4})
    assert (len(source.memories), len(batch.episodes), batch.steps) == (10, 4, 6)


def test_failures_are_not_imitated():
    assert drawn(kwargs={"pay": 0.0})[1].episodes == []


def test_late_steps_are_drawn_more_often():
    source, _ = drawn(gamma=0.5)
    assert Counter(source.weights()) == {0.25: 2, 0.5: 2, 1.0: 2}


@pytest.mark.parametrize(
    ("cut", "time_limit", "bootstraps"),
    [(False, "bootstrap", False), (True, "end", False), (True, "bootstrap", True)],
)
def test_drrn_regresses_on_the_one_step_target(cut, time_limit, bootstraps):
    config, opened = chain(kwargs={"cut": cut}, time_limit=time_limit)
    agent = build_policy(config, drrn(), Group.alone(), reference=False)
    with opened as envs:
        (stage,) = build_stages(
            config, drrn(), agent, RolloutRunner(agent, envs), torch.optim.Adam(agent.network.parameters())
        )
        (episode, _) = stage.source.collect(0).ended
    transitions = [stage.source.recall(memory) for memory in stage.source.remember(episode)]

    def q(place, action):
        return agent.network([f"at {place}"], [[action]])[0].item()

    expected = 0.0
    for place, step in enumerate(episode.steps):
        future = max(q(place + 1, "on"), q(place + 1, "go on")) if place < 2 or bootstraps else 0.0
        error = abs(20 * 0.5 * (place == 2) + 0.9 * future - q(place, step.decision.action))
        expected += error - 0.5 if error > 1 else error**2 / 2
    assert stage.learner.loss(transitions).total.item() == pytest.approx(expected, abs=1e-5)


def test_self_imitation_learns_and_resumes_exactly(tmp_path, gpt2_folder):
    settings = {
        "model": {"name": gpt2_folder, "precision": "float32", "freeze_embeddings": False},
        "env": {"id": "sayso/NamedDoor-v0", "count": 8, "kwargs": {"doors": 2}},
        "algorithm": {"name": "self_imitation", "minibatch": 16, "epochs": 1},
        "optimizer.lr": 3e-3,
    }
    for name, updates in [("whole", 40), ("broken", 2), ("broken", 40)]:
        sayso.train("quickstart", settings, updates=updates, output=tmp_path / name)
    whole, broken = (load_file(path) for path in tmp_path.glob("*/checkpoints/*40/weights.safetensors"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert sayso.evaluate(tmp_path / "whole")["success"] > 0.85


def test_self_imitation_waits_for_a_success(tmp_path, gpt2_folder):
    env = {"id": f"{__name__}:Chain", "count": 1, "kwargs": {"pay": 0.0}}
    model = {"name": gpt2_folder, "precision": "float32"}
    run = sayso.train(
        "quickstart", "algorithm.name=self_imitation", env=env, model=model, updates=1, output=tmp_path
    )
    assert '"loss": 0.0' in (run / "metrics.jsonl").read_text()
