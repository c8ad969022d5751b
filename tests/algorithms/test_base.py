"""What an algorithm of the user's own can ask for, and what it then gets."""

import itertools
import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import runs
import torch

import sayso
from sayso.algorithms import Groups, grpo_advantages
from sayso.distributed.launch import run_workers

MIXED = {"env.id": "toy_envs:Mixed", "algorithm.epochs": 1, "model.token_budget": 8, "updates": 1}


def own(factory, **kwargs):
    return {"algorithm": {"name": f"own_algorithms:{factory}", "kwargs": kwargs}}


def assert_kept_whole(run, log, together):
    calls = [json.loads(line) for path in Path(log).iterdir() for line in path.read_text().splitlines()]
    expected, steps = Counter(), itertools.count()
    for number, line in enumerate(runs.episodes(run)):
        for step in line["steps"]:
            label = {"step": next(steps), "episode": number, "group": line["group"]}[together]
            expected[label] += len(step.get("tokens", [0]))
    assert len(calls) > 1
    assert sorted(item for call in calls for item in Counter(call).items()) == sorted(expected.items())


def train_spying(job):
    folder, model, together = job
    (folder / "log").mkdir(parents=True, exist_ok=True)
    return runs.train(folder / "run", model, MIXED, own("spying", together=together, log=str(folder / "log")))


@pytest.mark.parametrize("together", ["step", "episode", "group"])
def test_one_call_of_the_loss_sees_all_that_belongs_together(together, gpt2_folder, tmp_path):
    assert_kept_whole(train_spying((tmp_path, gpt2_folder, together)), tmp_path / "log", together)


@pytest.mark.slow
def test_two_workers_keep_it_together_too(gpt2_folder, tmp_path):
    jobs = [(tmp_path / name, gpt2_folder, name) for name in ("episode", "group")]
    found = run_workers(lambda jobs: list(map(train_spying, jobs)), jobs, workers=2)
    for run, (folder, _, together) in zip(found, jobs, strict=True):
        assert_kept_whole(run, folder / "log", together)
        assert len(list((folder / "log").iterdir())) == 2 or together == "group"


def test_a_reference_is_loaded_without_a_penalty_and_statistics_are_logged(gpt2_folder, tmp_path):
    settings = MIXED, {"updates": 2, "algorithm.minibatch": 999, "optimizer.lr": 1e-2}
    first, second = runs.metrics(runs.train(tmp_path / "own", gpt2_folder, *settings, own("drifting")))
    assert first["drift"] == pytest.approx(0, abs=1e-5)
    assert second["drift"] == pytest.approx(second["kl"], abs=1e-4)
    assert abs(second["drift"]) > 1e-2
    plain = runs.metrics(runs.train(tmp_path / "grpo", gpt2_folder, *settings, "algorithm.name=grpo"))
    assert second["loss"] == pytest.approx(plain[1]["loss"], abs=1e-6)


def test_a_source_of_the_users_own_chooses_what_is_learned(gpt2_folder, tmp_path, monkeypatch):
    class FirstGroup(Groups):
        def collect(self, update):
            batch = super().collect(update)
            return replace(batch, episodes=batch.episodes[:2])

    seen = []

    def advantages(episodes, settings):
        seen.append(len(episodes))
        return grpo_advantages(episodes, settings)

    monkeypatch.setattr("toy_envs.own", lambda: sayso.Algorithm(advantages, source=FirstGroup), raising=False)
    run = runs.train(tmp_path, gpt2_folder, "algorithm.name=toy_envs:own")
    assert seen == [2, 2]
    assert [line["steps"] for line in runs.metrics(run)] == [12, 24]


class Counting(Groups):
    """Keeps a list of its own, and does not call its parent's `state` or `restore`."""

    def __init__(self, runner, config):
        super().__init__(runner, config)
        self.sizes = []

    def collect(self, update):
        batch = super().collect(update)
        self.sizes.append(len(batch.episodes))
        if update == int(os.environ.get("FAILING_UPDATE", -1)):
            raise KeyboardInterrupt
        return replace(batch, episodes=batch.episodes[: 2 * len(self.sizes)])

    def state(self):
        return {"sizes": self.sizes}

    def restore(self, state):
        self.sizes = state["sizes"]


def train_own(algorithm, folder, model, monkeypatch, **settings):
    monkeypatch.setattr("toy_envs.own", lambda: algorithm, raising=False)
    return runs.train(folder, model, "algorithm.name=toy_envs:own", settings)


def test_an_interrupted_source_of_the_users_own_resumes_exactly(gpt2_folder, tmp_path, monkeypatch):
    algorithm = sayso.Algorithm(grpo_advantages, source=Counting)
    whole = train_own(algorithm, tmp_path / "whole", gpt2_folder, monkeypatch, updates=3)
    monkeypatch.setenv("FAILING_UPDATE", "1")
    with pytest.raises(KeyboardInterrupt):
        train_own(algorithm, tmp_path / "cut", gpt2_folder, monkeypatch, updates=3)
    monkeypatch.delenv("FAILING_UPDATE")
    resumed = train_own(algorithm, tmp_path / "cut", gpt2_folder, monkeypatch, updates=3)
    assert runs.outcome(resumed) == runs.outcome(whole)


def test_a_state_that_is_no_json_is_refused_before_the_first_update(gpt2_folder, tmp_path, monkeypatch):
    source = type("Sets", (Groups,), {"state": lambda self: {"seen": set()}})
    with pytest.raises(sayso.UsageError, match=r"state\(\) of Sets, which must be JSON"):
        train_own(sayso.Algorithm(grpo_advantages, source=source), tmp_path, gpt2_folder, monkeypatch)
    assert not runs.metrics(tmp_path)


@pytest.mark.parametrize("name", ["update", "return", "loss", "grad_norm", "lr", "kl"])
def test_a_statistic_is_logged_or_refused_but_never_lost(name, gpt2_folder, tmp_path, monkeypatch):
    def loss(moves, settings):
        return sayso.Loss(-moves.logprobs.sum(), len(moves.step), {name: (7, 1)})

    algorithm = sayso.Algorithm(grpo_advantages, loss, reference=True)
    if name == "kl":
        assert runs.metrics(train_own(algorithm, tmp_path, gpt2_folder, monkeypatch))[0]["kl"] == 7
        return
    with pytest.raises(sayso.UsageError, match=f"statistic '{name}', which sayso logs itself"):
        train_own(algorithm, tmp_path, gpt2_folder, monkeypatch)


def test_sums_and_means_by_an_index():
    x, index = torch.tensor([1.0, 2.0, 4.0, 8.0]), torch.tensor([70, 3, 70, 5])
    moves = sayso.algorithms.Moves(*[x] * 11)
    assert moves.sum_by(x, index).tolist() == [2, 8, 5]
    assert moves.mean_by(x, index).tolist() == [2, 8, 2.5]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "dapo", "kwargs": {"clip_hgih": 1}}, "'clip_hgih', which dapo does not take.*'clip_high'"),
        ({"name": "grpo", "kwargs": {"clip": 1}}, "'clip', which grpo does not take. It takes: none"),
        ({"name": "gspo", "kwargs": {"clip_low": -1}}, "clip_low=-1: .*greater than 0"),
        ({"name": "cispo", "kwargs": {"clip_high": "high"}}, "clip_high='high': .*number"),
        (own("spying", logs="x")["algorithm"], "'logs', which own_algorithms:spying does not take"),
        (own("spying", log="x")["algorithm"], "missing .* 'together'"),
        (own("spying", log="x", together="batch")["algorithm"], "together must be one of"),
        (own("picky")["algorithm"], "picky: needs more epochs"),
    ],
)
def test_wrong_settings_of_an_algorithm_are_refused_before_a_model_loads(algorithm, message, tmp_path):
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(tmp_path / "run", "no/such-model", {"algorithm": algorithm})


def test_dapo_stops_looking_for_groups_that_differ(gpt2_folder, tmp_path):
    flat = {"env.id": "toy_envs:Corridor", "env.max_steps": 3, "updates": 1}
    run = runs.train(
        tmp_path, gpt2_folder, flat, {"algorithm": {"name": "dapo", "kwargs": {"max_batches": 3}}}
    )
    (line,) = runs.metrics(run)
    assert (line["episodes"], line["flat_groups"], line["loss"]) == (12, 1, 0)
