"""pass@k, saved episodes, and the results that a run keeps."""

import itertools
import json
from statistics import fmean

import pytest
import runs
from typer.testing import CliRunner

import sayso
from sayso.cli import app

DOORS = ("random", "env.id=sayso/NamedDoor-v0")


def test_pass_at_k_is_the_share_of_sets_of_k_samples_with_a_success(tmp_path):
    found = sayso.evaluate(*DOORS, episodes=200, samples=5, save=tmp_path / "new" / "saved.jsonl")
    saved = runs.lines(tmp_path / "new", "saved.jsonl")
    levels = [list(level) for _, level in itertools.groupby(saved, key=lambda line: line["seed"])]
    assert [[line["sample"] for line in level] for level in levels] == [[0, 1, 2, 3, 4]] * 200
    for k in (1, 2, 4, 5):
        sets = [each for level in levels for each in itertools.combinations(level, k)]
        assert found[f"pass@{k}"] == pytest.approx(fmean(any(x["success"] for x in each) for each in sets))
        low, high = found[f"pass@{k}_interval"]
        assert low < 1 - (2 / 3) ** k < high
    assert (found["episodes"], found["problems"]) == (1000, 200)
    assert sayso.evaluate(*DOORS)["success"] == fmean(level[0]["success"] for level in levels)


def test_the_command_prints_pass_at_k_and_replaces_only_its_own_file(tmp_path):
    command = ["eval", *DOORS, "--episodes", "3", "--samples", "2", "--save", str(tmp_path / "saved.jsonl")]
    assert "pass@2 " in CliRunner().invoke(app, command).output
    assert CliRunner().invoke(app, command).exit_code == 0
    assert len(runs.lines(tmp_path, "saved.jsonl")) == 6
    (mine := tmp_path / "mine.jsonl").write_text('{"prompt": "a"}')
    for options, message in [
        ({"save": mine}, "holds something else"),
        ({"save": tmp_path}, "cannot write"),
        ({"samples": 0}, "samples must be"),
        ({"samples": 2, "greedy": True}, "greedy"),
    ]:
        with pytest.raises(sayso.UsageError, match=message):
            sayso.evaluate(*DOORS, **options)
    assert json.loads(mine.read_text()) == {"prompt": "a"}


def kept(run):
    return [(line["split"], line["update"]) for line in runs.lines(run, "evaluations.jsonl")]


def test_a_run_keeps_its_results_before_and_after(gpt2_folder, tmp_path, no_report):
    settings = runs.SMALL | {"model.name": gpt2_folder, "updates": 10, "eval.episodes": 4}
    run = sayso.train("quickstart", settings, output=tmp_path, callback=lambda line: line["update"] == 2)
    untrained, trained = (sayso.evaluate(run, episodes=4, checkpoint=which) for which in (0, "last"))
    assert (
        untrained["success"]
        == sayso.evaluate(runs.train(tmp_path / "new", gpt2_folder, "updates=0"), episodes=4)["success"]
    )
    sayso.evaluate(run, episodes=4, greedy=True)
    sayso.evaluate(run, "env.kwargs.doors=2", episodes=4)
    assert kept(run) == [("validation", 0), ("validation", 2), ("test", 0), ("test", 2)]
    assert runs.lines(run, "evaluations.jsonl")[-1].items() > trained.items()
    with (run / "evaluations.jsonl").open("a") as log:  # as a kill leaves it
        log.write('{"update": 3, "split": "validation"}\n{"update": 2, "spl')
    sayso.train(run, "eval.every=4", updates=5)
    assert kept(run)[4:] == [("validation", 4), ("validation", 5)]
    assert runs.state(run)["best"]["update"] == 4


def test_a_trial_is_not_measured(gpt2_folder, tmp_path, no_report):
    assert not (runs.train(tmp_path, gpt2_folder) / "evaluations.jsonl").exists()
