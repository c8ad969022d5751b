import collections
import dataclasses
import functools
import json

import pytest
import runs

import sayso
from sayso.commands.train import training_config
from sayso.config.loading import RECIPES, recorded, to_yaml
from sayso.config.sharing import shareable

SECRET = "made-up-7531"


@dataclasses.dataclass
class Judge:
    password: str

    def __call__(self, replies):
        return [0.0] * len(replies)


def closure(word):
    return lambda: word


@pytest.mark.parametrize(
    "value",
    [
        Judge(SECRET),
        Judge(SECRET).__call__,
        functools.partial(closure, word=SECRET),
        closure(SECRET),
        {SECRET},
        collections.namedtuple("Login", "password")(SECRET),
        f"<python mine:Judge(password='{SECRET}')>",
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("section", ["env", "algorithm"])
def test_an_object_is_recorded_without_its_values(section, value):
    text = to_yaml(training_config("quickstart", [{f"{section}.kwargs.judge": [value]}]))
    assert "sha256=" in text
    assert SECRET not in text
    with pytest.raises(sayso.UsageError) as raised:
        training_config("quickstart", [{"seed": value}])
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"env.kwargs.colour": SECRET},
        {"env.id": "toy_envs:Echo", "env.kwargs.words": ["red", SECRET]},
        {"env.id": "toy_envs:Echo", "env.kwargs.pin": 7531},
        {"env.id": "toy_envs:Echo", "env.kwargs.number": 12347531},
        {"env.id": "sayso/Prompts-v0", "env.kwargs.prompts": f"/home/{SECRET}/rows.csv"},
        {"env.id": "toy_envs:Echo", "env.kwargs.users": {SECRET: 1}},
        {"env.id": "sayso/Prompts-v0", "env.kwargs.prompts": [SECRET]},
        {"env.id": "sayso/Prompts-v0", "env.kwargs.reward": f"https://me:{SECRET}@localhost/judge"},
        {"algorithm.kwargs.anything": SECRET},
        {"data.path": f"https://localhost/rows.csv?token={SECRET}"},
        {"model.name": f"/home/{SECRET}/model", "output": f"/home/{SECRET}/run"},
    ],
)
def test_only_what_is_known_to_be_harmless_is_shared(settings):
    assert "7531" not in json.dumps(shareable(recorded(training_config("quickstart", [settings]))))


def test_sizes_and_rates_are_shared():
    env = {"id": "mine:Env", "kwargs": {"size": 1024, "max_tokens": 1234, "rate": 0.12345, "limit": 2**20}}
    assert shareable({"env": env}) == {"env": env}


def test_data_is_shared_by_its_name():
    tree = {"data": {"path": "org/pairs:main@train", "eval_path": "sayso:sums", "columns": {"prompt": "q"}}}
    tree["prompt"] = {"chat_kwargs": {"identity": "You are kind, and brief."}}
    assert shareable(tree) == tree


def test_an_old_runs_objects_are_shared_by_name():
    stored = {
        "env": {"id": "mine:Env", "kwargs": {"a": f"<python m:J(key='{SECRET}')>", "b": "<python m:f>"}}
    }
    assert shareable(stored)["env"]["kwargs"] == {"a": "<python m:J(...)>", "b": "<python m:f>"}


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_a_built_in_recipe_is_shared_whole_but_for_its_prompts(recipe):
    tree = recorded(training_config(recipe, ["output=run"]))
    shared = shareable(tree)
    for each in (tree, shared):
        each["env"]["kwargs"].pop("prompts", None)
    assert shared == tree


@pytest.mark.slow
def test_an_export_evaluates_as_its_run_or_names_the_key_to_give_again(gpt2_folder, tmp_path, monkeypatch):
    level = {"env.id": "BabyAI-GoToLocal-v0", "env.kwargs": {"actions": "synonyms", "max_steps": 2}}
    own = {"env.id": "toy_envs:Echo", "env.kwargs": {"turns": 2, "words": ["red", SECRET]}}
    rows = {"id": "sayso/Prompts-v0", "kwargs": {"prompts": ["a", SECRET], "reward": "toy_envs:says_good"}}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, settings in [("level", level), ("rows", {"env": rows}), ("own", own)]:
        run = runs.train(tmp_path / name, gpt2_folder, settings, "updates=0")
        export = sayso.export(run, tmp_path / f"{name}-export")
        assert not any(SECRET.encode() in content for content in runs.contents(export).values())
        found = sayso.evaluate(export, episodes=2)
        assert found.items() <= sayso.evaluate(run, episodes=2).items()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a stranger's"))
    assert sayso.evaluate(export, {"env.kwargs.words": ["red", SECRET]}, episodes=2) == found
    with pytest.raises(sayso.UsageError, match=r"env\.kwargs\.words was left out"):
        sayso.evaluate(export)
    with pytest.raises(sayso.UsageError, match=r"\(env\.kwargs\.words differs\)"):
        runs.train(
            runs.train(run, gpt2_folder, own, "updates=1"), gpt2_folder, own, "env.kwargs.words=[blue]"
        )
