import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from processes import alive, recorded_pids, wait_until

from sayso import SaysoError, UsageError
from sayso.envs import EnvBatch, Reply


@pytest.mark.parametrize("parallel", [False, pytest.param(2, marks=pytest.mark.slow)])
def test_any_subset_steps_and_nothing_resets_by_itself(parallel, tmp_path):
    with EnvBatch("scripted_envs:ToyCounter-v0", {"folder": tmp_path}, [4, 7, 9], parallel) as batch:
        views = batch.reset({9: 90, 4: 0, 7: 70})
        assert [(index, view.observation) for index, view in views.items()] == [
            (9, "90"),
            (4, "0"),
            (7, "70"),
        ]
        assert batch.expert({4, 9}) == {4: "up", 9: "stop"}
        assert batch.step({}) == {}

        outcomes = batch.step({9: "stop", 4: Reply("x", [3, 1])})
        assert (outcomes[9].reward, outcomes[9].terminated, outcomes[9].view.goal) == (47.5, True, "count")
        assert outcomes[4].view.info == {"tokens": (3, 1)}
        assert batch.step({4: "up"})[4].truncated
        assert batch.snapshot([4, 7, 9]) == {4: {"count": 10}, 7: {"count": 70}, 9: {"count": 95}}

        with pytest.raises(SaysoError, match="environment 9 has no episode under way"):
            batch.step({9: "up"})
        with pytest.raises(UsageError, match=r"step \(seed 70\) raised KeyError.*scripted_envs.py, line \d+"):
            batch.step({7: "raise"})

    pids = recorded_pids(tmp_path)
    assert len(pids) == (parallel or 1)
    assert [pid for pid in pids if alive(pid)] == ([] if parallel else [os.getpid()])
    assert all((tmp_path / f"{pid}.closed").exists() for pid in pids)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_batch_may_be_empty(parallel):
    with EnvBatch("scripted_envs:Counter", {}, [], parallel) as batch:
        assert batch.reset({}) == batch.step({}) == batch.expert([]) == batch.snapshot([]) == {}


@pytest.mark.parametrize(
    ("id", "parallel", "observation"),
    [
        ("scripted_envs:Together", False, "one of 2"),
        ("scripted_envs:Together", True, "one of 2"),
        ("scripted_envs:ToyTogether-v0", False, "1"),  # Its time limit must see every step.
    ],
)
def test_step_many_gets_the_whole_call_unless_it_is_wrapped(id, parallel, observation):
    with EnvBatch(id, {}, range(3), parallel) as batch:
        batch.reset(dict.fromkeys(range(3), 0))
        assert [each.view.observation for each in batch.step({0: "up", 2: "up"}).values()] == [
            observation
        ] * 2


def test_optional_methods_may_be_absent():
    batch = EnvBatch("scripted_envs:Scripted", {}, [0])
    batch.reset({0: 0})
    assert (batch.snapshot([0]), batch.fingerprint(), batch.problems()) == ({0: None}, None, [])
    with pytest.raises(UsageError, match="has no expert"):
        batch.expert([0])


def test_figures_in_info_are_read_and_other_uses_of_their_keys_survive():
    info = {"metrics": {"depth": np.array([3]), "room": "hall", "rate": float("nan")}, "rewards": [1, 2]}
    batch = EnvBatch("scripted_envs:Scripted", {"step": ("end", 0, True, False, info)}, [0])
    batch.reset({0: 0})
    outcome = batch.step({0: "go"})[0]
    assert (outcome.metrics, outcome.rewards, outcome.view.info["rewards"]) == ({"depth": 3}, {}, [1, 2])


def test_half_a_character_is_replaced_in_text_and_refused_in_an_action():
    first = ("ls: \udcff.log", {"goal": "cut \ud83d", "task": "\udc80"})
    step = ("", 0, False, False, {"actions": ["rm \udcff.log"]})
    batch = EnvBatch("scripted_envs:Scripted", {"reset": first, "step": step}, [0])
    view = batch.reset({0: 0})[0]
    assert (view.observation, view.goal, view.info["task"]) == ("ls: \ufffd.log", "cut \ufffd", "\ufffd")
    with pytest.raises(UsageError, match=r"'rm .udcff.log', which has half of a character"):
        batch.step({0: "ls"})


@pytest.mark.parametrize("parallel", [False, pytest.param(1, marks=pytest.mark.slow)])
def test_a_failing_close_hides_no_error(parallel, tmp_path, caplog, capfd):
    batch = EnvBatch("scripted_envs:Unclosable", {}, [0, 1], parallel)
    batch.reset({0: 0})
    with pytest.raises(UsageError, match="no such move"), batch:
        batch.step({0: "raise"})
    assert "close" not in caplog.text + capfd.readouterr().err


def test_a_failing_close_is_one_warning_and_the_others_still_close(caplog, monkeypatch):
    closed = []
    monkeypatch.setattr("scripted_envs.Unclosable.close", lambda self: closed.append(self) or 1 / 0)
    with EnvBatch("scripted_envs:Unclosable", {}, [0, 1, 2]) as batch:
        batch.reset({0: 0})
    assert len(closed) == 3
    assert ["close (seed 0) raised ZeroDivisionError" in message for message in caplog.messages] == [True]


def test_a_snapshot_is_a_copy_that_json_can_hold(monkeypatch):
    state = {"path": [np.int64(1)]}
    monkeypatch.setattr("scripted_envs.Counter.snapshot", lambda self: state)
    batch = EnvBatch("scripted_envs:Counter", {}, [0])
    taken = batch.snapshot([0])[0]
    state["path"].append({2})
    assert (taken, type(taken["path"][0])) == ({"path": [1]}, int)
    with pytest.raises(UsageError, match="snapshot: it must return a JSON value"):
        batch.snapshot([0])


@pytest.mark.slow
def test_a_dead_process_is_named_and_the_others_end(tmp_path):
    with EnvBatch("scripted_envs:Counter", {"folder": tmp_path}, [0, 1], parallel=2) as batch:
        batch.reset({0: 0, 1: 1})
        with pytest.raises(SaysoError, match="process 1 ended with exit code 7 during step"):
            batch.step({0: "up", 1: "die"})
    assert [alive(pid) for pid in recorded_pids(tmp_path)] == [False, False]


@pytest.mark.slow
def test_ctrl_c_during_a_step_closes_the_environments_of_the_other_processes(tmp_path, capfd):
    def interrupt():
        wait_until((tmp_path / "hanging").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    batch = EnvBatch("scripted_envs:Counter", {"folder": tmp_path}, [0, 1], parallel=2)
    batch.reset({0: 0, 1: 1})
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt), batch:
        batch.step({0: "up", 1: "hang"})
    assert [alive(pid) for pid in recorded_pids(tmp_path)] == [False, False]
    assert sum((tmp_path / f"{pid}.closed").exists() for pid in recorded_pids(tmp_path)) == 1
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_busy_process_ends_when_its_parent_is_killed(tmp_path):
    script = f"""
from sayso.envs import EnvBatch
batch = EnvBatch("scripted_envs:Counter", {{"folder": {str(tmp_path)!r}}}, [0], parallel=True)
batch.reset({{0: 0}})
batch.step({{0: "hang"}})
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1] / "support"
    ) as parent:
        try:
            wait_until((tmp_path / "hanging").exists)
            [child] = recorded_pids(tmp_path)
            assert alive(child)
        finally:
            parent.kill()
    wait_until(lambda: not alive(child))
