import importlib
import pickle
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from sayso import UsageError
from sayso.compat import lamorel
from sayso.compat.lamorel.stand_ins.babyai.bot import Bot
from sayso.compat.lamorel.stand_ins.babyai.paral_env_simple import ParallelEnv
from sayso.compat.lamorel.stand_ins.babyai.rl.utils import DictList
from sayso.compat.lamorel.stand_ins.babyai.utils import synthesize
from sayso.compat.lamorel.stand_ins.distutils.dir_util import copy_tree


@pytest.fixture
def gym(monkeypatch):
    monkeypatch.syspath_prepend(Path(lamorel.__file__).with_name("stand_ins"))
    importlib.import_module("babyai_text")
    yield sys.modules["gym"]
    del sys.modules["gym"], sys.modules["babyai_text"]


def test_levels_step_as_minigrids_do_and_restart(gym):
    name = "BabyAI-GoToRedBallNoDists-v0"
    level, twin = gym.make(name), gymnasium.make(name)
    level.seed(5)
    envs = ParallelEnv([level])
    (observation,), (info,) = envs.reset()
    assert (len(envs), observation["mission"]) == (1, twin.reset(seed=5)[0]["mission"])
    assert info["descriptions"][0].startswith("You see a")
    outcomes = set()
    for action in np.random.default_rng(0).integers(9, size=(400, 1)):
        observations, rewards, dones, _ = envs.step(action)
        expected, reward, won, late, _ = twin.step(min(action[0], 6))
        if won or late:
            expected, _ = twin.reset()
            outcomes.add(reward > 0)
        assert (rewards.tolist(), dones.tolist()) == ([reward], [won or late])
        assert np.array_equal(observations[0]["image"], expected["image"])
    assert outcomes == {True, False}
    with pytest.raises(UsageError, match="install gym"):
        gym.make("CartPole-v1")
    assert gym.Env is gymnasium.Env


def test_the_bot_solves_levels_that_a_parallel_env_holds(gym):
    envs = ParallelEnv([gym.make("BabyAI-MixedTrainLocal-v0") for _ in range(5)])
    assert (envs.num_envs, envs.action_space.n) == (5, 7)
    for seed, level in enumerate(envs.envs):
        level.seed(seed)
        assert level.reset()[0]["mission"] == level.mission
        bot, done = Bot(level), False
        while not done:
            _, reward, done, _ = level.step(bot.replan(None))
        assert reward > 0


def test_nothing_sums_up_to_nan():
    assert np.isnan(list(synthesize([]).values())).tolist() == [True] * 4


def test_a_dict_list_picks_rows_and_can_be_sent():
    record = DictList()
    record.a, record.b = np.arange(4), np.array(list("wxyz"))
    assert len(record) == 4
    picked = pickle.loads(pickle.dumps(record[[3, 1]]))
    assert (picked.a.tolist(), dict(picked)["b"].tolist()) == ([3, 1], ["z", "x"])


def test_copy_tree_overwrites(tmp_path):
    for name in ("last", "backup"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    copy_tree(str(tmp_path / "last"), str(tmp_path / "backup"))
    assert (tmp_path / "backup" / "file").read_text() == "last"
