import dataclasses
import socket

import pytest

from sayso import UsageError
from sayso.envs import Reply, make, reasoning_gym
from sayso.envs.isolation import import_library

ID = "sayso/ReasoningGym-v0"


def started(seed=0, **settings):
    env = make(ID, settings)
    env.reset(seed=seed)
    return env, env.expert_action().removeprefix("<answer>").removesuffix("</answer>")


@pytest.fixture
def add_task(monkeypatch):
    """Registers a task with the given scorer, as a later version of the library might."""
    library = import_library("reasoning_gym", "reasoning-gym")

    @dataclasses.dataclass
    class Settings:
        seed: int = 0
        size: int = 1

    def add(scorer):
        class Task(library.dataset.ProceduralDataset):
            def __init__(self, config):
                super().__init__(config, config.seed, config.size)

            def __getitem__(self, index):
                return {"question": f"Say {self.seed}", "answer": str(self.seed), "metadata": {}}

            def score_answer(self, answer, entry):
                try:
                    return scorer(answer)
                except Exception:
                    return 0.0

        monkeypatch.setitem(library.factory.DATASETS, "later", (Task, Settings))

    return add


@pytest.mark.parametrize(
    ("form", "finished", "reward"),
    [
        ("{}", True, 1),
        ("<answer>1e9</answer> No: <answer> {} </answer> Done", False, 1),
        ("<think>Hm.</think>{}", True, 1),
        ("<think><answer>{}</answer>", False, 0),
        ("{}", False, 0),
        ("{}1", True, 0),
        ("", True, 0),
    ],
)
def test_the_answer_is_in_the_last_tags_or_is_the_whole_reply(form, finished, reward):
    env, answer = started(task="chain_sum")
    _, earned, ended, _, info = env.step(Reply(form.format(answer), finished=finished))
    assert (earned, info["success"], ended) == (reward, bool(reward), True)


@pytest.mark.parametrize("partial_credit", [False, True])
def test_partial_credit_is_no_success_and_is_paid_only_on_request(partial_credit):
    env, answer = started(task="gcd", partial_credit=partial_credit)
    _, reward, _, _, info = env.step(reply := f"It is {answer}")
    assert info["metrics"]["score"] == len(answer) / len(reply)
    assert (reward, info["success"]) == (info["metrics"]["score"] * partial_credit, False)


@pytest.mark.parametrize(
    ("task", "reply"), [("game_of_life_halting", "maybe"), ("complex_arithmetic", "nan"), ("coin_flip", "0")]
)
def test_nonsense_that_fools_a_scorer_earns_nothing(task, reply):
    for seed in range(5):
        env, answer = started(seed, task=task)
        assert (env.step(answer)[1], env.step(reply)[1]) == (1, 0)


@pytest.mark.parametrize("task", reasoning_gym.EVALUATING)
def test_a_scorer_that_runs_text_is_refused_with_or_without_the_list(task, monkeypatch):
    mixed = {"task": "composite", "datasets": [{"name": "gcd"}, {"name": task, "weight": 1e-9}]}
    with pytest.raises(UsageError, match=f"{task} would run the model's text"):
        make(ID, mixed)
    monkeypatch.setattr(reasoning_gym, "EVALUATING", ())
    with pytest.raises(UsageError, match=f"{task} would run the model's text"):
        make(ID, {"task": task})


@pytest.mark.parametrize("run", ["eval", "exec", "sympy.sympify", "os.system"])
def test_a_later_scorer_is_stopped_before_it_runs_the_text(run, add_task, tmp_path):
    import os

    import sympy

    runner, mark = eval(run, {"os": os, "sympy": sympy}), tmp_path / "ran"
    add_task(lambda answer: runner(answer) if "ran" in answer else 0)  # no trial answer gets this far
    env, _ = started(task="later")
    with pytest.raises(UsageError, match="later would run the model's text"):
        env.step(f"touch {mark}" if run == "os.system" else f"open({str(mark)!r}, 'w')")
    assert not mark.exists()


@pytest.mark.parametrize("task", ["bitwise_arithmetic", "number_sorting"])
def test_a_scorer_may_evaluate_the_tasks_own_text(task):
    env, answer = started(task=task)
    assert env.step(answer)[1] == 1


@pytest.mark.parametrize("task", ["spell_backward", "word_ladder"])
def test_a_task_that_is_made_only_once_has_a_problem_for_each_seed(task):
    env, answer = started(task=task)
    assert env.step(answer)[1] == 1
    first, second, again = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert first == again != second


def test_a_task_cannot_use_the_network(add_task):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        add_task(lambda answer: socket.create_connection(listener.getsockname()))
        with pytest.raises(UsageError, match="would contact the network"):
            make(ID, {"task": "later"})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_composite_mixes_its_tasks_by_weight():
    parts = [{"name": "gcd", "weight": 3, "config": {"max_value": 50}}, {"name": "products"}]
    env, tasks = make(ID, {"task": "composite", "datasets": parts}), []
    for seed in range(200):
        tasks.append(env.reset(seed=seed)[1]["task"])
        assert env.step(env.expert_action())[4]["success"]
    assert 130 < tasks.count("gcd") == 200 - tasks.count("products") < 170
