import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean, pstdev

import pytest
from written_runs import curves, data, episode, evaluation, reply, step, updates, viewed, words, write_run

from sayso import UsageError
from sayso.report import write_report
from sayso.report.results import troubles
from sayso.report.runs import Run
from sayso.runs.identity import Identity

OLD = "<title>old · sayso</title>"


def line_of(page, name):
    return dict(curves(page)[name])["run"]


def charted(page):
    return re.findall('data-metric="(.*?)"', page.read_text())


@pytest.mark.slow
def test_the_command_reports_without_torch_or_training(tmp_path):
    run = write_run(tmp_path / "run", updates([0.0, 1.0]), [episode()])
    command = [sys.executable, "-X", "importtime", "-m", "sayso", "report", str(run)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{run / 'report.html'}\n"
    imported = re.findall(r"\| +(\S+)$", done.stderr, re.M)
    assert "jinja2" in imported
    assert not {"torch", "sayso.training"} & set(imported)
    assert sorted(os.listdir(run)) == [
        "config.yaml",
        "episodes.jsonl",
        "evaluations.jsonl",
        "metrics.jsonl",
        "report.html",
    ]


def test_results_weigh_updates_by_their_episodes_and_times_add_up(tmp_path):
    metrics = updates([9.0] * 18 + [0.0, 1.0], time_rollout=1.0, time_learn=3.0, time_eval=0.0)
    metrics[-1]["policy_episodes"] = 3
    page = write_report([write_run(tmp_path / "run", metrics, updates=50)])
    assert words(page, "summary").startswith("On training's own problems, return went from 9.00 to 0.750.")
    assert words(page, "findings").endswith("The run is unfinished after update 20 of 50.")
    assert words(page, "time").endswith("2.50 steps a second playing 20.0 s, 25% learning 60.0 s, 75%")


def test_metrics_that_move_are_charted_and_gaps_are_passed_over(tmp_path):
    metrics = updates([None, 0.5, float("nan")], lr=0.1, note="text")
    for line, own in zip(metrics, [1.0, float("inf"), 2.0], strict=True):
        line["mine"] = own
    metrics[1]["eval_return"] = 0.4
    page = write_report([write_run(tmp_path / "run", metrics)])
    assert charted(page) == ["return", "mine"]
    assert curves(page)["return"] == [("run", [(2, 0.5)]), ("validation", [(2, 0.4)])]
    assert words(page, "summary").startswith(
        "On the problems of evaluation during training, return is 0.400."
    )


def test_rounding_noise_is_no_trend_but_a_small_number_is(tmp_path):
    metrics = updates([0.2, 0.2 + 3e-17, 0.2])
    for at, line in enumerate(metrics, 1):
        line |= {"first_ratio_error": at * 1.85e-6, "loss": -at * 1e-9, "kl_weight": 0.1 + at * 1e-9}
        line |= {"lr": at * 1e-7, "env/drift": at * 1e-9, "ratio_error": at * 1e-3}
    page = write_report([write_run(tmp_path / "run", metrics)])
    assert charted(page) == ["return", "env/drift", "ratio_error", "lr"]
    assert words(page, "curves").endswith("rounding: loss 0 , first_ratio_error 0 , kl_weight 0.100 .")
    ranges = {chart["name"]: chart["range"] for chart in data(page)["charts"]}
    assert (ranges["ratio_error"], ranges["return"]) == ([0, 0.05], pytest.approx([0.1999, 0.2001]))


@pytest.mark.parametrize(
    ("after", "sentence"),
    [
        (evaluation(2, 0.8), "On 32 held-out episodes, success rose from 0.400 to 0.800."),
        (evaluation(2, 0.15), "On 32 held-out episodes, success fell from 0.400 to 0.150."),
        (
            evaluation(2, 0.5),
            "On 32 held-out episodes, success went from 0.400 to 0.500, but the intervals overlap.",
        ),
        (evaluation(2, 0.4, problems=3), "On 32 held-out episodes of 3 problems, success stayed at 0.400."),
        (evaluation(2, 0.8, held_out=False), "On training rows, not held-out ones, success rose"),
        (evaluation(2, 0.8, has_success=False), "On 32 held-out episodes, return rose"),
        (evaluation(2, 0.8, split="test"), "On 32 held-out episodes, success is 0.800."),
        (evaluation(3, 0.8), "On training's own problems"),  # of an update that the log has lost
    ],
)
def test_the_top_says_what_the_run_achieved(tmp_path, after, sentence):
    run = write_run(tmp_path / "run", updates([0.0, 1.0]), [], [evaluation(0, 0.4), after])
    assert words(write_report([run]), "summary").startswith(sentence)


def test_before_and_after_come_from_one_split_and_the_other_is_added(tmp_path):
    tests = [evaluation(2, 0.7, 0.05, "test", episodes=200, problems=200), evaluation(2, 0.1, split="test")]
    run = write_run(
        tmp_path / "run", updates([0.0, 1.0]), [], [evaluation(0, 0.4), evaluation(2, 0.8), *tests]
    )
    top = words(write_report([run]), "summary")
    assert (
        "success 95% interval before training 0.400 0.300 to 0.500 after update 2 0.800 0.700 to 0.900" in top
    )
    assert "sayso eval , on 200 held-out episodes after update 2: success 0.700 (0.650 to 0.750)" in top


@pytest.mark.parametrize(
    ("env", "won", "meaning"),
    [
        ("mine:Env", 1.0, "when its return is 1."),
        ("mine:Env", 0.7, "function says so. In training, successes earned 0.700, and failures earned 0."),
        (
            "BabyAI-GoToLocal-v0",
            1.0,
            "when the agent completes its mission within the level's limit on steps.",
        ),
    ],
)
def test_the_top_says_what_success_means(tmp_path, env, won, meaning):
    played = [episode(**{"return": won}), episode(success=False, **{"return": 0.0})]
    run = write_run(tmp_path / "run", updates([0.5], policy_success=0.5), played, env={"id": env})
    assert meaning in words(write_report([run]), "summary")


def test_a_collapse_a_change_and_an_error_are_named_with_their_updates(tmp_path):
    run = write_run(tmp_path / "run", updates([0.1, 0.5] + [0.9] * 10 + [0.5] + [0.1] * 7), updates=30)
    changes = [{"update": 4, "changed": ["the code of /home/someone/mine.py"], "accepted": True}]
    (run / "identity.json").write_text(json.dumps({"format": 1, "failed": True, "changes": changes}))
    page = write_report([run])
    assert re.fullmatch(
        "What went wrong After update 4, the run's code.* "
        "From update 13, the return fell from 0.900 to 0.100.* "
        "The run stopped on an error after update 20 of 30.",
        words(page, "findings"),
    )
    assert "someone" not in page.read_text()


def test_a_noisy_return_is_no_collapse(tmp_path):
    draw = random.Random(0).random
    for number, length in enumerate([6, 12, 24, 100] * 40):
        batches = [[float(draw() < 0.5) for _ in range(4)] for _ in range(length)]
        metrics = [
            {"update": update, "episodes": 4, "return": fmean(batch), "return_std": pstdev(batch)}
            for update, batch in enumerate(batches, 1)
        ]
        assert not troubles(Run(tmp_path, str(number), {}, {}, metrics, [], Identity(), True, False))


def test_a_run_on_pairs_leads_with_its_accuracy(tmp_path):
    metrics = updates([None, None], loss=0.6, accuracy=0.75, margin=0.3)
    held_out = [
        {"update": update, "steps": 10 * update, "split": "validation", "pairs": 50, "accuracy": accuracy}
        | {"accuracy_interval": [accuracy - 0.1, accuracy + 0.1], "margin": accuracy - 0.5}
        for update, accuracy in [(0, 0.5), (2, 0.8)]
    ]
    page = write_report([write_run(tmp_path / "run", metrics, [], held_out)])
    assert charted(page) == ["accuracy", "margin"]
    assert words(page, "summary").startswith("On 50 held-out pairs, accuracy rose from 0.500 to 0.800.")
    assert "Accuracy is the share of pairs" in words(page, "summary")


def test_the_curve_is_the_policys_and_findings_are_shown(tmp_path):
    metrics = updates([0.2, None, None, None, 0.4], success=1.0, cut_share=0.9)
    metrics[0]["policy_success"], metrics[4]["policy_success"] = 0.1, 0.3
    run = write_run(tmp_path / "run", metrics)
    page = write_report([run])
    assert line_of(page, "success") == [(1, 0.1), (5, 0.3)]
    assert "success went from 0.100 to 0.300" in words(page, "summary")
    assert "From update 1, most replies are cut" in words(page, "findings")


def test_a_short_run_has_findings_too(tmp_path):
    page = write_report([write_run(tmp_path / "run", updates([0.0, 0.0], flat_groups=1.0))])
    assert "From update 1, groups give no signal" in words(page, "findings")


def test_success_is_not_shown_where_any_update_leaves_it_undefined(tmp_path):
    metrics = updates([0.0, 0.7], success=1.0, eval_success=1.0)
    metrics[0]["policy_success"], metrics[1]["has_success"] = 0.0, False
    page = write_report([write_run(tmp_path / "run", metrics, [episode()])])
    assert (charted(page), viewed(page)[0]["judged"]) == (["return"], False)
    assert "success" not in words(page, "summary").partition("Success is not defined")[0]


def older_run(folder, played, **algorithm):
    """A run as sayso 0.1.0 logged it: 2 environments take 2 steps in each of 4 updates."""
    episodes = [
        episode(*[step()] * length, update=update, seed=seed, success=reward > 0, **{"return": reward})
        for update, seed, length, reward in played
    ]
    ended = [[each for each in episodes if each["update"] == update] for update in range(1, 5)]
    metrics = [
        {"update": update, "steps": 4 * update, "episodes": len(own)}
        | {name: fmean(each[name] for each in own) for name in ("success", "return") if own}
        for update, own in enumerate(ended, 1)
    ]
    return write_run(folder, metrics, episodes, env={"count": 2}, algorithm={"steps": 2, **algorithm})


def test_an_older_log_counts_each_episode_in_the_update_that_began_it(tmp_path):
    # Wins are quick and losses are slow. The episodes that begin in update 4 are still open.
    played = [(1, 10, 1, 1), (2, 11, 4, 0), (3, 12, 5, 0), (3, 13, 1, 1), (4, 15, 2, 1)]
    page = write_report([older_run(tmp_path / "run", played)])
    assert line_of(page, "success") == [(1, pytest.approx(1 / 3)), (3, 1)]
    assert "estimated from the logged episodes" in words(page, "curves")


def test_an_older_log_shows_neither_the_expert_nor_a_constant_reward_as_success(tmp_path):
    played = [(update, update, 2, 0.3) for update in range(1, 5) for _ in range(2)]
    page = write_report([older_run(tmp_path / "run", played, clone_updates=1)])
    assert curves(page) == {"return": [("run", [(2, 0.3), (3, 0.3), (4, 0.3)])]}


def test_only_a_named_file_replaces_one_that_sayso_did_not_write(tmp_path):
    run = write_run(tmp_path / "run")
    page = write_report([run])
    assert write_report([run]) == page
    page.write_text("<title>My notes</title>")
    with pytest.raises(UsageError, match="not written by sayso"):
        write_report([run])
    assert page.read_text() == "<title>My notes</title>"
    assert "sayso report" in write_report([run], page).read_text()


def test_a_run_on_a_data_set_leads_with_its_loss(tmp_path):
    page = write_report([write_run(tmp_path / "run", updates([None], loss=2.0))])
    assert charted(page) == ["loss"]
    assert words(page, "summary").startswith("On training's own data, loss is 2.00.")


@pytest.mark.parametrize("logs", [True, False])
def test_a_run_without_an_update(tmp_path, logs):
    run = write_run(tmp_path / "run")
    for log in [] if logs else list(run.glob("*.jsonl")):
        log.unlink()
    assert "No update has finished yet" in words(write_report([run]), "curves")


@pytest.mark.parametrize(("cut", "kept"), [(1, 3), (2, 2), (30, 2)])
def test_a_half_written_last_line_is_left_out(tmp_path, cut, kept):
    run = write_run(tmp_path / "run", updates([None] * 3), [episode(seed=seed) for seed in range(3)])
    for log in run.glob("*.jsonl"):
        log.write_bytes(b"\r\n" + log.read_bytes()[:-cut])
    page = write_report([run])
    assert f"<small>updates</small> {kept}<" in page.read_text()
    assert [each["seed"] for each in viewed(page)[0]["episodes"]] == list(range(kept))


@pytest.mark.slow
def test_a_hundred_thousand_episodes_are_sampled_in_whole_groups_from_every_point(tmp_path):
    run = write_run(tmp_path / "run", updates([0.5] * 2500))
    line = (
        json.dumps(episode(reply(*["é<"] * 200), update="N", seed="N", group="N")).replace('"N"', "%d") + "\n"
    )
    with (run / "episodes.jsonl").open("w") as log:
        log.writelines(line % (number // 40 + 1, number, number // 4) for number in range(100_000))
    page = write_report([run])
    (shown,) = viewed(page)
    numbers, sampled = ([each[key] for each in shown["episodes"]] for key in ("number", "update"))
    assert 6_000_000 < page.stat().st_size < 10_000_000
    assert (numbers[0], numbers[-1], sum(span["episodes"] for span in shown["spans"])) == (
        1,
        100_000,
        100_000,
    )
    assert [span["last"] for span in shown["spans"]] == [update for update, _ in line_of(page, "return")]
    assert all(any(span["first"] <= update <= span["last"] for update in sampled) for span in shown["spans"])
    assert list(Counter(each["group"] for each in shown["episodes"]).values()).count(4) > 200


def test_long_episodes_and_several_runs_share_the_room(tmp_path):
    # "<" takes six bytes in the page, and one in the log.
    long = episode(*[step(prompt="start" + "<" * 25_000 + "end")] * 8)
    runs = [write_run(tmp_path / str(seed), [], [long] * 20, seed=seed) for seed in range(2)]
    page = write_report(runs, tmp_path / "both.html")
    assert page.stat().st_size < 8_000_000
    for run in viewed(page):
        first, last = run["episodes"][0], run["episodes"][-1]
        assert (first["number"], last["number"], last["length"], len(last["steps"])) == (1, 20, 8, 4)
        assert re.fullmatch(r"start<+ \[… 5,008 characters left out …\] <+end", last["steps"][0]["prompt"])


def test_a_long_curve_averages_its_neighbours_but_not_the_untrained_agent(tmp_path):
    page = write_report([write_run(tmp_path / "run", updates([-1.0] + [0.0, 1.0] * 150))])
    assert line_of(page, "return") == [(1, -1), *((update, 0.5) for update in range(3, 302, 2))]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "format: 2", "config.yaml has format 2"),
        ("config.yaml", "a: [", "cannot read .*config.yaml"),
        ("config.yaml", "", "config.yaml holds no settings"),
        ("metrics.jsonl", '{"update": 1}\n{"upd\n', "metrics.jsonl is damaged: line 2"),
        ("metrics.jsonl", '{"loss": 1}\n', 'line 1 has no "update"'),
        ("episodes.jsonl", "\n[]\n", "episodes.jsonl is damaged: line 2"),
        ("episodes.jsonl", '{"update": 1, "steps": 3}\n', 'line 1 has no list of "steps"'),
        ("episodes.jsonl", '{"update": 1, "return": "high"}\n', "line 1 is not an episode"),
        ("evaluations.jsonl", '{"split": "test"}\n', 'evaluations.jsonl is damaged: line 1 has no "update"'),
    ],
)
def test_a_damaged_file_is_named_and_the_old_report_stays(tmp_path, name, text, message):
    run = write_run(tmp_path / "run")
    (run / "report.html").write_text(OLD)
    (run / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        write_report([run])
    assert (run / "report.html").read_text() == OLD


def test_wrong_paths_are_refused(tmp_path):
    run = write_run(tmp_path / "run", updates([None]))
    (run / "folder.html").mkdir()
    before = sorted(run.iterdir())
    for runs, output, message in [
        ([], None, "needs a run folder"),
        ([tmp_path / "absent"], None, "absent is not a run folder"),
        ([tmp_path], None, "To compare the runs in it"),
        ([run], run / "metrics.jsonl", r"must end in \.html"),
        ([run], run / "folder.html", r"cannot write .*folder\.html"),
    ]:
        with pytest.raises(UsageError, match=message):
            write_report(runs, output)
    assert sorted(run.iterdir()) == before


def test_a_full_disk_keeps_the_old_report(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run")
    (run / "report.html").write_text(OLD)

    def write_a_part(path, text, encoding):
        path.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_a_part)
    with pytest.raises(UsageError, match="No space left"):
        write_report([run])
    assert (run / "report.html").read_text() == OLD
    assert len(os.listdir(run)) == 5
