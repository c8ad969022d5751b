import random
import re
from collections import Counter

import gymnasium as gym
import pytest
from minigrid.core.world_object import Ball
from minigrid.envs.babyai.goto import GoToObj

from sayso import UsageError
from sayso.envs import babyai, make

MIXED = "BabyAI-MixedTrainLocal-v0"
HELD_OUT = {"yellow box", "red key", "green ball", "red door", "grey door"}
THING = r"(?:a|the) \w+ (?:key|ball|box)"
THEN, AFTER = f"pick up {THING}, then go to {THING}", f"go to {THING} after you pick up {THING}"


def pairs(goal):
    return re.findall(r"(?:red|green|blue|purple|yellow|grey) \w+", goal)


def objects(env):
    return sum(cell is not None and cell.type in ("key", "ball", "box") for cell in env.unwrapped.grid.grid)


def play(env, seed, choose):
    observation, info = env.reset(seed=seed)
    seen = [info["goal"], observation]
    while True:
        observation, reward, terminated, truncated, info = env.step(choose(info["actions"]))
        seen.append(observation)
        if terminated or truncated:
            return seen, reward, info["success"]


def test_every_level_starts_silently(capsys):
    levels = [id for id in gym.registry if id.startswith("BabyAI-")]
    assert len(levels) > 100
    for level in levels:
        env = make(level)
        _, info = env.reset(seed=0)
        assert info["goal"]
        assert isinstance(env.step(info["actions"][0])[0], str)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("name", "kwargs", "forms", "count", "width", "limit"),
    [
        ("MixedTrainLocal", {"tasks": "goto"}, [f"go to {THING}"], 9, 8, 64),
        ("MixedTrainLocal", {"tasks": "pickup", "num_dists": 4}, [f"pick up {THING}"], 4, 8, 64),
        ("MixedTrainLocal", {"tasks": "putnext"}, [f"put {THING} next to {THING}"], 10, 8, 128),
        ("MixedTrainLocal", {"tasks": "unlock"}, ["open the door", r"open the \w+ door"], 9, 15, 128),
        ("MixedTestLocal", {"tasks": "unlock"}, ["open the red door", "open the grey door"], 9, 15, 128),
        ("PickUpSeqGoToLocal", {}, [THEN, AFTER], 10, 8, 128),
        ("PickUpThenGoToLocal", {}, [THEN], 10, 8, 128),
        ("GoToAfterPickUpLocal", {}, [AFTER], 10, 8, 128),
        (
            "PickUpSeqPickUpLocal",
            {},
            [each.replace("go to", "pick up") for each in (THEN, AFTER)],
            10,
            8,
            128,
        ),
        ("GoToLocalS8N16", {}, [f"go to {THING}"], 16, 8, 64),
        ("GoToFrench", {}, [r"aller à la \w+ \w+", r"aller à une \w+ \w+"], 8, 8, 64),
    ],
)
def test_levels_have_their_missions_and_sizes(name, kwargs, forms, count, width, limit):
    env = make(f"BabyAI-{name}-v0", kwargs)
    met = set()
    for seed in range(3 if count == 16 else 12):  # Sixteen objects take many redraws.
        goal = env.reset(seed=seed)[1]["goal"]
        [form] = [form for form in forms if re.fullmatch(form, goal)]
        met.add(form)
        assert (objects(env), env.unwrapped.grid.width, env.unwrapped.max_steps) == (count, width, limit)
    assert met == set(forms)


@pytest.mark.slow
def test_training_missions_name_no_held_out_pair_and_share_the_tasks_evenly():
    env = make(MIXED)
    infos = [env.reset(seed=seed)[1] for seed in range(1000)]
    named = {pair for info in infos for pair in pairs(info["goal"])}
    assert len(named) == 24 - 5
    assert not named & HELD_OUT
    shares = Counter(info["task"] for info in infos)
    assert all(160 < shares[task] < 240 for task in ("goto", "pickup", "putnext", "sequence", "unlock"))


@pytest.mark.slow
def test_test_missions_name_only_held_out_pairs_though_most_layouts_are_rejected():
    env = make("BabyAI-MixedTestLocal-v0")
    infos = [env.reset(seed=seed)[1] for seed in range(100)]
    assert {pair for info in infos for pair in pairs(info["goal"])} == HELD_OUT
    assert Counter(info["task"] for info in infos)["putnext"] >= 10


def test_plain_gymnasium_gives_minigrids_observation_with_descriptions():
    env = gym.make("BabyAI-GoToFrench-v0")
    for observation, *_, info in (env.reset(seed=0), env.step(0)):
        assert observation["mission"].startswith("go to")
        assert info["descriptions"][0].startswith("Tu vois")


@pytest.mark.parametrize("level", [MIXED, "BabyAI-MiniBossLevel-v0"])
def test_an_episode_depends_on_its_seed_and_actions_alone(level):
    used = make(level, {"max_steps": 20})
    for seed in range(10):
        fresh = make(level, {"max_steps": 20})
        assert play(used, seed, random.Random(seed).choice) == play(fresh, seed, random.Random(seed).choice)


@pytest.mark.parametrize("task", babyai.TASKS)
def test_the_bot_solves_each_task_for_minigrids_reward(task):
    env = make(MIXED, {"tasks": task})
    for seed in range(10):
        seen, reward, success = play(env, seed, lambda _: env.expert_action())
        assert success
        assert reward == pytest.approx(
            1 - 0.9 * (len(seen) - 2) / (64 if task in ("goto", "pickup") else 128)
        )


def test_the_bot_takes_over_from_another_player():
    env = make("BabyAI-GoToRedBall-v0")
    detour = iter(["turn left", "go forward", "turn left", "go forward"])
    assert play(env, 0, lambda _: next(detour, env.expert_action()))[2]


def test_the_bot_answers_where_minigrids_planner_never_returns():
    env = make("BabyAI-UnlockToUnlock-v0", {"max_steps": 40})
    seen, _, success = play(env, 4, lambda _: env.expert_action())
    assert (len(seen) - 2, success) == (40, False)


def test_the_bot_says_when_it_lacks_an_action():
    env = make(MIXED, {"tasks": "pickup", "actions": 3})
    with pytest.raises(UsageError, match="the bot needs 'pickup'"):
        play(env, 0, lambda _: env.expert_action())


@pytest.mark.slow
def test_random_play_succeeds_as_often_as_on_the_original():
    env, choose = make("BabyAI-GoToLocal-v0"), random.Random(0).choice
    successes = sum(play(env, seed, choose)[2] for seed in range(200))
    assert abs(successes / 200 - 0.298) < 3 * (0.298 * 0.702 / 200) ** 0.5


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(babyai.guards, "_DRAWS_TO_REDRAW", 500)
    monkeypatch.setattr(babyai.guards, "_DRAWS_TO_GIVE_UP", 50_000)


@pytest.mark.usefixtures("little_patience")
def test_options_that_no_layout_fits_are_refused():
    with pytest.raises(UsageError, match="no layout fits"):
        make("BabyAI-GoToLocal-v0", {"num_dists": 40}).reset(seed=0)


@pytest.mark.usefixtures("little_patience")
def test_many_rejected_layouts_leave_minigrids_own_choice():
    ours, stock = (
        make("BabyAI-GoToLocal-v0", {"num_dists": 12}),
        gym.make("BabyAI-GoToLocal-v0", num_dists=12),
    )
    for seed in range(10):
        ours.reset(seed=seed)
        stock.reset(seed=seed)
        assert ours.unwrapped.grid == stock.unwrapped.grid


@pytest.mark.usefixtures("little_patience")
def test_a_layout_where_the_agent_always_faces_an_object_is_drawn_again():
    class Crowded(GoToObj):
        layouts = 0

        def gen_mission(self):
            self.layouts += 1
            if self.layouts == 1:
                for x, y in {(x, y) for x in (1, 2, 3) for y in (1, 2, 3)} - {(2, 2)}:
                    self.grid.set(x, y, Ball("red"))
            super().gen_mission()

    level = Crowded(room_size=5)
    babyai.BabyAIText(level).reset(seed=0)
    assert level.layouts >= 2
