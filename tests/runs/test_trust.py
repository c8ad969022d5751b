"""A folder runs the caller's own code, and nothing else unless the caller types it again."""

import json
import os
import sys
from pathlib import Path

import pytest
import runs
import yaml
from projects import ENVIRONMENT, train

import sayso
from sayso.commands.play import play

MARKS = "open('ran', 'w').close()\n"
MINE = (
    ENVIRONMENT,
    "import os\nfrom os import mkdir\ndef pay(env, action): return len(env.options.get('key', ''))",
)


def edit(run, section, **values):
    path = Path(run, "config.yaml")
    config = yaml.safe_load(path.read_text())
    (config[section] if section else config).update(values)
    path.write_text(yaml.safe_dump(config, sort_keys=False))


@pytest.fixture
def run(project):
    project.write("mine", *MINE)
    return train()


def test_ones_own_code_needs_no_flag(run, project, monkeypatch):
    project.forget()
    assert sayso.evaluate(run, episodes=1)["episodes"] == len(play(run)) == 1
    assert len(runs.metrics(sayso.train(run, updates=2))) == 2
    monkeypatch.setattr(sys.modules["__main__"], "Env", sys.modules["mine"].Env, raising=False)
    for own in ("__main__:Env", "sayso.envs.games:NamedDoor"):
        edit(run, "env", id=own)
        assert sayso.evaluate(run, episodes=1)["episodes"] == 1


@pytest.mark.parametrize(
    "name",
    [
        *("os:makedirs", "posix:mkdir", "mine:os.mkdir", "mine:mkdir", "__main__:os.mkdir"),
        *(
            "sayso.files:write_file",
            "installed:make",
            "installed:Any-v0",
            "run.shipped:make",
            "run.shipped:A-v0",
        ),
    ],
)
@pytest.mark.parametrize("command", [sayso.evaluate, sayso.train, play])
def test_a_folder_cannot_name_other_code(run, name, command, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "os", os, raising=False)
    Path("site-packages").mkdir()
    for path in ("site-packages/installed.py", "run/shipped.py"):
        Path(path).write_text(MARKS)
    monkeypatch.syspath_prepend("site-packages")
    edit(run, "env", id=name, kwargs={"path": "ran"})
    with pytest.raises(sayso.UsageError, match=f"not code of your own.*env.id={name}"):
        command(run)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "env",
    [
        {"kwargs": {"nested": [{"call": "<python subprocess:run>"}]}},
        {"kwargs": {"judge": "subprocess:run"}},
        {
            "id": "sayso/Prompts-v0",
            "kwargs": {"prompts": [{"prompt": "a", "args": "x"}], "reward": "subprocess:run"},
        },
    ],
)
def test_nor_can_its_arguments(run, env):
    edit(run, "env", **env)
    with pytest.raises(sayso.UsageError, match=r"subprocess:run as env\.kwargs"):
        sayso.evaluate(run)


@pytest.mark.parametrize("name", ["download.helper:Env", "download.lib.helper:Any-v0"])
def test_nor_can_it_name_code_that_came_with_it(run, name):
    Path("download/lib").mkdir(parents=True)
    for path in ("download/helper.py", "download/lib/helper.py"):
        Path(path).write_text(MARKS)
    edit(run, "env", id=name)
    with pytest.raises(sayso.UsageError, match="not code of your own"):
        sayso.evaluate(run.rename("download/run"))
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["subprocess:getoutput", "subprocess.getoutput"])
def test_nor_can_its_tools(run, name):
    edit(
        run,
        "env",
        id="sayso/Prompts-v0",
        kwargs={"prompts": ["a", "b"], "reward": ["mine:pay"], "tools": [name]},
    )
    with pytest.raises(sayso.UsageError, match=r"not code of your own|as module:callable"):
        sayso.evaluate(run)


def test_nor_can_its_algorithm(run):
    edit(run, "algorithm", name="os:mkdir", kwargs={"path": "ran"})
    with pytest.raises(sayso.UsageError, match=r"os:mkdir as algorithm\.name"):
        sayso.train(run)
    assert not Path("ran").exists()


def test_what_the_caller_types_again_is_trusted(run, monkeypatch):
    Path("run/shipped.py").write_text("from mine import Env")
    edit(run, "env", id="run.shipped:Env")
    try:
        assert sayso.evaluate(run, "env.id=run.shipped:Env", episodes=1)["episodes"] == 1
    finally:
        del sys.modules["run"], sys.modules["run.shipped"]


def test_opening_a_run_imports_nothing_that_it_names(project, gpt2_folder):
    algorithm = "import sayso\ndef make(): return sayso.Algorithm(lambda e, _: [1.0] * len(e), critic=True)"
    project.write("mine", *MINE, algorithm)
    run = runs.train("run", gpt2_folder, "env.id=mine:Env", "algorithm.name=mine:make", "updates=1")
    project.write("mine", MARKS)
    edit(run, "prompt", template="auto")
    assert "value" in sayso.load(run).heads
    for source in (run, sayso.export(run, "export")):
        assert sayso.load_agent(source).act("go", ["left"]) == "left"
    assert not Path("ran").exists()


@pytest.mark.slow
def test_only_the_caller_grants_trust_remote_code(project, gpt2_folder, monkeypatch):
    first = runs.train("first", gpt2_folder, "model.trust_remote_code=true", "updates=1")
    second = runs.train("second", first, "model.trust_remote_code=true", "updates=1")
    policy = sayso.export(second, "export") / "sayso.json"
    stored = json.loads(policy.read_text())
    stored["config"]["model"]["trust_remote_code"] = True
    policy.write_text(json.dumps(stored))
    trusted, read = [], sayso.model.hub.check_source
    monkeypatch.setattr(
        "sayso.model.hub.check_source",
        lambda name, trust_remote_code: trusted.append(trust_remote_code) or read(name),
    )
    for source in (first, second, "export"):
        sayso.load_agent(source)
    sayso.train(second, updates=2)
    assert set(trusted) == {False}
    trusted.clear()
    sayso.load(second, trust_remote_code=True)
    assert set(trusted) == {True}


def test_a_secret_comes_from_its_variable_and_is_stored_nowhere(project, monkeypatch):
    project.write("mine", *MINE)
    with pytest.raises(
        sayso.UsageError, match=r"env\.kwargs\.key is read from .* JUDGE_KEY, which is not set"
    ):
        train("env.kwargs.key.from_env=JUDGE_KEY")
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    run = train("env.kwargs.key.from_env=JUDGE_KEY")
    assert not any(b"made-up" in content for content in runs.contents(".").values())
    monkeypatch.setenv("JUDGE_KEY", "new")
    assert sayso.evaluate(run, episodes=1)["return"] == 3
    assert [line["return"] for line in runs.metrics(sayso.train(run, updates=2))] == [7, 3]

    edit(run, "env", kwargs={"key": {"from_env": "JUDGE_KEY"}, "url": "elsewhere"})
    with pytest.raises(sayso.UsageError, match=r"env\.kwargs\.key\.from_env=JUDGE_KEY"):
        sayso.evaluate(run)
    assert sayso.evaluate(run, "env.kwargs.key.from_env=JUDGE_KEY", episodes=1)["return"] == 3


def test_a_folder_does_not_choose_where_files_are_written(project):
    project.write("mine", *MINE, "Env.output_kwargs = ('key',)")
    run = train()
    edit(run, "", output="elsewhere")
    assert sayso.train(run, updates=2) == run
    edit(run, "env", kwargs={"key": "elsewhere"})
    assert sayso.evaluate(run, episodes=1)["return"] == 0
    (run / "metrics.jsonl").rename("notes")
    (run / "metrics.jsonl").symlink_to(Path("notes").resolve())
    with pytest.raises(sayso.UsageError, match=r"metrics\.jsonl is a link"):
        sayso.train(run, updates=3)
    assert not Path("elsewhere").exists()
