"""Runs that a release stored open, act alike and resume. The archives are never made again."""

import importlib
import json
import sys
import tarfile
from pathlib import Path

import pytest
import runs
import yaml

import sayso
from sayso.commands.train import training_config
from sayso.runs.checkpoints import MOMENTS, WEIGHTS, Snapshot
from sayso.runs.folder import RunFolder

ARCHIVES = sorted((Path(__file__).parents[1] / "data" / "format-1-runs").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def stored(request, tmp_path, monkeypatch, no_report):
    """Unpacks a project into the working directory, and gives what the release found there."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    expected["name"] = request.param.name.split(".")[0]
    if expected["name"] == "grpo-lora":
        reward = importlib.import_module("rewards").Counts("good", 0.5)
        expected["settings"].append({"env.kwargs.reward": reward})
    yield expected
    sys.modules.pop("rewards", None)


def test_a_stored_run_acts_as_it_did(stored):
    moved = ["model.name=model"] if Path("model").exists() else []
    agent = sayso.load_agent(stored["folder"], *moved)
    agent.act("You see red", ["red", "green door"], goal="open the door")
    assert agent.last.distribution == pytest.approx(stored["distribution"], abs=1e-5)
    if "reply" in stored:
        agent.reset()
        assert agent.act("say red") == stored["reply"]


def changes(run):
    return [
        name
        for each in json.loads(Path(run, "identity.json").read_text())["changes"]
        for name in each["changed"]
    ]


def cut_reply(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["algorithm"]["cut_reply"]


def test_a_stored_run_resumes_by_the_command_that_made_it(stored):
    settings = stored["settings"]
    if stored["name"] == "ppo-cut-unset":  # its next update was stored with the old default
        settings = [*settings, "algorithm.cut_reply=bootstrap"]
    run = sayso.train(stored["recipe"], settings, updates=4)
    assert run == Path(stored["folder"])
    metrics, expected = runs.metrics(run), stored["next_update"]
    assert [line["update"] for line in metrics] == [1, 2, 3, 4]
    assert {key: metrics[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert training_config(stored["recipe"], settings).output == stored["folder"]
    assert "good" not in (run / "config.yaml").read_text()  # the value in grpo-lora's reward object


only_unset = pytest.mark.parametrize("stored", [ARCHIVES[0].with_name("ppo-cut-unset.tar.xz")], indirect=True)


@only_unset
@pytest.mark.parametrize("by_folder", [False, True])
def test_a_stored_run_that_did_not_set_cut_reply_goes_on_with_end(stored, by_folder):
    moved = ["model.name=model", "env.kwargs.prompts=prompts.txt"]
    command = (stored["folder"], moved) if by_folder else (stored["recipe"], stored["settings"])
    run = sayso.train(*command, updates=4)
    assert (run, cut_reply(run)) == (Path(stored["folder"]), "end")
    assert changes(run) == ["algorithm.cut_reply (from bootstrap to end)"]
    assert runs.metrics(run)[-1]["value_error"] != pytest.approx(
        stored["next_update"]["value_error"], abs=0.01
    )
    other = training_config(stored["recipe"], [*stored["settings"], "algorithm.cut_reply=bootstrap"])
    assert other.output != stored["folder"]


@only_unset
def test_a_stored_run_that_keeps_bootstrap_is_no_other_commands(stored):
    def folder(*more):
        return training_config(stored["recipe"], [*stored["settings"], *more]).output

    assert folder("algorithm.cut_reply=end") != stored["folder"]
    run = sayso.train(stored["recipe"], stored["settings"], "algorithm.cut_reply=bootstrap", updates=3)
    assert folder() == folder("algorithm.cut_reply=end") != stored["folder"]
    assert (cut_reply(sayso.train(run, updates=4)), changes(run)) == ("bootstrap", [])


@pytest.mark.parametrize("stored", [ARCHIVES[0].with_name("ilql.tar.xz")], indirect=True)
def test_a_finished_stored_run_does_not_take_new_rows_for_its_own(stored):
    rows = Path("rows.jsonl")
    rows.write_text("\n".join(rows.read_text().splitlines()[1:]))
    with pytest.raises(sayso.UsageError, match="changed"):
        sayso.train(stored["recipe"], stored["settings"], updates=3)


@only_unset
def test_a_stored_run_does_not_vouch_for_other_prompts(stored):
    moved = ["model.name=model", "env.kwargs.prompts=prompts.txt"]
    assert sayso.evaluate(stored["folder"], moved, episodes=1)["held_out"] is True
    found = sayso.evaluate(stored["folder"], moved, "env.kwargs.eval_share=0.6", episodes=1)
    assert (found["held_out"], "may have trained" in found["note"]) == (None, True)


@only_unset
def test_a_best_checkpoint_that_was_chosen_on_the_test_rows_says_so_until_it_is_replaced(stored):
    run = RunFolder(stored["folder"])
    last = run.checkpoint()  # as if it had been trained with eval.every
    best = {"update": 3, "return": 99.0, "success": 1.0, "episodes": 1}
    state = {key: value for key, value in last.state.items() if key != "files"} | {"best": best}
    snapshot = Snapshot(state, last.tensors(WEIGHTS), last.tensors(MOMENTS))
    run.checkpoints.remove(3)
    run.checkpoints.save(snapshot, keep=1)
    for updates, held_out in [(3, False), (4, True)]:
        sayso.train(stored["recipe"], stored["settings"], "eval.every=1", "eval.episodes=1", updates=updates)
        assert sayso.evaluate(run.path, episodes=1, checkpoint="best")["held_out"] is held_out
