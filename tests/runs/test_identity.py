"""An old result never passes for a new one, and an unchanged run always resumes."""

import importlib
import json
import shutil
from pathlib import Path

import gymnasium as gym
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
        def __init__(self, pay, calls=0):
            self.pay, self.calls = pay, calls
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
    named = {"rewards.py": "code of env.kwargs.reward", "judge": "model in env.kwargs.reward"}
    with pytest.raises(sayso.UsageError, match=named.get(changed, "rows of env.kwargs.eval_prompts")):
        sayso.train("run")


def change_last_weight(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.transformer.h[-1].mlp.c_proj.weight.data[-1, -1] += 1
    model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("the starting weights", change_last_weight),
        ("the starting weights", lambda folder: tiny.gpt2(tiny.tokenizer(), seed=1).save_pretrained(folder)),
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
