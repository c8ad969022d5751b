"""`sayso eval` never reports on a row that the model has trained on, unless it says so."""

import json

import pytest
import runs

import sayso

FIRST, SECOND, THIRD = ["red door", "blue key"], ["green box", "grey wall"], ["one step", "two steps"]


def prompts(training, held_out):
    kwargs = {"prompts": training, "eval_prompts": held_out, "reward": "toy_envs:says_good"}
    return {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "algorithm.steps": 1, "updates": 1}


def evaluate(source, held_out):
    found = sayso.evaluate(source, prompts(["other"], held_out), episodes=len(held_out), greedy=True)
    return found["held_out"], found["episodes"], "note" in found


@pytest.fixture
def run(gpt2_folder, tmp_path):
    return runs.train(tmp_path / "run", gpt2_folder, prompts(FIRST, SECOND))


def test_rows_that_were_trained_on_are_left_out_or_named(run):
    assert evaluate(run, SECOND) == (True, 2, False)
    assert evaluate(run, [" Red  door", *THIRD]) == (True, 2, True)
    assert evaluate(run, FIRST) == (False, 2, True)


@pytest.mark.parametrize("exported", [False, True])
def test_a_run_inherits_the_rows_of_the_model_that_it_starts_from(run, exported, tmp_path):
    start = sayso.export(run, tmp_path / "export") if exported else run
    second = runs.train(tmp_path / "second", start, prompts(SECOND, THIRD))
    assert evaluate(start, FIRST) == (False, 2, True)
    assert evaluate(second, FIRST + SECOND + THIRD) == (True, 2, True)


def test_rows_that_chose_the_best_checkpoint_are_not_held_out_from_it(gpt2_folder, tmp_path):
    choosing = {"env.kwargs.validation_prompts": THIRD, "eval.every": 1, "eval.episodes": 2}
    run = runs.train(tmp_path / "run", gpt2_folder, prompts(FIRST, SECOND), choosing)
    swapped = prompts(FIRST, THIRD), {"env.kwargs.validation_prompts": SECOND}
    assert sayso.evaluate(run, *swapped, episodes=2)["held_out"] is True
    assert sayso.evaluate(run, *swapped, episodes=2, checkpoint="best")["held_out"] is False
    export = sayso.export(run, tmp_path / "export", checkpoint="best")
    assert sayso.evaluate(export, *swapped, episodes=2)["held_out"] is False
    second = runs.train(tmp_path / "second", run, prompts(FIRST, THIRD), "model.checkpoint=best")
    assert evaluate(second, THIRD) == (False, 2, True)


def test_accepted_new_prompts_do_not_hide_the_old_ones(gpt2_folder, tmp_path):
    for updates, (training, held_out) in enumerate([(FIRST, SECOND), (THIRD, FIRST)], 1):
        (tmp_path / "a.txt").write_text("\n".join(training))
        (tmp_path / "b.txt").write_text("\n".join(held_out))
        settings = prompts(tmp_path / "a.txt", tmp_path / "b.txt") | {"updates": updates}
        run = runs.train(tmp_path / "run", gpt2_folder, settings, "accept_changes=true")
    assert sayso.evaluate(run, episodes=2)["held_out"] is False


def test_rows_of_imitated_data_count(gpt2_folder, tmp_path):
    rows = [{"prompt": "red door", "completion": " opens"}, {"text": "blue key, and more"}]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = runs.train(
        tmp_path / "run", gpt2_folder, {"algorithm.name": "sft", "data.path": data, "updates": 1}
    )
    assert evaluate(run, FIRST + THIRD[:1]) == (True, 1, True)
