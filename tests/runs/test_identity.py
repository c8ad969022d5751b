"""An old result never passes for a new one, and an unchanged run always resumes."""

import datetime
import importlib
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import psutil
import pyarrow.parquet
import pytest
import runs
import tiny
import torch
from projects import ENVIRONMENT, train
from transformers import AutoModelForCausalLM, GPT2ForSequenceClassification

import sayso

PAYS = "import rules\ndef pay(env, action):\n    return rules.PAY"


def changes(run):
    return json.loads(Path(run, "identity.json").read_text())["changes"]


@pytest.mark.parametrize("updates", [1, 2], ids=["finished", "extended"])
@pytest.mark.parametrize("env", ["mine:Env", "mine:Mine-v0"])
def test_a_changed_constant_is_refused_until_it_is_accepted(project, env, updates, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", "mine:Env"))
    project.write(
        "mine", ENVIRONMENT.replace("Env:", "Env(__import__('sayso.envs').envs.contract.TextEnv):"), PAYS
    )
    project.write("rules", "PAY = 1")
    before = runs.contents(train({"env.id": env}))
    project.write("rules", "PAY = 2")
    with pytest.raises(
        sayso.UsageError, match=r"code of env\.id > step > pay > rules > PAY.*accept_changes=true"
    ):
        train({"env.id": env}, updates=updates)
    assert runs.contents("run") == before
    train({"env.id": env}, "accept_changes=true", updates=updates)
    run = sayso.train("run", updates=3)
    assert [line["return"] for line in runs.metrics(run)] == [1, 2, 2]
    assert [(each["update"], len(each["changed"])) for each in changes(run)] == [(1, 1)]
    project.write("rules", "PAY = 3")
    with pytest.raises(sayso.UsageError, match="PAY"):  # the key held for one command
        sayso.train("run", updates=3)


def test_a_helper_that_is_imported_inside_a_function_counts(project):
    project.write("mine", ENVIRONMENT, "def pay(env, action):\n    from rules import rate\n    return rate()")
    project.write("rules", "def rate(): return 1\ndef unused(): return 1")
    train()
    project.write("rules", "def rate(): return 1\ndef unused(): return 2")
    train(updates=2)
    project.write("rules", "def rate(): return 2")
    with pytest.raises(sayso.UsageError, match="rules > rate"):
        train(updates=2)


def test_a_run_that_failed_resumes_once_mended(project):
    failing = "n = 0\ndef pay(env, action):\n    global n\n    n += 1\n    return 1 / (n < 5)"
    project.write("mine", ENVIRONMENT, failing)
    with pytest.raises(sayso.UsageError, match="ZeroDivisionError"):
        train(updates=4)
    project.write("mine", ENVIRONMENT, "def pay(env, action): return 5")
    run = train(updates=4)
    assert [line["return"] for line in runs.metrics(run)] == [1, 1, 5, 5]
    assert changes(run) == [{"update": 2, "changed": ["the code of env.id > step > pay"], "accepted": False}]
    project.write("mine", ENVIRONMENT, "def pay(env, action): return 6")
    with pytest.raises(sayso.UsageError, match="changed"):
        train(updates=4)


FAILS = """
import os, sys, time
{setup}
def pay(env, action):
    if os.path.exists("armed"):
        {step}
    return 1
"""


@pytest.mark.parametrize(
    ("setup", "step", "parallel"),
    [
        ("", "sys.exit(3)", False),
        ("Env.reset = lambda self, seed, plain=Env.reset: pay(self, '') and plain(self)", "1 / 0", False),
        pytest.param("", "time.sleep(1.1); raise KeyboardInterrupt", False, marks=pytest.mark.slow),
        pytest.param("", "os._exit(1)", True, marks=pytest.mark.slow),
    ],
    ids=["exit", "reset", "hang", "dead process"],
)
def test_any_way_of_failing_lets_mended_code_resume(project, setup, step, parallel):
    project.write("mine", ENVIRONMENT, FAILS.format(setup=setup, step=step))
    train()
    Path("armed").touch()
    with pytest.raises((SystemExit, KeyboardInterrupt, sayso.SaysoError)):
        train({"env.parallel": parallel}, updates=2)
    project.write("mine", ENVIRONMENT, FAILS.format(setup=setup, step="return 2"))
    with pytest.raises(sayso.UsageError, match="changed"):  # the old result would stand for the new code
        train()
    assert [line["return"] for line in runs.metrics(train(updates=2))] == [1, 2]


def test_neither_a_plain_interrupt_nor_a_broken_edit_lets_other_code_resume(project):
    project.write("mine", ENVIRONMENT, FAILS.format(setup="", step="raise KeyboardInterrupt"))
    train()
    Path("armed").touch()
    with pytest.raises(KeyboardInterrupt):
        train(updates=2)
    for setup, error in [("Env.reset = lambda self, seed: 1 / 0", "ZeroDivision"), ("", "changed")]:
        project.write("mine", ENVIRONMENT, FAILS.format(setup=setup, step="return 2"))
        with pytest.raises(sayso.UsageError, match=error):
            train(updates=2)


@pytest.mark.parametrize(
    ("kwargs", "opened", "named"),
    [
        ({"maze": "levels/1.txt"}, "''", "content of env.kwargs.maze"),
        ({"more": {"folders": [Path("levels")]}}, "''", "content of env.kwargs.more"),
        ({}, "open('levels/1.txt').close()", "file 1.txt"),
    ],
)
def test_files_that_are_read_count_and_those_that_are_written_do_not(project, kwargs, opened, named):
    logs = "with open(env.options['log'], 'a') as log: log.write('x')"
    project.write("mine", ENVIRONMENT, f"def pay(env, action):\n    {opened}\n    {logs}\n    return 1")
    Path("levels").mkdir()
    Path("levels/1.txt").write_text(" #")
    for output in ("without a log", "with one"):
        for updates in (1, 1, 2):
            run = train(
                {"env.kwargs": kwargs | {"log": "calls", "root": "."}}, updates=updates, output=output
            )
            sayso.evaluate(run, episodes=1)
    Path("levels/1.txt").write_text("# ")
    with pytest.raises(sayso.UsageError, match=f"^the {named} changed"):
        sayso.train(run, updates=2)


@pytest.mark.parametrize("editor", ["callback", "another program"])
@pytest.mark.parametrize("named", ["levels/1.txt", "levels"])
def test_an_input_that_is_edited_during_training_still_counts(project, named, editor):
    edit = "os.system('echo 2 >> levels/1.txt')" if editor == "another program" else "pass"
    project.write("mine", ENVIRONMENT, f"import os\ndef pay(env, action):\n    {edit}\n    return 1")
    Path("levels").mkdir()
    Path("levels/1.txt").write_text("1")
    callback = (lambda _: Path("levels/1.txt").write_text("2")) if editor == "callback" else None
    train({"env.kwargs.maze": named}, updates=2, callback=callback)
    with pytest.raises(sayso.UsageError, match=r"^the content of env\.kwargs\.maze changed"):
        sayso.train("run", updates=3)


def test_an_input_that_a_failing_callback_has_edited_still_counts(project):
    def edit_and_stop(_):
        Path("maze.txt").write_text("2")
        raise KeyboardInterrupt

    project.write("mine", ENVIRONMENT, "def pay(env, action): return 1")
    Path("maze.txt").write_text("1")
    with pytest.raises(KeyboardInterrupt):
        train({"env.kwargs.maze": "maze.txt"}, updates=2, callback=edit_and_stop)
    with pytest.raises(sayso.UsageError, match=r"^the content of env\.kwargs\.maze changed"):
        sayso.train("run")


COPIES = """
import shutil, tempfile
def pay(env, action):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(env.options["maze"], folder)
    return 1
"""


def test_removing_a_copy_of_an_input_does_not_make_it_an_output(project):
    project.write("mine", ENVIRONMENT, COPIES)
    Path("maze.txt").write_text("1")
    train({"env.kwargs.maze": "maze.txt"}, updates=2, callback=lambda _: Path("maze.txt").write_text("22"))
    with pytest.raises(sayso.UsageError, match=r"^the content of env\.kwargs\.maze changed"):
        sayso.train("run", updates=3)


WRITES = """
import os, sqlite3
def append(log):
    with open(log, "a") as file:
        file.write("x")
def replace(log):
    append(log + "~")
    os.replace(log + "~", log)
def insert(log):
    sqlite3.connect(log).execute("create table t%s (x)" % os.urandom(8).hex()).connection.close()
def append_on_worker_1(log):
    if os.environ["RANK"] == "1":
        append(log)
def print_to(log):
    os.write(int(os.environ["OPEN_LOG"]), b"x")
def pay(env, action):
    env.has_played = True
    {step}(env.options["log"])
    return 1
Env.close = lambda env: hasattr(env, "has_played") and {close}(env.options["log"])
"""


@pytest.mark.parametrize(
    ("step", "close", "settings"),
    [
        ("replace", "str", {}),
        ("insert", "str", {}),
        ("print_to", "str", {}),
        ("str", "append", {}),
        pytest.param("append", "str", {"env.parallel": True}, marks=pytest.mark.slow),
        pytest.param("str", "append", {"env.parallel": True}, marks=pytest.mark.slow),
        pytest.param("append_on_worker_1", "str", {"workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_any_way_of_writing_a_log_leaves_the_run_unchanged(project, step, close, settings, monkeypatch):
    project.write("mine", ENVIRONMENT, WRITES.format(step=step, close=close))
    with Path("log").open("a") as log:
        monkeypatch.setenv("OPEN_LOG", str(log.fileno()))
        if step != "print_to":
            log.close()
        train({"env.kwargs.log": "log"}, settings)
    assert Path("log").stat().st_size
    assert changes(sayso.train("run")) == []


def test_a_log_is_still_noticed_after_a_callback_has_trained_another_run(project):
    def train_another(_):
        train({"env.kwargs.log": "other log"}, output="other")

    project.write("mine", ENVIRONMENT, WRITES.format(step="str", close="append"))
    for name in ("log", "other log"):
        Path(name).touch()
    train({"env.kwargs.log": "log"}, callback=train_another)
    assert Path("log").stat().st_size
    assert changes(sayso.train("run")) == []


def test_a_log_is_noticed_where_the_open_files_cannot_be_listed(project, monkeypatch):
    monkeypatch.setattr("psutil.Process.open_files", Mock(side_effect=psutil.AccessDenied))
    project.write("mine", ENVIRONMENT, WRITES.format(step="append", close="str"))
    Path("log").touch()
    train({"env.kwargs.log": "log"})
    assert changes(sayso.train("run")) == []


def test_a_function_that_any_kwarg_names_counts(project):
    project.write("mine", ENVIRONMENT, "def pay(env, action): return 1")
    project.write("script", "raise SystemExit")
    project.write("rules", "def judge(): return 1")
    train({"env.kwargs": {"judge": "rules:judge", "split": "script:easy"}})
    project.write("rules", "def judge(): return 2")
    with pytest.raises(sayso.UsageError, match=r"code of env\.kwargs\.judge"):
        sayso.train("run")


@pytest.mark.parametrize("cell", [lambda n: {n}, lambda n: datetime.date(2000, 1, n), lambda n: bytes(n)])
def test_every_column_of_the_prompts_counts(project, gpt2_folder, cell):
    def settings(last):
        rows = [{"prompt": f"p {n}", "answer": cell(last if n == 20 else n)} for n in range(1, 21)]
        kwargs = {"prompts": rows, "reward": "toy_envs:says_good"}
        return {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "updates": 1, "algorithm.steps": 1}

    for _ in range(2):
        runs.train("run", gpt2_folder, settings(20))
    with pytest.raises(sayso.UsageError, match=r"env\.kwargs\.prompts"):
        runs.train("run", gpt2_folder, settings(21))


def test_an_installed_environment_is_the_users_own_once_it_has_trained(project, monkeypatch):
    def install(pay):
        project.write("site-packages/inst", ENVIRONMENT, f"def pay(env, action): return {pay}")
        project.names.add("inst")
        project.forget()

    Path("site-packages").mkdir()
    monkeypatch.syspath_prepend("site-packages")
    install(1)
    run = train("env.id=inst:Env")
    install(2)
    assert sayso.evaluate(run, episodes=1)["return"] == 2
    with pytest.raises(sayso.UsageError, match=r"code of env\.id > step > pay"):
        sayso.train(run)
    shutil.rmtree("cache")
    with pytest.raises(sayso.UsageError, match="not code of your own"):
        sayso.evaluate(run)


@pytest.mark.parametrize("move", [shutil.copytree, os.rename])
def test_a_project_goes_on_where_it_is_moved_or_copied(project, gpt2_folder, move, monkeypatch, tmp_path):
    shutil.copytree(gpt2_folder, "here/models/tiny")
    Path("here/prompts.txt").write_text("a\nb\nc")
    settings = {
        "env.id": "sayso/Prompts-v0",
        "env.kwargs": {"prompts": "prompts.txt", "reward": "toy_envs:says_good"},
    }
    monkeypatch.chdir("here")
    run = runs.train(None, "models/tiny", settings, "updates=1")
    monkeypatch.chdir(tmp_path)
    move("here", "there")
    assert sayso.evaluate("there" / run, episodes=1)["held_out"]
    sayso.train("there" / run, updates=2)
    monkeypatch.chdir("there")
    assert len(runs.metrics(runs.train(None, "models/tiny", settings, "updates=3"))) == 3
    Path("other.txt").write_text("a\nb\nd")
    with pytest.raises(sayso.UsageError, match=r"rows of env\.kwargs\.prompts"):
        sayso.train(run, "env.kwargs.prompts=other.txt")


def test_what_training_changes_through_another_name_is_no_change(project):
    counting = "log = []\ndef note(into): into.append(1)\ndef pay(env, action): return note(log) or 1"
    project.write("mine", ENVIRONMENT, counting)
    for updates in (1, 1, 2):
        train(updates=updates)
    project.forget()
    assert changes(train(updates=3)) == []


def test_an_object_that_counts_its_calls_finds_its_default_folder_again(project):
    tally = """
    class Tally:
        def __init__(self, start, calls=0):
            self.pay, self.calls = start, calls
        def __call__(self):
            self.calls += 1
            self.pay *= 0.5
            return self.pay
    def pay(env, action): return env.options["tally"]()
    """
    project.write("mine", ENVIRONMENT, tally)
    kind = importlib.import_module("mine").Tally
    tally = kind(1)
    first = train({"env.kwargs.tally": tally}, output=None)
    assert train({"env.kwargs.tally": tally}, output=None, updates=2) == first
    assert train({"env.kwargs.tally": kind(2)}, output=None) != first
    with pytest.raises(sayso.UsageError, match=r"env\.kwargs\.tally"):
        train({"env.kwargs.tally": kind(2)}, output=first, updates=2)


def test_a_changed_algorithm_is_refused(project, gpt2_folder):
    source = "import sayso\ndef make(): return sayso.Algorithm(lambda episodes, _: [{}] * len(episodes))"
    project.write("own", source.format(1.0))
    runs.train("run", gpt2_folder, "algorithm.name=own:make", "updates=1")
    project.write("own", source.format(-1.0))
    with pytest.raises(sayso.UsageError, match=r"code of algorithm\.name"):
        sayso.train("run")


@pytest.mark.parametrize("changed", ["rewards.py", "held_out.txt", "judge"])
def test_rewards_and_held_out_prompts_count(project, gpt2_folder, changed):
    def write(version):
        if version == 0 or changed == "rewards.py":
            project.write("rewards", f"def pay(replies): return [{version}] * len(replies)")
        if version == 0 or changed == "held_out.txt":
            Path("held_out.txt").write_text(f"other {version}")
        if changed == "judge":
            torch.manual_seed(version)
            config = AutoModelForCausalLM.from_pretrained(gpt2_folder).config
            config.pad_token_id = config.eos_token_id
            tiny.save("judge", GPT2ForSequenceClassification(config), tiny.tokenizer())

    reward = "judge" if changed == "judge" else "rewards:pay"
    kwargs = {"prompts": ["a", "b"], "eval_prompts": "held_out.txt", "reward": reward}
    write(0)
    runs.train("run", gpt2_folder, {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "updates": 1})
    sayso.train("run")
    write(1)
    named = {"rewards.py": "code of env.kwargs.reward", "judge": "content of env.kwargs.reward"}
    with pytest.raises(sayso.UsageError, match=named.get(changed, "rows of env.kwargs.eval_prompts")):
        sayso.train("run")


@pytest.mark.parametrize("changed", ["second", "tool"])
def test_each_reward_of_a_list_and_each_tool_counts(project, chat_model, changed):
    def write(**versions):
        values = {"second": 0, "tool": 0} | versions
        source = """
        def first(replies): return [0] * len(replies)
        async def second(completions, **_): return [{second}] * len(completions)
        def tool() -> int:
            "Gives a number."
            return {tool}
        """
        project.write("mine", source.format(**values))

    write()
    mine = importlib.import_module("mine")
    kwargs = {"prompts": ["a", "b"], "reward": ["mine:first", mine.second], "tools": [mine.tool]}
    settings = {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "model.truncate": "left", "updates": 1}
    run = runs.train("run", chat_model, settings, "algorithm.steps=1")
    project.forget()
    sayso.train(run)
    write(**{changed: 1})
    with pytest.raises(sayso.UsageError, match=r"code of env\.kwargs\.(reward\[1\]|tools) changed"):
        sayso.train(run)


@pytest.mark.parametrize("key", ["data.path", "data.eval_path"])
def test_the_pairs_of_a_parquet_file_count(project, gpt2_folder, key):
    def write(name, chosen):
        rows = [{"prompt": f"{name} {n}", "chosen": chosen, "rejected": " no"} for n in range(4)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{name}.parquet")

    files = {name: f"{name}.parquet" for name in ("data.path", "data.eval_path")}
    for name in files:
        write(name, " yes")
    run = runs.train("run", gpt2_folder, files, "algorithm.name=dpo", "data.batch=2", "updates=1")
    assert sayso.evaluate(run)["held_out"] is runs.lines(run, "evaluations.jsonl")[0]["held_out"] is True
    assert sayso.evaluate(run, checkpoint=0)["margin"] == pytest.approx(0, abs=1e-5)
    write(key, " maybe")
    with pytest.raises(sayso.UsageError, match=f"the rows of {key} changed"):
        sayso.train(run)


def change_setting(folder):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"activation_function": "relu"}))


def change_last_weight(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.transformer.h[-1].mlp.c_proj.weight.data[-1, -1] += 1
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("the starting weights", change_last_weight),
        ("the starting weights", lambda folder: tiny.gpt2(tiny.tokenizer(), seed=1).save_pretrained(folder)),
        ("the model's config.json", change_setting),
        ("the tokenizer", lambda folder: tiny.tokenizer(appends_eos=True).save_pretrained(folder)),
        ("the chat template", lambda folder: tiny.tokenizer(chat=True).save_pretrained(folder)),
    ],
)
def test_a_changed_base_model_is_refused_by_every_command(project, gpt2_folder, named, change):
    model = shutil.copytree(gpt2_folder, "model")
    run = runs.train("run", model, "updates=1")
    change(model)
    commands = [
        sayso.train,
        sayso.load,
        sayso.load_agent,
        sayso.evaluate,
        lambda run: sayso.export(run, "out"),
    ]
    for command in [*commands, lambda run: runs.train("next", run)]:
        with pytest.raises(sayso.UsageError, match=f"^{named} changed.*accept_changes=true"):
            command(run)
    sayso.load(run, accept_changes=True)
    sayso.train(run, accept_changes=True)
    assert changes(sayso.train(run, updates=2))[0]["changed"] == [named]
