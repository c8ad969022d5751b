"""A run that is stopped, in any way and at any moment, ends as an unbroken one."""

import errno
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import time
import weakref
from pathlib import Path

import pytest
import runs
import safetensors.torch
from toy_envs import Corridor

import sayso
from sayso import files
from sayso.commands.load import language_policy
from sayso.policies.language import LanguagePolicy
from sayso.runs.folder import RunFolder
from sayso.runs.source import find_source
from sayso.training.checkpointing import copied

pytestmark = pytest.mark.slow

CHOSEN = {"env.id": "BabyAI-GoToRedBallNoDists-v0", "env.max_steps": 5, "eval.every": 5, "eval.episodes": 1}
WRITTEN = {
    "env.id": "toy_envs:Mixed",
    "prompt.history": "all",
    "algorithm.kl": 0.1,
    "algorithm.kl_target": 0.01,
    "algorithm.kl_horizon": 20,
    "optimizer.decay": 9,
}
KINDS = {
    "chosen": CHOSEN,
    "written": WRITTEN,
    "lora": WRITTEN | {"model.lora.rank": 2},
    "lag": WRITTEN | {"rollout.lag": 1},
}


def in_a_child(function):
    """A forked child has torch imported already, so it starts at once."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_sigkill_at_20_random_moments(kind, gpt2_folder, tmp_path):
    settings = {**KINDS[kind], "checkpoint.every": 2, "env.count": 2, "algorithm.epochs": 1}
    runs.train(tmp_path / "imports", gpt2_folder, settings, "updates=1")
    chance = random.Random(0)

    def train_until_killed(during_save, syncs, delay):
        def sync(path):
            if during_save and not next(countdown):
                os.kill(os.getpid(), signal.SIGKILL)

        def frozen(agent):
            if not during_save and not signal.getitimer(signal.ITIMER_PROF)[0]:
                signal.signal(signal.SIGPROF, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
                signal.setitimer(signal.ITIMER_PROF, delay)
            return agent.lm.frozen()

        countdown = iter(range(syncs, -1, -1))
        files.sync, LanguagePolicy.frozen = sync, frozen
        runs.train(tmp_path / "broken", gpt2_folder, settings, "updates=10000")

    for kill in range(20):
        # The delay is in seconds of CPU time: a few updates' worth.
        # A save syncs five times: three files, their folder, and the folder that it is renamed into.
        moment = (kill % 3 == 0, chance.randrange(5), chance.uniform(0.001, 0.1))
        child = in_a_child(lambda moment=moment: train_until_killed(*moment))
        child.join()
        assert child.exitcode == -signal.SIGKILL
    settings["updates"] = RunFolder(tmp_path / "broken").checkpoints.updates()[-1] + 3
    broken = runs.train(tmp_path / "broken", gpt2_folder, settings)
    assert runs.outcome(broken) == runs.outcome(runs.train(tmp_path / "at once", gpt2_folder, settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm.name": "gigpo", "env.id": "toy_envs:Mixed"},
        {"algorithm.name": "ilql", "env.id": "toy_envs:Mixed"},
        {"algorithm.clone_updates": 2, "env.kwargs.rooms": 5, "model.pretrained": False},
    ],
    ids=["groups", "ilql", "cloning"],
)
def test_raising_updates_extends_a_run(settings, t5_folder, played, tmp_path):
    if settings.get("algorithm.name") == "ilql":
        settings = settings | {"data.path": played, "data.batch": 2}
    for updates in (0, 1, 2, 2, 4):
        runs.train(tmp_path / "stepwise", t5_folder, settings, {"updates": updates})
    at_once = runs.train(tmp_path / "at once", t5_folder, settings, {"updates": 4})
    assert runs.outcome(tmp_path / "stepwise") == runs.outcome(at_once)


def test_a_data_set_resumes_at_its_position_unless_it_changed(gpt2_folder, tmp_path):
    (tmp_path / "texts.txt").write_text("one\ntwo steps\nthree red doors\n")
    settings = {"algorithm.name": "sft", "data.path": tmp_path / "texts.txt", "data.batch": 2}
    for folder, updates in [("stepwise", 1), ("stepwise", 4), ("at once", 4)]:
        runs.train(tmp_path / folder, gpt2_folder, settings, {"updates": updates})
    assert runs.outcome(tmp_path / "stepwise") == runs.outcome(tmp_path / "at once")
    (tmp_path / "texts.txt").write_text("other\n")
    with pytest.raises(sayso.UsageError, match=r"the rows of data\.path changed"):
        runs.train(tmp_path / "stepwise", gpt2_folder, settings, {"updates": 5})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("on_interrupt", "kept"), [(True, 2), (False, 0)])
def test_a_signal_keeps_the_last_completed_update(
    number, on_interrupt, kept, gpt2_folder, tmp_path, monkeypatch
):
    settings = {"updates": 4, "algorithm.minibatch": 99, "checkpoint.on_interrupt": on_interrupt}
    unbroken = runs.train(tmp_path / "unbroken", gpt2_folder, settings)
    calls, update = [], LanguagePolicy.gradient_step

    def interrupted_in_the_third(*arguments):
        calls.append(update(*arguments))
        if len(calls) == 6:  # the weights have moved since the second update
            os.kill(os.getpid(), number)
            time.sleep(60)
        return calls[-1]

    monkeypatch.setattr(LanguagePolicy, "gradient_step", interrupted_in_the_third)
    with pytest.raises(KeyboardInterrupt):
        runs.train(tmp_path / "broken", gpt2_folder, settings)
    assert runs.last_checkpoint(tmp_path / "broken").name == f"update-{kept:06d}"
    assert runs.outcome(runs.train(tmp_path / "broken", gpt2_folder, settings)) == runs.outcome(unbroken)


def test_an_episode_that_replays_differently_starts_afresh_with_one_message(gpt2_folder, tmp_path, caplog):
    settings = {"env.id": "toy_envs:Corridor", "env.kwargs.repeatable": False, "env.max_steps": 4}
    runs.train(tmp_path, gpt2_folder, settings, {"updates": 1})
    with caplog.at_level(logging.WARNING, "sayso"):
        runs.train(tmp_path, gpt2_folder, settings, {"updates": 3})
    assert [message[:23] for message in caplog.messages] == ["4 episodes start afresh"]
    assert [line["episodes"] for line in runs.metrics(tmp_path)] == [0, 0, 4]


@pytest.fixture
def run(gpt2_folder, tmp_path):
    return runs.train(tmp_path / "run", gpt2_folder)


def assert_refused(run, model, message, *settings):
    before = runs.contents(run)
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(run, model, {"updates": 3}, *settings)
    assert runs.contents(run) == before


def test_another_run_is_refused_with_the_difference(run, gpt2_folder):
    assert_refused(
        run, gpt2_folder, r"optimizer\.lr: 0\.001 -> 0\.5; seed: 0 -> 3", "seed=3", "optimizer.lr=0.5"
    )
    assert_refused(run, gpt2_folder, "past updates=1", "updates=1")
    runs.train(run, gpt2_folder, "updates=3", "model.device=cpu", "checkpoint.every=1", "eval.every=1")
    assert [line["update"] for line in runs.metrics(run)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["state.json", "weights.safetensors", "optimizer.safetensors"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, path.stat().st_size // 2), Path.unlink])
def test_a_damaged_checkpoint_is_named_and_left_alone(name, damage, run, gpt2_folder):
    damage(runs.last_checkpoint(run) / name)
    assert_refused(run, gpt2_folder, f"update-000002/{name}")


def test_a_newer_format_is_named_and_left_alone(run, gpt2_folder):
    path = runs.last_checkpoint(run) / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert_refused(run, gpt2_folder, r"state\.json has format 2")


def test_logs_without_a_checkpoint_are_not_overwritten(run, gpt2_folder):
    shutil.rmtree(runs.last_checkpoint(run))
    assert_refused(run, gpt2_folder, "holds no checkpoint")
    shutil.rmtree(run / "checkpoints")
    assert_refused(run, gpt2_folder, r"holds config\.yaml, and no run")


def test_a_replaced_starting_model_is_refused(gpt2_folder, tmp_path):
    import tiny

    model = shutil.copytree(gpt2_folder, tmp_path / "model")
    run = runs.train(tmp_path / "run", model)
    tiny.gpt2(tiny.tokenizer(), seed=1).save_pretrained(model)
    assert_refused(run, model, "the starting weights changed")


def test_two_commands_cannot_write_one_folder(run, gpt2_folder):
    with RunFolder(run).locked():
        assert_refused(run, gpt2_folder, "another command is writing")


def test_a_full_disk_keeps_the_last_good_checkpoint(run, gpt2_folder, tmp_path, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", full)
        with pytest.raises(sayso.SaysoError, match="No space left"):
            runs.train(run, gpt2_folder, "updates=3")
    assert os.listdir(run / "checkpoints") == ["update-000002"]
    unbroken = runs.train(tmp_path / "unbroken", gpt2_folder, "updates=3")
    assert runs.outcome(runs.train(run, gpt2_folder, "updates=3")) == runs.outcome(unbroken)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"checkpoint.every": 2, "checkpoint.keep": 9}, [0, 2, 4, 5]),
        ({"checkpoint.every": 2, "checkpoint.keep": 2}, [4, 5]),
        ({"checkpoint.every": 0, "checkpoint.keep": 3, "checkpoint.minutes": 1e-9}, [3, 4, 5]),
    ],
)
def test_checkpoints_by_count_and_by_time(settings, kept, gpt2_folder, tmp_path):
    assert RunFolder(runs.train(tmp_path, gpt2_folder, settings, "updates=5")).checkpoints.updates() == kept


def test_the_best_checkpoint_outlives_later_ones(gpt2_folder, tmp_path, monkeypatch):
    def step(env, action):
        updates_done = len(runs.metrics(tmp_path)) + 1
        return "out", -abs(updates_done - 2), True, False, {}

    monkeypatch.setattr(Corridor, "step", step)
    run = runs.train(tmp_path, gpt2_folder, {"env.id": "toy_envs:Corridor", "eval.every": 1, "updates": 4})
    assert [line["eval_return"] for line in runs.metrics(run)] == [-1, 0, -1, -2]
    assert RunFolder(run).checkpoints.updates() == [2, 4]
    assert RunFolder(run).checkpoint("best").state["update"] == 2


def test_frozen_weights_are_not_stored(gpt2_folder, tmp_path):
    names = runs.weights(runs.train(tmp_path, gpt2_folder, "model.lora.rank=2"))
    assert all("lora_" in name or name.startswith("heads.value.") for name in names)


def test_changed_prompts_are_refused_and_the_old_ones_still_resume(gpt2_folder, tmp_path):
    prompts, run = tmp_path / "prompts.txt", tmp_path / "run"
    kwargs = {"prompts": prompts, "reward": f"{__name__}:length"}
    settings = {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "algorithm.steps": 1}
    prompts.write_text("one\ntwo steps\nthree red doors\n")
    before = runs.outcome(runs.train(run, gpt2_folder, settings, {"updates": 1}))
    prompts.write_text("one\ntwo keys\nthree blue doors\n")
    with pytest.raises(sayso.UsageError, match=r"the training rows in env\.kwargs"):
        runs.train(run, gpt2_folder, settings, {"updates": 1})
    assert runs.outcome(run) == before
    prompts.write_text("one\r\ntwo steps\r\n\r\nthree red doors")
    assert len(runs.metrics(runs.train(run, gpt2_folder, settings))) == 2


def length(replies):
    return [len(reply) for reply in replies]


def test_a_run_that_is_still_training_is_read_at_its_new_checkpoint(gpt2_folder, tmp_path):
    run = runs.train(tmp_path, gpt2_folder, {"updates": 1})
    origin = find_source(run)
    runs.train(run, gpt2_folder, {"updates": 2})  # as if while the reader loads its model
    stored = language_policy(origin).stored()
    assert origin.checkpoint.state["update"] == 2
    assert all(stored[name].equal(weight) for name, weight in runs.weights(run).items())


def test_a_run_goes_on_after_its_model_moved_and_with_a_rule_for_long_input(gpt2_folder, tmp_path):
    model = Path(shutil.copytree(gpt2_folder, tmp_path / "model"))
    run = runs.train(tmp_path / "run", model, "updates=1")
    runs.train(run, model.rename(tmp_path / "moved"), "model.truncate=left")
    assert runs.outcome(run) == runs.outcome(runs.train(tmp_path / "unbroken", gpt2_folder))
    with pytest.raises(sayso.UsageError, match="another run"):
        runs.train(run, tmp_path / "moved", "model.truncate=right")


def test_a_projects_own_config_is_not_overwritten(gpt2_folder, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("epochs: 3")
    assert_refused(tmp_path, gpt2_folder, "holds config.yaml")


def test_the_best_checkpoint_is_not_compared_over_other_levels(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Corridor, "step", lambda *_: ("out", -len(runs.metrics(tmp_path)), True, False, {}))
    settings = {"env.id": "toy_envs:Corridor", "eval.every": 1}
    for updates, episodes in [(1, 1), (3, 2)]:
        runs.train(tmp_path, gpt2_folder, settings, {"updates": updates, "eval.episodes": episodes})
    assert runs.state(tmp_path)["best"]["update"] == 2


@pytest.mark.parametrize(("most", "copies"), [(10**6, 6), (1000, 2)])
def test_only_a_small_model_is_copied_after_every_update(most, copies, gpt2_folder, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("sayso.training.checkpointing.MOST_COPIED_WEIGHTS", most)
    monkeypatch.setattr("sayso.training.trainer.copied", lambda *given: calls.append(1) or copied(*given))
    runs.train(tmp_path, gpt2_folder, "updates=3")
    assert len(calls) == copies  # weights and moments, each time


def test_a_run_and_its_evaluation_free_their_weights(gpt2_folder, tmp_path, monkeypatch):
    weights, build = [], LanguagePolicy.__init__

    def spying(policy, lm, *arguments):
        build(policy, lm, *arguments)
        weights.append(weakref.ref(next(lm.parameters())))

    monkeypatch.setattr(LanguagePolicy, "__init__", spying)
    run = runs.train(tmp_path, gpt2_folder)
    assert [weight() for weight in weights] == [None]
    sayso.evaluate(run, episodes=2)
    assert [weight() for weight in weights] == [None, None]
