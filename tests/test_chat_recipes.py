"""The recipes chat, tools and dpo, on their own data and on the user's."""

import json

import pytest
import runs
import tiny

import sayso
from sayso.commands.train import training_config
from sayso.envs import make
from sayso.envs.tasks import built_in_rows

SMALL = {"env.count": 4, "algorithm.group_size": 2, "policy.max_new_tokens": 3, "updates": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tok = tiny.tokenizer(chat=True)
    return tiny.save(tmp_path_factory.mktemp("model"), tiny.gpt2(tok, n_positions=1024), tok)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings", "metric"),
    [
        ("chat", {}, "reward/final_answer"),
        ("tools", {"algorithm.clone_updates": 1}, "env/tool_calls"),
        ("dpo", {}, "margin"),
    ],
)
def test_a_recipe_trains_and_is_measured_on_held_out_rows(recipe, settings, metric, model, tmp_path, caplog):
    run = sayso.train(recipe, SMALL, settings, {"model.name": model}, output=tmp_path)
    assert metric in runs.metrics(run)[-1]
    assert sayso.evaluate(run, episodes=2)["held_out"]
    assert "enable_thinking" not in caplog.text  # this template lacks it, as SmolLM2's does


@pytest.mark.slow
def test_chat_takes_the_users_file_with_answers_or_with_a_reward(model, tmp_path):
    def train(name, row, *settings):
        (tmp_path / "mine.jsonl").write_text(
            "\n".join(json.dumps(row | {"prompt": f"{n}?"}) for n in range(9))
        )
        mine = {"model.name": model, "env.kwargs.prompts": tmp_path / "mine.jsonl"}
        return runs.metrics(sayso.train("chat", SMALL, mine, *settings, output=tmp_path / name))[-1]

    def constant(replies):
        return [0.5] * len(replies)

    assert train("answers", {"answer": "a long answer"})["reward/final_answer"] == 0
    assert train("reward", {}, {"env.kwargs.reward": constant})["return"] == 0.5
    with pytest.raises(sayso.UsageError, match=r"row 1: .*'answer'.*env\.kwargs\.reward=module:function"):
        train("neither", {})


@pytest.mark.parametrize(
    ("overrides", "path", "clones"),
    [
        (
            ["env.kwargs.tools=[sayso.envs:calculator]", "env.id=sayso/Prompts-v0"],
            "sayso:calculator_demos",
            True,
        ),
        (["env.kwargs.prompts=sayso:lookup"], "sayso:calculator_demos", True),
        (["algorithm.clone_updates=0"], None, False),
        pytest.param(["env.kwargs.tools=[chats:add]"], None, False, marks=pytest.mark.slow),
        (["env.kwargs.tools=[chats:add]", "data.path=mine.jsonl"], "mine.jsonl", True),
        (["env.id=toy_envs:Mixed"], None, False),
        (["env.id=sayso/GuessNumber-v0"], None, True),  # it has an expert
    ],
)
def test_the_calculators_demonstrations_serve_only_its_task(overrides, path, clones):
    config = training_config("tools", overrides)
    assert (config.data.path, config.algorithm.clone_updates > 0) == (path, clones)


def test_dpo_keeps_its_pairs_in_another_environment():
    assert training_config("dpo", ["env.id=sayso/GuessNumber-v0"]).data.path == "sayso:lookup_pairs"


@pytest.mark.slow
def test_a_demonstration_succeeds_when_it_is_played_and_a_call_alone_does_not():
    kwargs = training_config("tools").env.kwargs
    for row in built_in_rows("sayso:calculator_demos")[:8]:
        question, asks, result, answer = row["messages"]
        problem = {"prompt": question["content"], "answer": result["content"]}
        env = make("sayso/Prompts-v0", kwargs | {"prompts": [problem], "eval_share": 0})
        call = f"<tool_call>{json.dumps(asks['tool_calls'][0]['function'])}</tool_call>"
        for last, reward in [(answer["content"], 1), ("The answer is 0.", 0)]:
            assert env.reset(seed=0)[1]["tools"] == row["tools"]
            assert env.step(call)[:3] == ([result], 0, False)
            assert env.step(last)[1:3] == (reward, True)
