"""Runs that a release stored open, act alike and resume. The archives are never made again."""

import importlib
import json
import sys
import tarfile
from pathlib import Path

import pytest
import runs

import sayso

ARCHIVES = sorted((Path(__file__).parents[1] / "data" / "format-1-runs").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def stored(request, tmp_path, monkeypatch, no_report):
    """Unpacks a project into the working directory, and gives what the release found there."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    if "grpo-lora" in request.param.name:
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


def test_a_stored_run_resumes_by_the_command_that_made_it(stored):
    run = sayso.train(stored["recipe"], stored["settings"], updates=4)
    assert run == Path(stored["folder"])
    metrics, expected = runs.metrics(run), stored["next_update"]
    assert [line["update"] for line in metrics] == [1, 2, 3, 4]
    assert {key: metrics[-1][key] for key in expected} == pytest.approx(expected, abs=1e-4)
