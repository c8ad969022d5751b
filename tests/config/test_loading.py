import re
from enum import Enum
from functools import partial
from pathlib import Path

import pytest

from sayso import UsageError
from sayso.commands.train import training_config
from sayso.config.loading import RECIPES, apply, to_yaml
from sayso.config.objects import record, revived
from sayso.config.schema import known_keys


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
def test_a_recorded_config_reads_back_the_same(recipe, tmp_path):
    config = training_config(recipe)
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert training_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=1", "unknown key sed (did you mean seed?)"),
        ("optimiser.lr=1", "unknown key optimiser.lr (did you mean optimizer.lr?)"),
        ("lr=1", "did you mean optimizer.lr?"),
        ("model.lora.rnk=2", "unknown key model.lora.rnk"),
        ("algorithm.ilql.tau=2", "unknown key algorithm.ilql.tau"),
        ("updates=many", "updates='many': expected a valid integer"),
        ("updates=true", "updates=True"),
        ("updates=-1", "updates=-1"),
        ("optimizer.lr=.nan", "optimizer.lr=nan"),
        ("model=gpt2", "model.KEY=VALUE"),
        ("prompt.history=0", "prompt.history=0"),
        ("distributed.offload=true", "distributed.shard"),
        ("algorithm.kl_target=6", "algorithm.kl"),
        ("data.min_return=1", "data.path"),
        ("seed", "key=value"),
        ("env.kwargs.text={goal} {observation", "quotes"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        training_config("quickstart", [override])


@pytest.mark.parametrize(
    "text", ["", "- 1\n", "just words\n", "seed: [1\n", "seed: 1\nseed: 2\n", "format: 2\n"]
)
def test_a_file_without_usable_settings_is_named(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UsageError, match=r"mine\.yaml|just words"):
        training_config(tmp_path / "mine.yaml")


def test_strings_dotted_keys_and_nested_dicts_mean_the_same():
    ways = ["optimizer.lr=3e-4", {"optimizer.lr": 3e-4}, {"optimizer": {"lr": 3e-4}}]
    configs = [training_config("quickstart", [way]) for way in ways]
    assert configs[0] == configs[1] == configs[2]
    assert (configs[0].optimizer.lr, configs[0].optimizer.head_lr) == (3e-4, 1e-3)


def test_the_default_folder_follows_the_settings_that_define_a_run():
    def folder(*overrides):
        return training_config("quickstart", overrides).output

    assert folder() == folder("updates=99", "workers=2", "checkpoint.every=1", "optimizer.lr=0.0001")
    assert len({folder(), folder("seed=1"), folder("optimizer.lr=1e-5"), folder("env.kwargs.size=3")}) == 4


def test_another_environment_does_not_get_the_recipes_arguments():
    config = training_config("sentiment", ["env.id=toy_envs:Echo", "env.kwargs.size=3"])
    assert (config.env.kwargs, config.prompt.template) == ({"size": 3}, "plain")
    assert "prompts" in training_config("sentiment", ["env.kwargs.reward=mine:reward"]).env.kwargs


def test_text_that_looks_like_an_interpolation_stays_text(tmp_path):
    texts = ["${oc.env:HOME}", "costs ${", "???", "1e3", "no"]
    config = training_config("sentiment", [{"env.kwargs.prompts": texts}])
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert training_config(tmp_path / "config.yaml").env.kwargs["prompts"] == texts


def test_quickstart_stops_by_6144_steps():
    config = training_config("quickstart")
    assert config.updates * config.env.count * config.algorithm.steps <= 6144


def test_another_algorithm_does_not_get_the_recipes_arguments(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("algorithm: {kwargs: {high: 0.3}}")
    assert training_config(recipe, ["algorithm.name=ppo"]).algorithm.kwargs == {"high": 0.3}
    assert training_config(recipe, ["algorithm.name=grpo", "algorithm.kwargs.low=1"]).algorithm.kwargs == {
        "low": 1
    }


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in known_keys() if f"`{key}`" not in page] == []


def test_a_run_folder_as_a_recipe_goes_on_where_it_now_is(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(training_config("quickstart", ["output=elsewhere"])))
    assert training_config(tmp_path / "config.yaml", []).output == "elsewhere"
    (tmp_path / "checkpoints" / "update-000000").mkdir(parents=True)
    assert training_config(tmp_path, []).output == str(tmp_path)
    assert training_config(tmp_path, ["output=~/other"]).output == str(Path.home() / "other")


def test_keys_that_are_numbers_stay_numbers(tmp_path):
    kwargs = {"pay": {0: 1.5, "1": [{2: None, "a": 3}]}}
    (tmp_path / "config.yaml").write_text(to_yaml(training_config("quickstart", [{"env.kwargs": kwargs}])))
    assert training_config(tmp_path / "config.yaml").env.kwargs == kwargs


@pytest.mark.parametrize("text", ["You are agent #1", "010", "12:30", "{goal}: {observation} ", "no"])
def test_text_on_the_command_line_is_taken_as_typed(text):
    for typed in (text, f'"{text}"'):
        config = training_config("quickstart", [f"prompt.system={typed}", f"output={typed}"])
        assert config.prompt.system == config.output == text


def test_paths_are_recorded_whole_and_name_the_same_folder_after_a_move(tmp_path, monkeypatch):
    folders = set()
    for home in (tmp_path / "here", tmp_path / "there"):
        (home / "model").mkdir(parents=True)
        (home / "p.txt").touch()
        monkeypatch.chdir(home)
        monkeypatch.setenv("HOME", str(home))
        config = training_config(
            "sentiment", ["env.kwargs.prompts=p.txt", "data.path=p.txt", "model.name=~/model"]
        )
        assert config.env.kwargs["prompts"] == config.data.path == str(home / "p.txt")
        assert config.model.name == str(home / "model")
        folders.add(config.output)
    assert len(folders) == 1


def pays(replies, weight=1):
    return [weight] * len(replies)


class Pays:
    def __init__(self, weight):
        self.weight, self.calls = weight, 0


@pytest.mark.parametrize(
    "make",
    [
        lambda w: partial(pays, weight=w),
        lambda w: lambda replies: pays(replies, w),
        Pays,
        lambda w: {w, "a"},
        Enum("Pay", {"HIGH": 1, "LOW": -5}),
    ],
)
def test_objects_that_differ_make_different_runs_and_are_asked_for_again(make):
    first, same, other = (training_config("quickstart", [{"env.kwargs.pay": make(w)}]) for w in (1, 1, -5))
    assert first.output == same.output != other.output
    with pytest.raises(UsageError, match=r"env\.kwargs\.pay was the Python object"):
        revived(record(first.env.kwargs), "env.kwargs")


def test_a_recorded_function_comes_back_as_itself():
    assert revived(record({"nested": {"pay": [pays]}}), "env.kwargs") == {"nested": {"pay": [pays]}}


def test_a_tuple_serves_for_the_betas():
    assert training_config("quickstart", [{"optimizer.betas": (0.5, 0.6)}]).optimizer.betas == [0.5, 0.6]


def test_a_dotted_key_may_stand_inside_a_section_and_kwargs_keep_their_dots():
    config = apply({}, [{"algorithm": {"replay.draws": 8}, "env": {"kwargs": {"a.b": 1}}}])
    assert (config.algorithm.replay.draws, config.env.kwargs) == (8, {"a.b": 1})
