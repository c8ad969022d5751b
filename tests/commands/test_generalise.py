import json

import pytest
from typer.testing import CliRunner

import sayso
from sayso.cli import app
from sayso.commands import generalise
from sayso.commands.train import training_config
from sayso.config.schema import PromptConfig
from sayso.envs.contract import View
from sayso.policies.language import LanguagePolicy
from sayso.policies.renderer import filter_observation

SEEN = (
    "You see a wall 1 step left, You see a red key 2 steps right and 1 step forward, "
    "You see a red ball 3 steps left"
)


def test_the_bot_passes_every_test():
    found = generalise.measure("bot", [], [], 2, False, "last")
    assert len(found) == 14
    assert all(each["success"] == 1 for each in found.values())


def test_the_table_shows_each_task_of_the_json():
    command = ["generalise", "bot", "--episodes", "4", "--test", "no-change", "--test", "french"]
    found = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    head, mixed, french, _ = CliRunner().invoke(app, command).stdout.splitlines()
    assert head.split() == ["test", "all", *found["no-change"]["tasks"], "paper"]
    # Wilson's lower bound for 4 of 4 is 4 / (4 + 1.96²).
    assert mixed.split()[:3] == ["no-change", "1.00", "(0.51-1.00)"]
    assert french.endswith("0.01")


def test_one_model_reads_each_tests_own_prompt(t5_folder, monkeypatch):
    read, decide = [], LanguagePolicy.act

    def watched(agent, situations, greedy):
        decisions = decide(agent, situations, greedy)
        read.append((agent.lm, decisions[0].prompt))
        return decisions

    monkeypatch.setattr(LanguagePolicy, "act", watched)
    expected = {
        "no-change": "drop, toggle \n Goal of the agent: ",
        "have-to": " \n You have to: ",
        "synonyms": "agent: rotate left, rotate right, ",
        "french": "basculer \n But de l'agent: aller à ",
    }
    settings = ["prompt.template=glam", "env.max_steps=1", "model.precision=float32"]
    generalise.measure(t5_folder, settings, list(expected), 1, False, "last")
    assert len({id(lm) for lm, _ in read}) == 1
    assert all(part in prompt for part, (_, prompt) in zip(expected.values(), read, strict=True))


def test_a_prompt_that_starts_with_its_goal_is_reworded():
    planned = generalise.plan(training_config("mixed", []), [])
    assert planned.keys() == generalise.TESTS.keys()
    assert planned["have-to"].prompt.template == "You have to {goal}: {observation}"
    assert planned["french"].prompt.template == "{goal}: {observation}"


def test_another_prompt_of_ones_own_cannot_be_reworded():
    config = training_config("drrn", [{"prompt.template": "{observation} {goal}"}])
    assert set(generalise.TESTS) - set(generalise.plan(config, [])) == {
        "would-like",
        "have-to",
        "french",
    }
    with pytest.raises(sayso.UsageError, match="rewords the prompt"):
        generalise.plan(config, ["french"])
    with pytest.raises(sayso.UsageError, match="no-change"):
        generalise.plan(config, ["german"])


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({}, SEEN),
        (
            {"omit": ["You see", "a", "step", "steps", "and"]},
            "wall 1 left, red key 2 right 1 forward, red ball 3 left",
        ),
        (
            {"omit": ["You see a"], "goal_first": True},
            "red ball 3 steps left, red key 2 steps right and 1 step forward, wall 1 step left",
        ),
    ],
)
def test_abridging(settings, shown):
    view = filter_observation(View(SEEN, goal="go to a red ball"), PromptConfig(**settings))
    assert (view.observation, view.goal) == (shown, "go to a red ball")


@pytest.mark.parametrize("kind", ["language", "drrn"])
def test_agents_read_the_abridged_history(gpt2_folder, kind):
    policy = {"policy.kind": kind, "model.precision": "float32"}
    agent = sayso.load_agent(
        gpt2_folder, policy, {"prompt": {"omit": ["You see"], "goal_first": True, "history": 2}}
    )
    for seen in ("You see mud", "You see a key", "You see a wall, You see the ball"):
        agent.act(seen, ["go"], goal="find ball")
    assert (
        agent.last.prompt
        == "Goal: find ball\nObservation: a key\nAction: go\nObservation: the ball, a wall\nAction: "
    )
