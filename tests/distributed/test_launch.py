"""Worker failure: every way of ending is named, is bounded, and leaves no process."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from processes import alive, recorded_pids, wait_until

from sayso import SaysoError, UsageError
from sayso.distributed import launch
from sayso.distributed.failure import WorkerError
from sayso.distributed.group import join, launched
from sayso.distributed.launch import run_script, run_workers


def misbehave(job):
    """Worker 1 calls `fault` while worker 0 waits for it. Each has a child, as an environment might."""
    folder, fault, timeout = job
    with join(60) as group:
        child = subprocess.Popen(["sleep", "600"])
        for pid in (os.getpid(), child.pid):
            (folder / f"{pid}.pid").touch()
        group.barrier()
        if timeout:
            import torch.distributed as dist

            dist.distributed_c10d._set_pg_timeout(timeout, group.cpu_group)
        if group.rank == 1:
            (folder / "when").write_text(str(time.time()))
            fault()
        return group.gather(group.rank)


def failure_of(folder, fault, timeout=None):
    with pytest.raises(SaysoError) as caught:
        run_workers(misbehave, (folder, fault, timeout), workers=2)
    assert time.time() - float((folder / "when").read_text()) < 30
    pids = recorded_pids(folder)
    assert len(pids) == 4
    wait_until(lambda: not any(map(alive, pids)), 5)
    assert "Connection" not in str(caught.value)
    return caught.value


@pytest.mark.slow
def test_workers_listen_on_loopback_and_share_the_cores(monkeypatch, capfd):
    def report(word):
        import torch

        with join(60) as group, join() as again:
            family = [psutil.Process(), psutil.Process().parent()]
            listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
            own = (group.rank, group.is_main, launched(), again is group, torch.get_num_threads())
            return group.gather(own), group.gather(group.broadcast(f"{word} {group.rank}")), listening

    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    own, heard, listening = run_workers(report, "from", workers=2)
    assert own == [(0, True, True, True, 1), (1, False, True, True, 1)]
    assert heard == ["from 0", "from 0"]
    assert listening == {"127.0.0.1"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_a_raise_gives_its_traceback_first_and_then_the_rank(tmp_path, capfd):
    def open_the_door():
        raise KeyError("no such door")

    lines = str(failure_of(tmp_path, open_the_door)).splitlines()
    assert lines[0] == "Traceback (most recent call last):"
    assert any("in open_the_door" in line for line in lines)
    assert lines[-1] == "Worker 1 raised KeyError: 'no such door'"
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_usage_error_comes_back_as_itself(tmp_path):
    def refuse():
        raise UsageError("env.id: no such level")

    error = failure_of(tmp_path, refuse)
    assert type(error) is UsageError
    assert str(error) == "env.id: no such level"


@pytest.mark.slow
def test_a_kill_is_named(tmp_path):
    error = failure_of(tmp_path, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert str(error).startswith("Worker 1 was killed by SIGKILL.")


@pytest.mark.slow
def test_a_stopped_worker_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "STOPPED_LIMIT", 1)
    assert "Worker 1 stalled" in str(failure_of(tmp_path, lambda: os.kill(os.getpid(), signal.SIGSTOP)))


@pytest.mark.slow
def test_a_stall_shows_where_the_worker_is_stuck(tmp_path):
    from datetime import timedelta

    def wait_for_godot():
        time.sleep(600)

    lines = str(failure_of(tmp_path, wait_for_godot, timedelta(seconds=2))).splitlines()
    assert any("in wait_for_godot" in line for line in lines[:-1])
    assert lines[-1].startswith("Worker 1 on ")
    assert "stalled" in lines[-1]


@pytest.mark.slow
def test_restarts_are_counted(tmp_path, caplog):
    def fail_twice(folder):
        (folder / f"{os.getpid()}.pid").touch()
        if len(recorded_pids(folder)) <= 2:
            os._exit(0)
        return "done"

    assert run_workers(fail_twice, tmp_path, workers=1, restarts=2) == "done"
    assert caplog.text.count("Worker 0 exited with status 0.") == 2
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        run_workers(lambda _: 1 / 0, None, workers=1, restarts=1)
    assert "restart 1 of 1" in caplog.text


@pytest.mark.slow
def test_a_worker_that_never_finishes_is_named():
    with pytest.raises(WorkerError, match="Worker 1 stalled: the others finished 1 s ago"):
        run_workers(lambda _: time.sleep(600 * int(os.environ["RANK"])), None, workers=2, timeout=1)


@pytest.mark.parametrize("workers", [0, -1, 1.5, 10**6])
def test_a_wrong_number_of_workers_is_refused(workers):
    with pytest.raises(UsageError, match="workers must be"):
        run_workers(print, None, workers=workers)


def test_work_that_cannot_be_sent_is_refused():
    with pytest.raises(UsageError, match="cannot be sent"):
        run_workers(print, (n for n in range(3)), workers=2)


UNGUARDED = """
    import os, pathlib, sys, time
    from sayso.distributed.launch import run_workers

    def work(folder):
        try:
            (folder / f"{os.getpid()}.pid").touch()
            time.sleep(600)
        except KeyboardInterrupt:
            time.sleep(0.5)
            (folder / f"saved-{os.environ['RANK']}").touch()
            raise

    try:
        run_workers(work, pathlib.Path(sys.argv[1]), workers=2)
    except KeyboardInterrupt:
        sys.exit(130)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_no_worker_outlives_a_script_without_a_main_guard(tmp_path, number):
    (tmp_path / "script.py").write_text(textwrap.dedent(UNGUARDED))
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    parent = subprocess.Popen(
        [sys.executable, tmp_path / "script.py", tmp_path], preexec_fn=default_interrupt
    )
    wait_until(lambda: len(recorded_pids(tmp_path)) == 2)
    family = [child.pid for child in psutil.Process(parent.pid).children()]
    parent.send_signal(number)
    status = parent.wait(30)
    wait_until(lambda: not any(map(alive, family)), 5)
    if number != signal.SIGKILL:
        assert status == 130
        assert sorted(path.name for path in tmp_path.glob("saved-*")) == ["saved-0", "saved-1"]


@pytest.mark.slow
def test_a_script_gets_its_arguments_folder_and_variables(tmp_path):
    (tmp_path / "neighbour.py").write_text("WORD = 'hello'")
    (tmp_path / "script.py").write_text(
        "import atexit, os, pathlib, sys, neighbour\n"
        "text = f'{__name__} {neighbour.WORD} {sys.argv[1:]} {os.environ[\"COLOUR\"]}'\n"
        "atexit.register(pathlib.Path(os.environ['RANK']).write_text, text)\n"
    )
    (work := tmp_path / "work").mkdir()
    colours = [{"COLOUR": "red"}, {"COLOUR": "blue"}]
    run_script([str(tmp_path / "script.py"), "a b"], workers=2, variables=colours, cwd=work)
    assert (work / "0").read_text() == "__main__ hello ['a b'] red"
    assert (work / "1").read_text() == "__main__ hello ['a b'] blue"


AS_ON_WINDOWS = """
import os, signal, sys
import psutil, torch

for name in ("SIGKILL", "SIGSTOP", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGALRM"):
    delattr(signal, name)
del os.killpg, os.setsid
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))

from sayso.distributed.group import join
from sayso.distributed.launch import run_workers

with join() as group:
    print(group.gather("alone"))
try:
    run_workers(print, None, workers=2)
except ValueError as error:
    print(error)
"""


@pytest.mark.slow
def test_without_posix_one_process_works_and_workers_are_refused():
    output = subprocess.check_output([sys.executable, "-c", AS_ON_WINDOWS], text=True)
    assert output.startswith("['alone']\nWorker processes need Linux or macOS.")
