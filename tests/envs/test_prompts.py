import json
import re

import pytest

from sayso import UsageError
from sayso.envs import View, get_prompt
from sayso.envs.prompts import PROMPTS

VIEWS = [View("dark", ("a", "b"), "eat"), View("", ("c",), "eat"), View("{goal}", ("d", "e"), "eat")]
TAKEN = ["a", "c"]


@pytest.mark.parametrize(
    ("template", "history", "expected"),
    [
        ("plain", 1, "Goal: eat\nObservation: {goal}\nAction: "),
        ("plain", 2, "Goal: eat\nObservation: \nAction: c\nObservation: {goal}\nAction: "),
        ("actions", 1, "Goal: eat\nObservation: {goal}\nPossible actions: d, e\nAction: "),
        ("raw", 1, "{goal}"),
        (
            "glam",
            2,
            "Possible action of the agent: d, e \n Goal of the agent: eat \n Observation 0: \n Action 0: c"
            " \n Observation 1: {goal}, \n Action 1: ",
        ),
        (
            "glam-fr",
            1,
            "Actions possibles pour l'agent: d, e \n But de l'agent: eat"
            " \n Observation 0: {goal}, \n Action 0: ",
        ),
        ("{{{goal}}} {observation} [{actions}]>", 1, "{eat} {goal} [d, e]>"),
        ("{observation}>", 2, ">c\n{goal}>"),
        ("To {goal}:\n{history}{index}. {observation}>", 9, "To eat:\n0. dark>a\n1. >c\n2. {goal}>"),
    ],
)
def test_render(template, history, expected):
    assert get_prompt(template, history).render(VIEWS, TAKEN) == expected


@pytest.mark.parametrize(
    ("name", "heading"),
    [
        ("glam-would-like", "I would like the agent to"),
        ("glam-have-to", "You have to"),
        ("glam-fr-would-like", "Je veux que l'agent fasse"),
        ("glam-fr-have-to", "Tu dois faire"),
    ],
)
def test_reworded_goals_keep_their_colon(name, heading):
    assert f" \n {heading}: eat \n Observation 0" in get_prompt(name).opening(VIEWS[0])


@pytest.mark.parametrize("template", [*PROMPTS, "{goal} {actions}\n{history}{observation}:"])
def test_a_whole_history_only_grows(template):
    prompt = get_prompt(template, None)
    text = prompt.opening(VIEWS[0])
    for index, action in enumerate(TAKEN, 1):
        text += action + prompt.next_turn(VIEWS[index], index)
        assert prompt.render(VIEWS[: index + 1], TAKEN[:index]) == text


def test_missing_parts_are_left_out():
    assert get_prompt("actions").opening(View("dark")) == "Observation: dark\nAction: "


def test_a_new_goal_is_stated_again():
    view = View("light", goal="nap", new_goal=True)
    assert get_prompt("plain").next_turn(view, 1) == "\nGoal: nap\nObservation: light\nAction: "
    assert get_prompt("To {goal}. {history}{observation}").next_turn(view, 1) == "\nTo nap. light"


def test_a_chat_message_has_no_cue():
    prompt = get_prompt("actions")
    assert prompt.message(VIEWS[0], first=True) == "Goal: eat\nObservation: dark\nPossible actions: a, b"
    assert prompt.message(VIEWS[0], first=False) == "Observation: dark\nPossible actions: a, b"
    assert get_prompt("raw").message(View("2 + 2 = "), first=True) == "2 + 2 = "


@pytest.mark.parametrize(
    ("template", "history", "message"),
    [
        ("glamm", 1, "no prompt 'glamm'. Did you mean 'glam'"),
        ("{observaton}", 1, "{observaton}. Did you mean 'observation'"),
        ("{goal.upper}", 1, "unknown field {goal.upper}"),
        ("{goal:d}", 1, "unknown field {goal:d}"),
        ("{} {goal}", 1, "unknown field {}"),
        ("{goal", 1, "cannot be read"),
        ("{observation} {history}", 2, "{observation} must come after it"),
        ("plain", 0, "history must be a whole number of at least 1"),
    ],
)
def test_a_bad_prompt_is_named(template, history, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        get_prompt(template, history)


def test_glams_prompts_are_rebuilt_from_their_parts(shared_data):
    reference = json.loads(shared_data("glam_prompts.json").read_text())
    assert len(reference["prompts"]) == 256
    for text in reference["prompts"]:
        goal = re.search("Goal of the agent: (.*) \n", text)[1]
        seen = [each.removesuffix(", ") for each in re.findall(r"Observation \d: (.*)\n", text)]
        views = [View(each, tuple(reference["actions"]), goal) for each in ["too old", *seen]]
        taken = ["drop", *re.findall(r"Action \d: (.*) \n", text)]
        assert get_prompt("glam", 3).render(views, taken) == text
