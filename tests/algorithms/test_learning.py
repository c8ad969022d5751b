"""Each algorithm learns a tiny task, from a measured low to a measured high.

Another CPU rounds differently, which acts like another seed. So a test must train well past its threshold.
"""

import json
from pathlib import Path

import pytest
import runs

import sayso

pytestmark = pytest.mark.slow

BIGGER = {"env.count": 32, "algorithm.group_size": 8, "algorithm.minibatch": 32, "algorithm.steps": 2}
ECHO = {"env.id": "toy_envs:Echo", "prompt.template": "raw", "policy.max_new_tokens": 2}


def success_before_and_after(folder, model, updates, *settings):
    found = []
    for total in (0, updates):
        runs.train(folder, model, BIGGER, *settings, {"updates": total})
        found.append(sayso.evaluate(folder, episodes=100)["success"])
    return found


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.path": path, "data.batch": 16}


@pytest.mark.parametrize(
    "name", ["ppo", "grpo", "rloo", "gigpo", "gspo", "dapo", "dr_grpo", "cispo", "rft", "sft"]
)
def test_learns_to_write(name, word_model, tmp_path):
    settings = {"algorithm.name": name, "optimizer.lr": 3e-3, "optimizer.head_lr": 3e-3}
    low, high = success_before_and_after(tmp_path, word_model, 30, ECHO, settings)
    assert low < 0.3
    assert high > 0.85


@pytest.mark.parametrize("name", ["ppo", "gigpo", "sft", "grpo", "rloo"])
def test_learns_to_choose(name, gpt2_folder, tmp_path):
    settings = {"algorithm.name": name, "optimizer.lr": 2e-3, "algorithm.steps": 6, "algorithm.minibatch": 64}
    low, high = success_before_and_after(tmp_path, gpt2_folder, 40, settings)
    assert low < 0.5
    assert high > 0.85


def test_learns_over_several_turns_on_one_path(word_model, tmp_path):
    settings = {
        "env.kwargs.turns": 3,
        "algorithm.name": "gigpo",
        "optimizer.lr": 3e-3,
        "policy.max_new_tokens": 1,
    }
    low, high = success_before_and_after(tmp_path, word_model, 30, ECHO, settings)
    assert low < 0.1
    assert high > 0.7


@pytest.mark.parametrize("reward", ["says_good", "pays_each_token"])
def test_rlhf_with_lora_and_a_python_reward(reward, word_model, tmp_path):
    words = ["say", "one", "two", "go", "red", "blue"]  # held-out prompts must resemble those that train
    arguments = {"prompts": [f"{a} {b}" for a in words for b in words], "reward": f"toy_envs:{reward}"}
    settings = {"env.id": "sayso/Prompts-v0", "env.kwargs": arguments, "algorithm.kl": 0.01}
    lora = {"model.lora.rank": 4, "optimizer.lr": 1e-2, "policy.temperature": 0.2}
    low, high = success_before_and_after(tmp_path, word_model, 15, settings, lora)
    assert low < 0.4
    assert high > 0.85
    assert sayso.evaluate(tmp_path, episodes=50)["kl"] > 0.5


def test_the_example_of_a_users_algorithm_learns(word_model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    settings = {"algorithm.name": "own_algorithm:median_reinforce", "optimizer.lr": 3e-3}
    low, high = success_before_and_after(tmp_path, word_model, 30, ECHO, settings)
    assert low < 0.3
    assert high > 0.85


@pytest.mark.parametrize(
    "row",
    [
        lambda word: {"text": f"say {word} {word}"},
        lambda word: {"Prompt": f"say {word}", "Completion": word},
        lambda word: {
            "messages": [{"role": "user", "content": f"say {word}"}, {"role": "assistant", "content": word}]
        },
    ],
    ids=["texts", "completions", "dialogues"],
)
def test_sft_learns_from_a_file(row, word_model, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [row("red"), row("blue")])
    # A plain text starts after the model's first token, and so must the prompt.
    opening = {"prompt.template": "</s>{observation}"} if "text" in row("") else {}
    settings = {"algorithm.name": "sft", "optimizer.lr": 5e-3, **data, **opening}
    low, high = success_before_and_after(tmp_path / "run", word_model, 40, ECHO, settings)
    assert low < 0.3
    assert high > 0.85


def test_sft_learns_from_the_successes_of_a_run(word_model, tmp_path):
    played = runs.train(tmp_path / "played", word_model, BIGGER, ECHO, {"optimizer.lr": 0, "updates": 4})
    settings = {"algorithm.name": "sft", "data.path": played, "data.min_return": 1, "optimizer.lr": 5e-3}
    low, high = success_before_and_after(tmp_path / "run", word_model, 20, ECHO, settings)
    assert low < 0.3
    assert high > 0.85


def test_ilql_does_better_than_the_data_that_it_imitates(word_model, tmp_path):
    words = ["red", "blue", "good", "bad"]
    rows = [{"prompt": f"say {a}", "completion": b, "reward": int(a == b)} for a in words[:2] for b in words]
    settings = {"algorithm.name": "ilql", "optimizer.lr": 3e-3, "optimizer.head_lr": 3e-3}
    data = write_rows(tmp_path / "rows.jsonl", rows) | {"data.batch": 8, "optimizer.decay": 300}
    low, high = success_before_and_after(tmp_path / "run", word_model, 160, ECHO, settings, data)
    assert low < 0.3
    assert high > 0.8
    assert sayso.evaluate(tmp_path / "run", "algorithm.ilql.guidance=0", episodes=100)["success"] < 0.45
    assert (
        sayso.evaluate(tmp_path / "run", "algorithm.ilql.guidance=1", "algorithm.ilql.top_k=1")["success"]
        == 1
    )


def test_ilql_learns_to_choose_from_a_run_of_random_play(word_model, tmp_path):
    task = {"env.id": "toy_envs:ChosenEcho", "prompt.template": "raw"}
    played = runs.train(tmp_path / "played", word_model, BIGGER, task, "policy.kind=random")
    settings = {"algorithm.name": "ilql", "data.path": played, "data.batch": 16, "optimizer.lr": 3e-3}
    rates = {"optimizer.head_lr": 3e-3, "optimizer.decay": 300}
    low, high = success_before_and_after(tmp_path / "run", word_model, 120, task, settings, rates)
    assert low < 0.5
    # Guidance only tilts the data's random choices, so success stays short of 1: 0.74 to 0.91 on four seeds.
    assert high > 0.65
