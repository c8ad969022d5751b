import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pytest
from written_runs import episode, step, updates, viewed, write_run

from sayso import UsageError
from sayso.report import write_report
from sayso.report.charts import curve
from sayso.report.runs import experiments, read_run

OLD = "<title>old · sayso</title>"


def words(page, section):
    markup = re.search(f'<section id="{section}">(.*?)</section>', page.read_text(), re.S)[1]
    return " ".join(re.sub("<[^>]*>", " ", markup).split())


def charted(page):
    return re.findall('data-metric="(.*?)"', page.read_text())


def labels(tmp_path, *settings):
    runs = [read_run(write_run(tmp_path / str(place), **each)) for place, each in enumerate(settings)]
    return {group.label: [run.name for run in group.runs] for group in experiments(runs)}


@pytest.mark.slow
def test_the_command_reports_without_torch_or_training(tmp_path):
    run = write_run(tmp_path / "run", updates([0.0, 1.0]), [episode()])
    command = [sys.executable, "-X", "importtime", "-m", "sayso", "report", str(run)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{run / 'report.html'}\n"
    imported = re.findall(r"\| +(\S+)$", done.stderr, re.M)
    assert "matplotlib" in imported
    assert not {"torch", "sayso.training"} & set(imported)
    assert sorted(os.listdir(run)) == ["config.yaml", "episodes.jsonl", "metrics.jsonl", "report.html"]


def test_results_weigh_updates_by_their_episodes_and_times_add_up(tmp_path):
    metrics = updates([9.0] * 18 + [0.0, 1.0], time_rollout=1.0, time_learn=3.0, time_eval=0.0)
    metrics[-1]["policy_episodes"] = 3
    page = write_report([write_run(tmp_path / "run", metrics, updates=50)])
    assert "return 0.750 updates 20 of 50 steps 200 time 80.0 s" in words(page, "summary")
    assert words(page, "time").endswith("2.50 steps a second playing 20.0 s, 25% learning 60.0 s, 75%")


def test_metrics_that_move_are_charted_and_gaps_are_passed_over(tmp_path):
    metrics = updates([None, 0.5, float("nan")], lr=0.1, note="text")
    for line, own in zip(metrics, [1.0, float("inf"), 2.0], strict=True):
        line["mine"] = own
    metrics[1]["eval_return"] = 0.4
    page = write_report([write_run(tmp_path / "run", metrics)])
    assert charted(page) == ["return", "mine"]
    assert "held-out" in words(page, "curves")
    assert "return 0.500" in words(page, "summary")


def test_the_curve_is_the_policys_and_findings_come_first(tmp_path):
    metrics = updates([0.2, None, None, None, 0.4], success=1.0, cut_share=0.9)
    metrics[0]["policy_success"], metrics[4]["policy_success"] = 0.1, 0.3
    run = write_run(tmp_path / "run", metrics)
    assert curve([read_run(run)], "success", "update").mean.tolist() == [0.1, 0.3]
    page = write_report([run])
    assert words(page, "summary").startswith("success 0.300 return 0.400")
    assert words(page, "findings").startswith("From update 1, most replies are cut")


def test_success_is_not_shown_where_any_update_leaves_it_undefined(tmp_path):
    metrics = updates([0.0, 0.7], success=1.0, eval_success=1.0)
    metrics[0]["policy_success"], metrics[1]["has_success"] = 0.0, False
    page = write_report([write_run(tmp_path / "run", metrics, [episode()])])
    assert (charted(page), viewed(page)[0]["judged"]) == (["return"], False)
    assert "success" not in words(page, "summary")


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
    run = older_run(tmp_path / "run", played)
    found = curve([read_run(run)], "success", "update")
    assert (found.x.tolist(), found.mean.tolist()) == ([1, 3], [pytest.approx(1 / 3), 1])
    assert "estimated from the logged episodes" in words(write_report([run]), "curves")


def test_an_older_log_shows_neither_the_expert_nor_a_constant_reward_as_success(tmp_path):
    played = [(update, update, 2, 0.3) for update in range(1, 5) for _ in range(2)]
    run = read_run(older_run(tmp_path / "run", played, clone_updates=1))
    assert (curve([run], "return", "update").x.tolist(), curve([run], "success", "update")) == (
        [2, 3, 4],
        None,
    )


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
    page = write_report([write_run(tmp_path / "run", updates([None], steps=0, loss=2.0))])
    assert charted(page) == ["loss"]
    assert words(page, "summary").startswith("loss 2.00")
    assert "environment steps" not in words(page, "curves")
    assert "No episode is logged" in words(page, "episodes")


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
    assert f"updates {kept} " in words(page, "summary")
    assert [each["seed"] for each in viewed(page)[0]["episodes"]] == list(range(kept))


@pytest.mark.slow
def test_a_hundred_thousand_episodes_are_sampled_into_a_small_page(tmp_path):
    run = write_run(tmp_path / "run")
    line = json.dumps(episode(step(), step(), seed="SEED")).replace('"SEED"', "%d") + "\n"
    with (run / "episodes.jsonl").open("w") as log:
        log.writelines(line % seed for seed in range(100_000))
    page = write_report([run])
    seeds = [each["seed"] for each in viewed(page)[0]["episodes"]]
    assert page.stat().st_size < 10_000_000
    assert "sample of 300 of the 100,000 logged episodes, evenly spaced" in words(page, "episodes")
    assert (len(seeds), seeds[0], seeds[-1]) == (300, 0, 99_999)
    assert {later - earlier for earlier, later in pairwise(seeds)} == {334, 335}


def test_long_episodes_and_several_runs_share_the_room(tmp_path):
    # "<" takes six bytes in the page, and one in the log.
    long = episode(*[step(prompt="start" + "<" * 25_000 + "end")] * 8)
    runs = [write_run(tmp_path / str(seed), [], [long] * 20, seed=seed) for seed in range(2)]
    page = write_report(runs, tmp_path / "both.html")
    assert page.stat().st_size < 7_000_000
    for run in viewed(page):
        first, last = run["episodes"][0], run["episodes"][-1]
        assert (first["number"], last["number"], last["length"], len(last["steps"])) == (1, 20, 8, 4)
        assert re.fullmatch(r"start<+ \[… 5,008 characters left out …\] <+end", last["steps"][0]["prompt"])


def test_seeds_share_a_band_and_other_settings_make_the_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [
        write_run(Path("a"), updates([0.0, 0.2]), optimizer={"lr": 0.1}, seed=1),
        write_run(Path("b"), updates([0.0, 0.6]), optimizer={"lr": 0.1}, seed=2, workers=2, updates=7),
        write_run(Path("c"), updates([0.0, 1.0]), optimizer={"lr": 0.5}, seed=1),
    ]
    page = write_report([*runs, tmp_path / "a"])
    assert page == Path("comparison.html")
    assert "optimizer.lr=0.1 1, 2 2 20 – 0.400 0.200 to 0.600 optimizer.lr=0.5 1 " in words(page, "summary")
    assert page.read_text().count('class="band"') == 1


def test_a_band_compares_runs_at_equal_steps(tmp_path):
    slow = read_run(write_run(tmp_path / "slow", updates([0.0, 1.0, 2.0, 3.0], steps=10)))
    fast = read_run(write_run(tmp_path / "fast", updates([4.0, 8.0, 0.0], steps=20)))
    band = curve([slow, fast, read_run(write_run(tmp_path / "new"))], "return", "steps")
    assert band.x.tolist() == [20, 30, 40]
    assert (band.low.tolist(), band.mean.tolist(), band.high.tolist()) == (
        [1, 2, 3],
        [2.5, 4, 5.5],
        [4, 6, 8],
    )


def test_runs_that_share_no_steps_are_drawn_alone(tmp_path):
    runs = [write_run(tmp_path / str(steps), updates([1.0], steps=steps)) for steps in (10, 20)]
    assert charted(write_report(runs, tmp_path / "new" / "page.html")) == ["return"]


def test_a_long_curve_averages_its_neighbours(tmp_path):
    found = curve([read_run(write_run(tmp_path / "run", updates([0.0, 1.0] * 150)))], "return", "update")
    assert found.x.tolist() == list(range(2, 301, 2))
    assert set(found.mean) == {0.5}


def test_labels_name_a_missing_setting(tmp_path):
    found = labels(tmp_path, {"env": {"kwargs": {}}}, {"env": {"kwargs": {"doors": [1, 2]}}})
    assert found == {"no env.kwargs.doors": ["0"], "env.kwargs.doors=[1, 2]": ["1"]}


def test_labels_of_unlike_runs_are_short_and_still_differ(tmp_path):
    other = {"algorithm": {"name": "grpo"}, **dict.fromkeys("abcd", 2)}
    found = labels(tmp_path, {**dict.fromkeys("abcd", 1), "z": 1}, {**other, "z": 1}, {**other, "z": 2})
    assert list(found) == [
        f"algorithm.name={name}, z={z} (and 4 more)" for name, z in [("ppo", 1), ("grpo", 1), ("grpo", 2)]
    ]


def test_secrets_tell_experiments_apart_but_stay_out_of_the_page(tmp_path):
    kwargs = [{"login": {"someone": f"made-up-{at}"}, "token": "made-up-token"} for at in range(2)]
    runs = [write_run(tmp_path / f"run{at}", env={"id": "mine:Env", "kwargs": kwargs[at]}) for at in range(2)]
    page = write_report(runs, tmp_path / "page.html")
    assert not re.search(f"made-up|someone|{re.escape(str(tmp_path))}", page.read_text())
    assert [group.label for group in experiments(list(map(read_run, runs)))] == [
        f"env.kwargs.login=<withheld> (run{at})" for at in range(2)
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "format: 2", "config.yaml has format 2"),
        ("config.yaml", "a: [", "cannot read .*config.yaml"),
        ("config.yaml", "", "config.yaml holds no settings"),
        ("metrics.jsonl", '{"update": 1}\n{"upd\n', "metrics.jsonl is damaged: line 2"),
        ("metrics.jsonl", '{"loss": 1}\n', 'line 1 has no "update"'),
        ("episodes.jsonl", "\n[]\n", "episodes.jsonl is damaged: line 2"),
        ("episodes.jsonl", '{"steps": 3}\n', 'line 1 has no list of "steps"'),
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
    assert len(os.listdir(run)) == 4
