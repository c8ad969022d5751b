"""What a notebook passes to `sayso.train`: a dict, a class and a callback."""

import json
import subprocess
import sys

import pytest
import runs

import sayso

RECIPE = {"policy.kind": "random", "env": {"count": 2}, "algorithm.steps": 1, "updates": 5}
DOORS = RECIPE | {"env.id": "sayso/NamedDoor-v0"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def paying(amount):
    class Game:
        def __init__(self, times=1):
            self.pay = amount * times

        def reset(self, seed=None):
            return "go", {"actions": ["left", "right"]}

        def step(self, action):
            return "out", self.pay, True, False, {}

    return Game


def test_a_dict_is_a_recipe_with_a_folder_of_its_own():
    run = sayso.train(DOORS, updates=1)
    assert sayso.train(DOORS) == run != sayso.train(DOORS | {"env.kwargs.doors": 2})
    assert len(runs.metrics(run)) == 5
    with pytest.raises(sayso.UsageError, match=r"did you mean algorithm\.steps"):
        sayso.train({"algorithm": {"step": 1}})


def test_a_class_is_an_environment():
    run = sayso.train(RECIPE, {"env.id": paying(2), "env.kwargs.times": 3}, updates=1)
    assert sayso.evaluate(run, episodes=1)["return"] == 6
    assert [line["return"] for line in runs.metrics(sayso.train(run, updates=2))] == [6, 6]
    with pytest.raises(sayso.UsageError, match="amount"):
        sayso.train(run, {"env.id": paying(1)})
    sayso.importing.GIVEN.clear()  # as in another process
    with pytest.raises(sayso.UsageError, match="give it again"):
        sayso.evaluate(run)
    assert sayso.evaluate(run, {"env.id": paying(1)}, episodes=1)["return"] == 3


def test_a_callback_sees_each_update_and_stops_the_run_with_true_alone():
    seen = []
    run = sayso.train(DOORS, callback=lambda line: seen.append(line) or line["update"] == 3 or 1)
    assert seen == runs.lines(run, "metrics.jsonl")
    assert runs.state(run)["update"] == len(seen) == 3
    assert runs.metrics(sayso.train(DOORS)) == runs.metrics(sayso.train(DOORS, output="unbroken"))


def test_a_callback_that_raises_loses_no_update():
    with pytest.raises(ZeroDivisionError):
        sayso.train(DOORS, output="run", callback=lambda line: 1 / (2 - line["update"]))
    assert runs.state("run")["update"] == 2


NOTEBOOK = f"""
import json, sayso, sayso.report
sayso.report.write_report = lambda runs: None

class Game:
    def __init__(self, judge): self.judge = judge
    def reset(self, seed=None): return "go", dict(actions=["left", "right"])
    def step(self, action): return "out", self.judge(), True, False, dict()

def judge(): return 7

seen = []
def watch(metrics):
    seen.append(metrics["return"])
    return len(seen) == 2

settings = dict(env=dict(id=Game, kwargs=dict(judge=judge)))
run = sayso.train({RECIPE}, settings, workers=2, callback=watch, output="run")
print(json.dumps([seen, sayso.evaluate(run, episodes=2)["return"]]))
"""


@pytest.mark.slow
def test_workers_get_a_notebooks_class_and_call_back_into_it():
    printed = subprocess.run([sys.executable, "-c", NOTEBOOK], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(printed.splitlines()[-1]) == [[7, 7], 7]
    assert runs.state("run")["update"] == 2
