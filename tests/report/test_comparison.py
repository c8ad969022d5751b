import json
import re
from pathlib import Path

import pytest
from written_runs import curves, data, evaluation, updates, words, write_run

from sayso.report import write_report
from sayso.report.comparison import compare
from sayso.report.runs import read_runs


def labels(tmp_path, *settings):
    runs = read_runs([write_run(tmp_path / str(place), **each) for place, each in enumerate(settings)])
    return {each.label: [run.name for run in each.runs] for each in compare(runs).experiments}


@pytest.fixture
def run(tmp_path):
    """Writes a run with this learning rate, which has these training and held-out results by update."""

    def write(name, lr, returns, held_out=(), steps=10, split="validation", episodes=1, **settings):
        metrics = updates(returns, steps, policy_episodes=episodes)
        results = [
            evaluation(update, value, steps=steps, split=split) for update, value in dict(held_out).items()
        ]
        return write_run(tmp_path / name, metrics, [], results, optimizer={"lr": lr}, **settings)

    return write


def ranking(*runs):
    found = compare(read_runs(runs))
    rows = [
        (each.label.removeprefix("optimizer.lr="), found.scores(each, found.score))
        for each in found.experiments
    ]
    return found.headline, rows


@pytest.mark.parametrize("split", ["validation", "test"])
def test_held_out_results_rank_and_not_trainings(run, split):
    fitted, sound = (
        run(str(lr), lr, [0, end], {0: 0.2, 2: value}, split=split)
        for lr, end, value in [(1, 1, 0.3), (2, 0.5, 0.6)]
    )
    assert ranking(fitted, sound) == (
        "Ranked by success on 32 held-out episodes, after 20 steps.",
        [("2", [0.6]), ("1", [0.3])],
    )


@pytest.mark.parametrize("planned", [2, 12])
@pytest.mark.parametrize("evaluated", [True, False])
def test_a_seed_that_is_behind_and_one_that_repeats_do_not_count(run, tmp_path, planned, evaluated):
    def finished(name, lr, value):
        return run(name, lr, [0.2] * 10 + [value] * 2, {0: 0.2, 12: value} if evaluated else {}, updates=12)

    runs = [finished("a", 1, 0.45), finished("best", 2, 0.548), finished("c", 3, 0.4)]
    runs += [run("begun", 2, [0.2] * 2, {0: 0.2}, seed=1, updates=planned), finished("again", 2, 0.548)]
    headline, rows = ranking(*runs)
    assert (headline.endswith("after 120 steps."), rows) == (
        True,
        [("2", [0.548]), ("1", [0.45]), ("3", [0.4])],
    )
    top = words(write_report(runs, tmp_path / "page.html"), "summary")
    assert "optimizer.lr=2 seed 0 Not counted: begun, which has only 2 updates." in top
    assert "Not counted: again, which repeats seed 0" in top


def test_an_experiment_that_has_only_begun_is_not_ranked(run, tmp_path):
    runs = (
        run("new", 1, [0.9], updates=4),
        run("done", 2, [0.1] * 4, updates=4),
        run("empty", 3, [], updates=4),
    )
    assert ranking(*runs)[1] == [("2", [0.1]), ("1", []), ("3", [])]
    assert "not ranked: it has only 1 update " in words(write_report(runs, tmp_path / "page.html"), "summary")


def test_a_longer_run_is_read_at_the_shorter_ones_last_step(run):
    long, short = (
        run("long", 1, [0] * 8, {0: 0, 2: 0.2, 4: 0.6, 8: 0.9}),
        run("short", 2, [0] * 3, {0: 0, 3: 0.5}),
    )
    assert ranking(long, short) == (
        "Ranked by success on 32 held-out episodes, after 30 steps.",
        [("2", [0.5]), ("1", [pytest.approx(0.4)])],
    )


def test_equally_many_episodes_are_equal_training_however_long_they_were(run):
    slow, quick = (run(str(lr), lr, [0, 0], {0: 0, 2: lr / 4}, steps) for lr, steps in [(1, 30), (2, 10)])
    headline, rows = ranking(slow, quick)
    assert (headline.endswith("2 updates of equally many episodes."), rows) == (
        True,
        [("2", [0.5]), ("1", [0.25])],
    )


def test_held_out_results_after_unequal_training_are_shown_but_do_not_rank(run, tmp_path):
    runs = (
        run("big", 1, [0.1, 0.9], {0: 0, 2: 0.8}, 20, episodes=2),
        run("small", 2, [0.1, 0.3], {0: 0, 2: 0.4}),
    )
    assert ranking(*runs) == (
        "Ranked by return on training's own problems, after 20 steps.",
        [("2", [0.3]), ("1", [0.1])],
    )
    assert "optimizer.lr=1 seed 0 0.100 0.800" in words(write_report(runs, tmp_path / "page.html"), "summary")


def test_experiments_that_are_level_share_a_rank(run):
    found = compare(read_runs([run(str(lr), lr, [value]) for lr, value in enumerate([0.2, 0.5, 0.5])]))
    assert [found.rank(each) for each in found.experiments] == [1, 1, 3]


def test_the_lowest_loss_ranks_first(tmp_path):
    runs = [write_run(tmp_path / str(x), updates([None], loss=x), optimizer={"lr": x}) for x in (2, 1)]
    assert ranking(*runs)[1] == [("1", [1]), ("2", [2])]


def test_seeds_form_one_experiment(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [
        run("a", 0.1, [0.0, 0.2], seed=1),
        run("b", 0.1, [0.0, 0.6], seed=2, workers=2),
        run("c", 0.5, [0, 1]),
    ]
    page = write_report([*runs, Path("a")])
    assert page == Path("comparison.html")
    assert (
        "1 optimizer.lr=0.5 seed 0 1.00 2 optimizer.lr=0.1 seeds 1, 2 0.400 seeds: 0.200 to 0.600"
        in words(page, "summary")
    )
    assert [kind for kind, _ in curves(page)["return"]] == ["run", "mean", "seed", "seed"]


def test_the_mean_of_seeds_is_taken_at_equal_steps(run, tmp_path):
    runs = (
        run("slow", 1, [0, 1, 2, 3]),
        run("fast", 1, [4, 8, 0, 0], steps=20, seed=1),
        run("new", 1, [9], seed=2),
    )
    mean, *seeds = data(write_report(runs, tmp_path / "page.html"))["charts"][0]["series"]
    assert mean["points"] == [[20, 2, 2, 2.5, 1, 4], [30, 3, 3, 4, 2, 6], [40, 4, 4, 5.5, 3, 8]]
    assert [each["run"] for each in seeds] == ["slow", "fast", "new"]


def test_runs_that_share_no_steps_are_drawn_alone(run, tmp_path):
    runs = [run(str(steps), 1, [1.0], steps=steps, seed=steps) for steps in (10, 20)]
    assert curves(write_report(runs, tmp_path / "new" / "page.html")) == {"return": [("seed", [(1, 1)])] * 2}


def test_a_key_that_an_older_run_lacks_has_its_default(tmp_path):
    found = labels(
        tmp_path, {}, {"seed": 1, "policy": {"temperature": 1.0}}, {"policy": {"temperature": 0.5}}
    )
    assert found == {"policy.temperature=1.0": ["0", "1"], "policy.temperature=0.5": ["2"]}


def test_a_seed_that_was_trained_again_on_other_code_is_another_experiment(run):
    runs = [run(name, 1, [0.5], seed=seed) for name, seed in [("old", 0), ("new", 0), ("newer", 1)]]
    for folder in runs:
        (folder / "identity.json").write_text(json.dumps({"format": 1, "code": {"reward": folder.name[:3]}}))
    assert ranking(*runs)[1] == [("ppo (old)", [0.5]), ("ppo (new)", [0.5, 0.5])]


def test_labels_name_a_missing_setting(tmp_path):
    found = labels(tmp_path, {"env": {"kwargs": {}}}, {"env": {"kwargs": {"doors": [1, 2]}}})
    assert found == {"no env.kwargs.doors": ["0"], "env.kwargs.doors=[1, 2]": ["1"]}


def test_labels_of_unlike_runs_are_short_and_still_differ(tmp_path):
    other = {"algorithm": {"name": "grpo"}, "optimizer": {"lr": 0.1}, **dict.fromkeys("abcd", 2)}
    found = labels(tmp_path, {**dict.fromkeys("abcd", 1), "z": 1}, {**other, "z": 1}, {**other, "z": 2})
    assert list(found) == [
        f"algorithm.name={name}, optimizer.lr={lr}, z={z} (and 4 more)"
        for name, lr, z in [("ppo", "1e-05", 1), ("grpo", 0.1, 1), ("grpo", 0.1, 2)]
    ]


def test_secrets_tell_experiments_apart_but_stay_out_of_the_page(tmp_path):
    kwargs = [{"login": {"someone": f"made-up-{at}"}, "token": "made-up-token"} for at in range(2)]
    runs = [write_run(tmp_path / f"run{at}", env={"id": "mine:Env", "kwargs": kwargs[at]}) for at in range(2)]
    page = write_report(runs, tmp_path / "page.html")
    assert not re.search(f"made-up|someone|{re.escape(str(tmp_path))}", page.read_text())
    assert data(page)["labels"] == [f"env.kwargs.login=<withheld> (run{at})" for at in range(2)]
