import json
import random

import gymnasium as gym
import numpy as np
import pytest
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Goal, Key, Wall

from sayso import UsageError
from sayso.envs import babyai, make

THINGS = {"key": Key, "ball": Ball, "box": Box}


def scene(**options):
    """The agent faces north with a red key. Turning right and left leaves it as it was."""
    env = make("BabyAI-GoToLocal-v0", options)
    names = env.reset(seed=0)[1]["actions"]
    level = env.unwrapped
    level.grid = Grid(8, 8)
    level.grid.wall_rect(0, 0, 8, 8)
    level.grid.set(2, 4, Door("green", is_open=True))
    level.grid.set(4, 6, Box("grey"))
    level.agent_pos, level.agent_dir, level.carrying = (2, 6), 3, Key("red")
    level.mission = "go to the red ball"
    level.instrs.desc.obj_poss = []
    env.step(names[1])
    observation, _, _, _, info = env.step(names[0])
    assert observation == ", ".join(info["descriptions"])
    return env, [info["goal"], *info["descriptions"]]


def test_the_reference_states_are_described_exactly(shared_data):
    env = make("BabyAI-GoToLocal-v0")
    level = env.unwrapped
    states = [json.loads(line) for line in shared_data("babyai_states.jsonl").read_bytes().splitlines()]
    assert len(states) == 300
    for state in states:
        level.grid, _ = Grid.decode(np.array(state["grid"], dtype=np.uint8))
        level.agent_pos, level.agent_dir = tuple(state["agent_pos"]), state["agent_dir"]
        level.carrying = state["carrying"] and THINGS[state["carrying"][0]](state["carrying"][1])
        assert babyai.describe(env) == state["descriptions"]
        assert babyai.describe(level, language="fr") == state["descriptions_fr"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            "go to the red ball|You carry a red key|You see a wall 2 steps left|"
            "You see a open green door 2 steps forward|You see a grey box 2 steps right",
        ),
        (
            {"wording": "corrected", "words": "unseen-nouns"},
            "go to the red table|You carry a red chair|You see a wall 2 steps left|"
            "You see an open green door 2 steps forward|You see a grey car 2 steps right",
        ),
        (
            {"words": "unseen-adjectives"},
            "go to the vermilion ball|You carry a vermilion key|You see a wall 2 steps left|"
            "You see a open jade door 2 steps forward|You see a silver box 2 steps right",
        ),
        (
            {"words": "invented"},
            "go to the faze xolo|You carry a faze dax|You see a wall 2 steps left|"
            "You see a open jatu door 2 steps forward|You see a sil afze 2 steps right",
        ),
        (
            {"language": "fr"},
            "aller à une balle rouge|Tu portes une key red|Tu vois un mur à 2 pas à gauche|"
            "Tu vois une porte verte ouverte 2 pas devant|Tu vois une boîte grise 2 pas à droite",
        ),
        (
            {"language": "fr", "words": "unseen"},
            "aller à une table vermilion|Tu portes une key red|Tu vois un mur à 2 pas à gauche|"
            "Tu vois une porte jade oujade 2 pas devant|Tu vois une voiture argente 2 pas à droite",
        ),
        (
            {"language": "fr", "words": "unseen", "wording": "corrected"},
            "aller à la table vermilion|Tu portes une chaise vermilion|Tu vois un mur à 2 pas à gauche|"
            "Tu vois une porte jade ouverte 2 pas devant|Tu vois une voiture argent 2 pas à droite",
        ),
    ],
)
def test_wording(options, expected):
    assert scene(**options)[1] == expected.split("|")


def test_walls_hide_things_and_corrected_french_has_genders():
    env, _ = scene()
    env.unwrapped.grid.set(1, 6, Goal())
    env.unwrapped.grid.horz_wall(0, 5, obj_type=Wall)
    assert babyai.describe(env, "fr", "corrected")[1:] == [
        "Tu vois un mur à 1 pas devant",
        "Tu vois un but vert 1 pas à gauche",
        "Tu vois une boîte grise 2 pas à droite",
    ]


def test_snapshot():
    wall, empty = "##" * 8, "##............##"
    rows = [wall, empty, empty, empty, "##..Og........##", empty, "##......xe....##", wall]
    assert scene()[0].snapshot() == f"grid1 {'/'.join(rows)} 2,6,3 kr"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "turn left,turn right,go forward,pick up,drop,toggle"),
        ({"actions": 3, "language": "fr"}, "tourner à gauche,tourner à droite,aller tout droit"),
        ({"actions": 9}, "turn left,turn right,go forward,pick up,drop,toggle,sleep,do nothing,think"),
        ({"actions": "synonyms"}, "rotate left,rotate right,move ahead,take,release,switch"),
        ({"actions": "second-synonyms"}, "shift left,shift right,go ahead,take,release,turn"),
        ({"actions": ["go forward", "turn left"]}, "go forward,turn left"),
    ],
)
def test_an_actions_position_decides_its_effect(options, names):
    text, stock = make("BabyAI-PickupLoc-v0", options | {"symbolic": True}), gym.make("BabyAI-PickupLoc-v0")
    names = names.split(",")
    assert text.reset(seed=5)[1]["actions"] == names
    stock.reset(seed=5)
    for position in random.Random(0).choices(range(len(names)), k=64):
        _, *told, info = text.step(names[position])
        observation, *expected, _ = stock.step(min(position, 6))
        assert told == expected
        assert all(np.array_equal(info[key], observation[key]) for key in ("image", "direction", "mission"))
    assert told[2], "the episode reaches its time limit"
    with pytest.raises(UsageError, match="not 'jump'"):
        text.step("jump")


def test_the_image_is_given_only_on_request():
    assert "image" not in make("BabyAI-GoToLocal-v0").reset(seed=0)[1]
