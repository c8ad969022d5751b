import itertools
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scripted_envs import Counter, Scripted, Unseeded

from sayso import UsageError
from sayso.envs import EnvBatch, Outcome, Reply, View, check, make

REPLY = Reply("hi there", [4, 0], ["hi", " there"], finished=False)


def one_step(action=REPLY, **results):
    batch = EnvBatch("scripted_envs:Scripted", results, [0])
    batch.reset({0: 3})
    return batch.step({0: action})[0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("start", "must return (observation, info)"),
        ((7, {}), "observation must be a string, not 7 (int)"),
        (("a", None), "info must be a dict"),
        (("a", {"actions": []}), "is empty, but the episode goes on"),
        (("a", {"actions": "left"}), "must be a list of strings, not 'left'"),
        (("a", {"actions": {"left"}}), "must be a list of strings"),
        (("a", {"actions": ["left", 2]}), "not 2 (int)"),
        (("a", {"actions": ["left", ""]}), "strings with some text"),
        (("a", {"goal": 3}), 'info["goal"] must be a string'),
        (("a", {"state_id": (1, 2)}), 'info["state_id"] must be a string or an integer'),
    ],
)
def test_a_bad_reset_is_named(result, message):
    with pytest.raises(UsageError, match=r"reset \(seed 3\).*" + re.escape(message)):
        one_step(reset=result)
    with pytest.raises(UsageError, match=re.escape(message)):
        check(Scripted(reset=result))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("a", 0, True, {}), "4 values, as the old gym did"),
        (None, "step must return"),
        (("a", None, True, False, {}), "reward must be a finite number, not None"),
        (("a", float("nan"), True, False, {}), "not nan"),
        (("a", -np.inf, True, False, {}), "not -inf"),
        (("a", "1", True, False, {}), "not '1'"),
        (("a", np.ones(2), True, False, {}), "reward must be a finite number"),
        (("a", 0, "no", False, {}), "terminated must be True or False"),
        (("a", 0, False, False, {"actions": []}), "is empty"),
        (("a", 0, True, False, {"success": 0.7}), 'info["success"] must be True or False'),
        (("a", 0, True, False, {"token_rewards": [1, 2, 3]}), "3 numbers for a reply of"),
    ],
)
def test_a_bad_step_is_named(result, message):
    with pytest.raises(UsageError, match=r"step \(seed 3\).*" + re.escape(message)):
        one_step(step=result)
    with pytest.raises(UsageError, match=re.escape(message)):
        check(Scripted(step=result))


def test_a_chosen_action_has_no_token_rewards():
    with pytest.raises(UsageError, match="only a written action has tokens"):
        one_step("left", step=("a", 1, True, False, {"token_rewards": [1]}))


@pytest.mark.parametrize("reward", [2, 2.0, np.float16(2), np.int64(2), np.array(2.0), np.array([2.0])])
def test_numpy_values_become_plain_ones(reward):
    info = {"actions": np.array(["x"]), "success": np.True_, "token_rewards": np.array([0.5, 1.5]), "own": 1}
    outcome = one_step(step=(np.str_("a"), reward, np.False_, 1, info))
    assert outcome == Outcome(View("a", ("x",), None, {"own": 1}), 2.0, False, True, True, (0.5, 1.5))
    assert [type(each) for each in (outcome.reward, outcome.success, outcome.truncated)] == [
        float,
        bool,
        bool,
    ]


def test_an_end_on_the_last_allowed_step_is_no_cut_and_needs_no_actions():
    outcome = one_step(step=("a", 0, True, True, {"actions": []}))
    assert (outcome.terminated, outcome.truncated, outcome.view.actions) == (True, False, None)


@pytest.mark.parametrize(("info", "goal", "new"), [({}, "eat", False), ({"goal": "nap"}, "nap", True)])
def test_a_goal_holds_until_another_is_given(info, goal, new):
    view = one_step(reset=("a", {"goal": "eat"}), step=("b", 0, False, False, info)).view
    assert (view.goal, view.new_goal) == (goal, new)


def test_a_reply_is_text_that_keeps_its_tokens_when_pickled():
    copy = pickle.loads(pickle.dumps(REPLY))
    assert (copy, copy.tokens, copy.pieces, copy.finished) == ("hi there", (4, 0), ("hi", " there"), False)


@pytest.mark.parametrize(
    ("id", "kwargs", "observation"),
    [
        ("scripted_envs:Counter", {"stride": 2}, "12"),
        ("scripted_envs:ToyCounter-v0", None, "15"),
        ("ToyCounter-v0", {"stride": 3}, "13"),
        ("scripted_envs:Scripted", None, "end"),
    ],
)
def test_make_takes_ids_and_callables(id, kwargs, observation):
    env = make(id, kwargs)
    env.reset(seed=10)
    assert isinstance(env, gym.Env)
    assert env.step("up")[0] == observation


@pytest.mark.parametrize(
    ("id", "kwargs", "message"),
    [
        ("BabyAI-GoToRedBal-v0", {}, "'BabyAI-GoToRedBal-v0'. Did you mean 'BabyAI-GoToRedBall-v0'"),
        ("absent_module:Env", {}, "No module named 'absent_module'"),
        ("absent_module:Env-v0", {}, "No module named 'absent_module'"),
        ("scripted_envs:Absent", {}, "'Absent'"),
        ("os:getcwd", {}, "has no reset method"),
        (
            "scripted_envs:Counter",
            {"strid": 1},
            "'strid', which this environment does not take. Did you mean 'stride'",
        ),
        ("BabyAI-GoToLocal-v0", {"langauge": "fr"}, "Did you mean 'language'"),
        ("BabyAI-GoToLocal-v0", {"language": "de"}, "language must be one of 'en', 'fr', not 'de'"),
        ("BabyAI-GoToLocal-v0", {"num_dists": "many"}, "num_dists must be a whole number"),
        ("BabyAI-GoToLocal-v0", {"actions": ["a", "a"]}, "names that all differ"),
        ("BabyAI-GoToFrench-v0", {"actions": "synonyms"}, "only in English"),
        ("BabyAI-MixedTrainLocal-v0", {"tasks": ["fly"]}, "not 'fly'"),
        ("sayso/NamedDoor-v0", {"doors": 9}, "doors must be a whole number from 2 to 4"),
    ],
)
def test_make_names_the_mistake(id, kwargs, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        make(id, kwargs)


def test_check_warns_of_what_spoils_a_run():
    assert check(Counter()) == []
    assert "same seed and actions gave different episodes" in check(Unseeded())[0]
    assert "lists an action twice" in check(Scripted(reset=("a", {"actions": ["x", "x"]})))[0]


def test_check_wants_every_state_named_and_alike_for_one_seed():
    class Named:
        def __init__(self, names):
            self.names = names

        def reset(self, seed=None):
            self.steps = 0
            return "a", {"state_id": 0}

        def step(self, action):
            self.steps += 1
            return "a", 0.0, self.steps == 3, False, {"state_id": self.names(self.steps)}

    assert check(Named(lambda step: step if step < 3 else None)) == []
    assert "only some steps give" in check(Named(lambda _: None))[0]
    counter = itertools.count()
    assert "gave different episodes" in check(Named(lambda _: next(counter)))[0]


def test_check_names_a_class_and_a_reset_without_a_seed():
    class Old(Scripted):
        def reset(self):
            return "a", {}

    with pytest.raises(UsageError, match="not its class"):
        check(Counter)
    with pytest.raises(UsageError, match="unexpected keyword argument 'seed'"):
        check(Old())


def test_the_example_follows_the_contract(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "own_environment.py", run_name="__main__")
    assert capsys.readouterr().out == "Corridor follows the contract.\n"


@pytest.mark.slow
def test_levels_run_silently_and_without_torch():
    script = """
import sys, gymnasium, sayso
assert callable(sayso.envs.babyai.describe)
for seed in range(10):
    gymnasium.make("BabyAI-MixedTestLocal-v0").reset(seed=seed)
    sayso.envs.make("BabyAI-PutNextLocal-v0").reset(seed=seed)
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
