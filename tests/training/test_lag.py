"""Playing while learning."""

import os
import signal
import threading

import pytest
import runs
import torch
import toy_envs
from processes import wait_until

import sayso
from sayso.algorithms import clipped_loss, grpo_advantages
from sayso.training import evaluation
from sayso.training.trainer import Trainer

MIXED = {"env.id": "toy_envs:Mixed", "algorithm.epochs": 1, "algorithm.kl": 0.1, "optimizer.lr": 1e-2}


@pytest.mark.parametrize("lag", [1, 3])
def test_the_settings_alone_say_which_weights_play_a_batch(lag, gpt2_folder, tmp_path):
    run = runs.train(
        tmp_path, gpt2_folder, MIXED, {"algorithm.name": "grpo", "rollout.lag": lag, "updates": 5}
    )
    found = {
        (line["update"], step["policy_version"]) for line in runs.episodes(run) for step in line["steps"]
    }
    assert found == {(update + 1, max(update - lag, 0)) for update in range(5)}
    lines = runs.metrics(run)
    assert [line["policy_lag"] for line in lines] == [min(update, lag) for update in range(5)]
    assert max(line["first_ratio_error"] for line in lines) < 1e-5
    assert lines[0]["importance_error"] < 1e-5 < min(line["importance_error"] for line in lines[1:])


def test_without_learning_a_lag_plays_the_same_episodes(gpt2_folder, tmp_path):
    still = {"optimizer.lr": 0, "optimizer.head_lr": 0, "updates": 3, "eval": {"every": 2, "episodes": 4}}
    plain, lagged = (
        runs.train(tmp_path / str(n), gpt2_folder, MIXED, still, f"rollout.lag={n}") for n in (0, 2)
    )
    episodes = runs.episodes(lagged)
    for step in (step for line in episodes for step in line["steps"]):
        del step["policy_version"]
    assert [line["steps"] for line in episodes] == [line["steps"] for line in runs.episodes(plain)]
    for own, expected in zip(runs.metrics(lagged), runs.metrics(plain), strict=True):
        assert {key: own[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        MIXED | {"model.lora.rank": 2, "eval.every": 2, "eval.episodes": 2},
        {"algorithm.clone_updates": 3, "algorithm.name": "dapo"},
        {"algorithm.name": "self_imitation"},
        {"algorithm.name": "drrn", "policy.kind": "drrn"},
        {"policy.kind": "symbolic", "env.id": "BabyAI-GoToRedBallNoDists-v0", "eval.curve": False},
    ],
    ids=["lora", "cloning", "replay", "drrn", "symbolic"],
)
@pytest.mark.slow
def test_a_run_extends_to_the_numbers_of_an_unbroken_one(settings, gpt2_folder, tmp_path):
    for updates in (0, 1, 2, 4):
        runs.train(tmp_path / "stepwise", gpt2_folder, settings, {"rollout.lag": 2, "updates": updates})
    at_once = runs.train(tmp_path / "at once", gpt2_folder, settings, {"rollout.lag": 2, "updates": 4})
    assert runs.outcome(tmp_path / "stepwise") == runs.outcome(at_once)


def test_validation_plays_with_the_newest_weights(word_model, tmp_path, monkeypatch):
    versions, play = [], evaluation.play

    def spying(runner, *arguments):
        versions.append({name: weight.clone() for name, weight in runner.policy.stored().items()})
        return play(runner, *arguments)

    monkeypatch.setattr("sayso.training.evaluation.play", spying)
    run = runs.train(tmp_path, word_model, MIXED, {"rollout.lag": 1, "eval": {"every": 2, "episodes": 2}})
    assert all(weight.equal(versions[-1][name]) for name, weight in runs.weights(run).items())


def test_playing_overlaps_learning_and_stays_in_the_main_thread(gpt2_folder, tmp_path, monkeypatch):
    learning, played_meanwhile = threading.Event(), threading.Event()

    class Alarmed(toy_envs.Echo):
        def step(self, action):
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # as the time limits of answer checkers do
            if next(steps, None) is None:
                assert learning.wait(60)
                played_meanwhile.set()
            return super().step(action)

    def loss(moves, settings):
        learning.set()
        assert played_meanwhile.wait(60)
        return clipped_loss(moves, settings)

    steps = iter(range(12))  # those of the first batch
    monkeypatch.setattr("toy_envs.Alarmed", Alarmed, raising=False)
    monkeypatch.setattr("toy_envs.own", lambda: sayso.Algorithm(grpo_advantages, loss), raising=False)
    settings = {
        "env.id": "toy_envs:Alarmed",
        "algorithm.name": "toy_envs:own",
        "rollout.lag": 1,
        "updates": 1,
    }
    assert len(runs.metrics(runs.train(tmp_path, gpt2_folder, settings))) == 1


@pytest.mark.parametrize("side", ["step", "loss"])
def test_a_failure_on_either_side_is_named_and_the_last_update_saved(
    side, gpt2_folder, tmp_path, monkeypatch
):
    def fail(here):
        if here == side and len(runs.metrics(tmp_path)) == 2:
            raise RuntimeError("it exploded")

    class Fragile(toy_envs.Echo):
        def step(self, action):
            fail("step")
            return super().step(action)

    def loss(moves, settings):
        fail("loss")
        return clipped_loss(moves, settings)

    monkeypatch.setattr("toy_envs.Fragile", Fragile, raising=False)
    monkeypatch.setattr("toy_envs.own", lambda: sayso.Algorithm(grpo_advantages, loss), raising=False)
    settings = {
        "env.id": "toy_envs:Fragile",
        "algorithm.name": "toy_envs:own",
        "rollout.lag": 1,
        "updates": 5,
    }
    with pytest.raises(sayso.UsageError, match=f"{side}.* raised RuntimeError: it exploded"):
        runs.train(tmp_path, gpt2_folder, settings)
    assert runs.state(tmp_path)["update"] == 2
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sayso-learner")]


def test_the_playing_copy_shares_the_frozen_weights(gpt2_folder, tmp_path, monkeypatch):
    trainers = []
    monkeypatch.setattr("sayso.training.lag.LaggedTrainer.run", lambda self, show: trainers.append(self))
    runs.train(tmp_path, gpt2_folder, MIXED, {"rollout.lag": 1, "model.lora.rank": 2})
    own, copied = trainers[0].policy.parameters(), trainers[0].actor.parameters()
    assert all((copied[name] is weight) != weight.requires_grad for name, weight in own.items())
    assert trainers[0].actor.reference is None


def test_the_playing_copy_leaves_the_users_objects_alone(word_model, tmp_path):
    class Judge:
        def __init__(self):
            self.client = threading.Lock()  # which cannot be copied

        def __call__(self, replies):
            return [1.0] * len(replies)

    env = {"id": "sayso/Prompts-v0", "kwargs": {"prompts": ["say red", "say blue"], "reward": Judge()}}
    run = runs.train(tmp_path, word_model, {"env": env, "rollout.lag": 1, "updates": 1})
    assert runs.metrics(run)[0]["return"] == 1


def test_an_info_that_holds_itself_is_left_out_of_the_checkpoint(word_model, tmp_path):
    class Tangled(toy_envs.Echo):
        def reset(self, *, seed=None, options=None):
            room = {}
            room["exit"] = room
            return super().reset(seed=seed)[0], {"room": room, "size": 2}

    run = runs.train(tmp_path, word_model, {"env.id": Tangled, "rollout.lag": 1, "updates": 1})
    assert runs.state(run)["ahead"][0]["batch"]["steps"][0]["view"]["info"] == {"room": None, "size": 2}


def test_a_resumed_run_plays_once_before_it_learns(word_model, tmp_path, monkeypatch):
    settings, order = MIXED | {"rollout.lag": 1}, []
    runs.train(tmp_path, word_model, settings, "updates=1")
    for name, method in {"_play": Trainer._play, "_learn": Trainer._learn}.items():

        def noting(*arguments, name=name, method=method):
            order.append(name)
            result = method(*arguments)
            order.append(name)
            return result

        monkeypatch.setattr(Trainer, name, noting)
    runs.train(tmp_path, word_model, settings)
    assert order == ["_play", "_play", "_learn", "_learn"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_ends_the_learning_and_saves_the_last_update(number, word_model, tmp_path, monkeypatch):
    late = []

    def loss(moves, settings):
        if os.environ.get("SIGNAL") and len(runs.metrics(tmp_path / "broken")) == 1:
            late.append(True)
            if len(late) == 1:
                signal.pthread_kill(threading.main_thread().ident, number)
                wait_until(lambda: runs.state(tmp_path / "broken")["update"] == 1, 60)
        return clipped_loss(moves, settings)

    monkeypatch.setattr("toy_envs.own", lambda: sayso.Algorithm(grpo_advantages, loss), raising=False)
    settings = MIXED | {"algorithm.name": "toy_envs:own", "algorithm.epochs": 3, "rollout.lag": 1}
    settings |= {"accept_changes": True, "checkpoint.every": 0}
    monkeypatch.setenv("SIGNAL", "1")
    with pytest.raises(KeyboardInterrupt):
        runs.train(tmp_path / "broken", word_model, settings)
    assert len(late) == 1
    assert not torch.nn.modules.module._global_forward_pre_hooks
    monkeypatch.delenv("SIGNAL")
    resumed, whole = (runs.train(tmp_path / name, word_model, settings) for name in ("broken", "whole"))
    assert runs.outcome(resumed) == runs.outcome(whole)
