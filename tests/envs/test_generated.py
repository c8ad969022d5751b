"""What the adapters of reasoning-gym and TextArena both promise."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import runs

import sayso
from sayso import UsageError
from sayso.envs import EVALUATION_SEEDS, make
from sayso.envs.contract import VALIDATION_SEEDS

GYM, ARENA = "sayso/ReasoningGym-v0", "sayso/TextArena-v0"
SUMS = {"task": "chain_sum", "max_terms": 2, "max_digits": 1}
# These draw from the global generators, the games also at each step.
DRAWING = [
    (GYM, {"task": "color_cube_rotation"}),
    (GYM, {"task": "list_functions"}),
    (ARENA, {"game": "2048-v0"}),
    (ARENA, {"game": "Blackjack-v0"}),
]


def play(env, seed):
    yield env.reset(seed=seed)
    for move in ["[up] [stand]", "[left] [hit]"] * 4:
        yield (result := env.step(move))
        if result[2]:
            return


@pytest.mark.parametrize(("id", "settings"), DRAWING)
def test_an_episode_depends_only_on_its_seed_and_actions(id, settings):
    seeds = range(6)
    alone = [list(play(make(id, settings), seed)) for seed in seeds]
    assert len({repr(each) for each in alone}) > 1
    first = make(id, settings)
    episodes, interleaved = [play(first.make_sibling(), seed) for seed in seeds], [[] for _ in seeds]
    for _ in range(9):
        for episode, seen in zip(episodes, interleaved, strict=True):
            random.seed()
            np.random.seed()
            seen += filter(None, [next(episode, None)])
    assert interleaved == alone
    first, interval = make(id, settings), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(seeds)) as pool:
            assert list(pool.map(lambda seed: list(play(first.make_sibling(), seed)), seeds)) == alone
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("id", "settings"), DRAWING)
def test_the_callers_generators_are_left_as_they_were(id, settings):
    before = random.getstate(), repr(np.random.get_state())
    list(play(make(id, settings), 3))
    assert (random.getstate(), repr(np.random.get_state())) == before


@pytest.mark.slow
def test_a_problem_is_the_same_in_every_process():
    tasks = ("isomorphic_strings", "ransom_note")  # they choose from a set
    script = (
        "from sayso.envs import make\n"
        f"print([make({GYM!r}, dict(task=task)).reset(seed=1)[0] for task in {tasks}])"
    )
    other = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"})
    assert other.decode().strip() == str([make(GYM, {"task": task}).reset(seed=1)[0] for task in tasks])


@pytest.mark.parametrize(
    ("id", "settings"), [(GYM, SUMS), (ARENA, {"game": "ThreeCardMonte-v0", "num_cups": 4, "steps": 1})]
)
def test_each_use_has_problems_of_its_own_even_where_there_are_few(id, settings):
    env = make(id, settings)
    training, test, validation = (
        [env.reset(seed=first + seed) for seed in range(count)]
        for first, count in [(0, 300), (EVALUATION_SEEDS, 60), (VALIDATION_SEEDS, 30)]
    )
    texts = [{text for text, _ in each} for each in (training, test, validation)]
    assert len(set.union(*texts)) == sum(map(len, texts))
    assert 1 < len(texts[1]) < len(texts[0]) < 200
    assert not any(info["held_out"] for _, info in training)
    assert all(info["held_out"] for _, info in test + validation)
    assert len({info["problem_id"] for _, info in test}) == len(texts[1])


@pytest.mark.parametrize(
    ("id", "settings", "essence"),
    [
        (GYM, {"task": "sentence_reordering"}, lambda env, _: env.expert_action()),
        (GYM, {"task": "bf"}, lambda env, _: env.expert_action()),
        (ARENA, {"game": "LogicPuzzle-v0"}, lambda _, text: text.partition("Available Clues")[2]),
    ],
)
def test_a_shuffled_or_reworded_problem_of_training_is_not_held_out(id, settings, essence):
    env = make(id, settings)
    training, test = (
        {essence(env, env.reset(seed=first + seed)[0]) for seed in range(count)}
        for first, count in [(0, 150), (EVALUATION_SEEDS, 40)]
    )
    assert not training & test


@pytest.mark.parametrize(
    ("id", "settings", "message"),
    [
        (GYM, {}, "needs task"),
        (GYM, {"task": "chain_sun"}, "Did you mean 'chain_sum'"),
        (GYM, {"task": "chain_sum", "max_term": 3}, "Did you mean 'max_terms'"),
        (GYM, {"task": "chain_sum", "seed": 3}, "does not take"),
        (GYM, {"task": "chain_sum", "max_terms": 1}, "max_terms must be"),
        (GYM, {"task": "composite", "datasets": ["gcd"]}, "a list such as"),
        (GYM, {"task": "composite", "datasets": [{"name": "codeio"}]}, "write files"),
        (ARENA, {}, "needs game"),
        (ARENA, {"game": "GuessNumber-v0"}, "Did you mean 'GuessTheNumber-v0'"),
        (ARENA, {"game": "GuessTheNumber-v0", "max_numbr": 3}, "Did you mean 'max_number'"),
        (ARENA, {"game": "GuessTheNumber-v0", "actions": "up"}, "a list of moves"),
        (ARENA, {"game": "TicTacToe-v0"}, "no game for one player"),
        (ARENA, {"game": "TwentyQuestions-v0"}, "paid service"),
        (ARENA, {"game": "Set-v0"}, "one card three times"),
    ],
)
def test_a_mistake_is_one_message(id, settings, message):
    with pytest.raises(UsageError, match=message):
        make(id, settings)


@pytest.mark.parametrize(
    ("id", "settings", "module"), [(GYM, SUMS, "reasoning_gym"), (ARENA, {"game": "2048-v0"}, "textarena")]
)
def test_a_missing_extra_is_one_message(id, settings, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"its \[{module.replace('_', '-')}\] extra"):
        make(id, settings)


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("id", "setting"), [(GYM, "task=gcd"), (ARENA, "game=Secretary-v0")])
def test_the_chat_recipe_trains_and_evaluates_on_held_out_problems(id, setting, chat_model, tmp_path):
    small = ["updates=1", "env.count=2", "algorithm.group_size=2", "policy.max_new_tokens=2"]
    small += [f"model.name={chat_model}", "model.truncate=left"]
    run = sayso.train("chat", small, f"env.id={id}", f"env.kwargs.{setting}", output=tmp_path / "run")
    assert runs.metrics(run)[0]["env/score"] <= 0
    assert sayso.evaluate(run, episodes=2)["held_out"] is True
