"""The command, in processes of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from typer.testing import CliRunner

from sayso import __version__
from sayso.cli import app, main
from sayso.config.loading import RECIPES


def sayso(*arguments, cwd):
    command = [sys.executable, "-m", "sayso", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "quickstart", "optimizer.rate=1"], "optimizer.rate"),
        (["train", "quickstart", "updates=many"], "updates"),
        (["train", "quickstrat"], "quickstrat"),
        (["train", "quickstart", "env.id=BabyAI-Nowhere-v0"], "BabyAI-Nowhere-v0"),
        (["train", "quickstart", "env.id=absent:Env"], "absent"),
        (["train", "quickstart", "model.name=./no/such/model"], "no/such/model"),
        (["train", "quickstart", "\x1bc=1"], "\\x1bc"),
        (["train", "sentiment", "env.kwargs.reward.label=happy"], "happy"),
        (["train", "quickstart", "algorithm.name=ppq", "data.path=absent.csv"], "ppq"),
        (["eval", "./no/such/run"], "no/such/run"),
        (["eval", "random", "--episodes", "0"], "episodes"),
        (["export", "nothing", "out"], "nothing"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(arguments, named, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["sayso", *arguments])
    with pytest.raises(SystemExit) as stopped:
        main()
    out, err = capfd.readouterr()
    assert (stopped.value.code, out, len(err.splitlines())) == (2, "", 1)
    assert named in err
    assert list(tmp_path.iterdir()) == []


def test_the_version_and_the_recipes_are_shown():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"sayso {__version__}\n"
    lines = [
        line.split() for line in CliRunner().invoke(app, ["train", "--help"]).stdout.splitlines() if line
    ]
    assert {path.stem for path in RECIPES.glob("*.yaml")} <= {words[0] for words in lines if len(words) > 3}
    assert lines[-1][:3] == ["sayso", "train", "quickstart"]


@pytest.mark.slow
def test_a_wrong_key_or_level_is_refused_before_torch_is_imported(tmp_path):
    program = """
import sys, sayso
for setting in ("sed=1", "env.id=BabyAI-Nowhere-v0"):
    try:
        sayso.train("quickstart", setting)
    except sayso.UsageError:
        print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() == [b"False"] * 2


@pytest.mark.slow
def test_train_and_eval_on_an_environment_in_the_working_directory(gpt2_folder, tmp_path):
    (tmp_path / "mine.py").write_text((Path(__file__).parent / "support" / "toy_envs.py").read_text())
    settings = [
        f"model.name={gpt2_folder}",
        "env.id=mine:Corridor",
        "env.max_steps=9",
        "env.count=2",
        "updates=2",
    ]
    trained = sayso("train", "quickstart", *settings, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert "update 1/2  steps 16  return 9.000" in trained.stdout  # of whole episodes, played for the curve
    assert "\x1b" not in trained.stdout
    (run,) = (tmp_path / "runs").iterdir()
    assert {"config.yaml", "episodes.jsonl", "checkpoints", "report.html"} <= {
        path.name for path in run.iterdir()
    }
    assert [line["return"] for line in runs.metrics(run)] == [None, 9]

    found = json.loads(sayso("eval", run, "env.max_steps=3", "--episodes", 5, "--json", cwd=tmp_path).stdout)
    assert (found["success"], found["return"], found["episodes"]) == (1, 3, 5)
    assert found["success_interval"] == pytest.approx([0.5655, 1], abs=1e-4)  # Wilson's, for 5 of 5


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["quickstart", "sentiment", "guess"])
@pytest.mark.usefixtures("no_report")
def test_a_recipe_trains_its_real_model(recipe, tmp_path):
    import sayso as library

    small = {
        "updates": 1,
        "env.count": 2,
        "algorithm.group_size": 2,
        "algorithm.epochs": 1,
        "env.max_steps": 3,
    }
    run = library.train(recipe, small, "model.precision=float32", "model.train_blocks=1", output=tmp_path)
    assert runs.metrics(run)[0]["first_ratio_error"] < 1e-4
    found = library.evaluate(run, episodes=2)
    assert found["episodes"] == 2
    assert ("kl" in found) == (recipe != "quickstart")


@pytest.mark.parametrize(("task", "lines"), [("0", 1), ("1", 0)])
def test_under_srun_only_the_first_task_prints_the_result(task, lines, monkeypatch, capfd):
    step = {"STEP_NUM_TASKS": "2", "STEP_TASKS_PER_NODE": "2", "NODEID": "0", "JOB_ID": "1"}
    for name, value in {**step, "PROCID": task, "LOCALID": task}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr("sayso.evaluate", lambda *_, **__: {"success": 1.0})
    monkeypatch.setattr(sys, "argv", ["sayso", "eval", "random", "--json"])
    with pytest.raises(SystemExit):
        main()
    assert len(capfd.readouterr().out.splitlines()) == lines
