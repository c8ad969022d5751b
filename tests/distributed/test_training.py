"""A run does not depend on the number of workers or machines, and outlives their failures."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import runs
import torch
from processes import alive, recorded_pids, wait_until

from sayso import SaysoError
from sayso.distributed.group import join
from sayso.distributed.launch import run_workers

pytestmark = pytest.mark.slow

THREE_UPDATES = {"updates": 3, "algorithm.entropy": 0.01}
WRITTEN = {"env.id": "toy_envs:Echo", "env.kwargs.turns": 2, "prompt.history": "all", "algorithm.kl": 0.1}
MIXED = {"env.id": "toy_envs:Mixed", "algorithm.epochs": 1}
# Four environments are uneven shares for three workers. Two, and minibatches of two, leave one idle.
KINDS = {
    "chosen": {},
    "written": WRITTEN,
    "waiting": {**MIXED, "env.id": "waiting_envs:Jittery", "rollout.lag": 1},
    "lag": {**MIXED, "rollout.lag": 1, "algorithm.kl": 0.1},
    "few": {**MIXED, "env.count": 2, "algorithm.steps": 2, "algorithm.minibatch": 2},
    **{name: {**MIXED, "algorithm.name": name} for name in ("grpo", "rloo", "gigpo", "rft")},
    **{name: {**WRITTEN, "algorithm.name": name, "algorithm.kl": 0} for name in ("sft", "ilql")},
}
CASES = [
    *((2, kind, shard) for kind in ("chosen", "written", "lag", "waiting") for shard in (False, True)),
    *((3, kind, shard) for kind in ("chosen", "written", "few") for shard in (False, True)),
    *((2, kind, kind == "ilql") for kind in ("grpo", "rloo", "gigpo", "rft", "sft", "ilql")),
]
FAULTY = {**runs.SMALL, **THREE_UPDATES, **MIXED, "env.id": "faulty_envs:Faulty", "checkpoint.every": 1}
FAULTY["eval.curve"] = False  # its steps would bring the fault forward, into the first update


def train_all(jobs):
    """In a launched process, `train` joins the other workers, so one set of them serves many runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sayso.report.write_report", lambda runs: None)
        return [runs.train(output, model, THREE_UPDATES, *settings) for output, model, *settings in jobs]


def assert_same_run(run, expected):
    def played(folder):
        return [
            [(step["action"], step["reward"]) for step in line["steps"]] for line in runs.episodes(folder)
        ]

    assert played(run) == played(expected)
    assert played(run) or "ilql" in run.name
    losses = [[line["loss"] for line in runs.metrics(folder)] for folder in (run, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert len(losses[0]) == 3
    ours, theirs = (
        torch.cat([w.flatten() for w in runs.weights(folder).values()]) for folder in (run, expected)
    )
    assert (ours - theirs).abs().mean() < 1e-5  # a step moves a weight by about 1e-3


@pytest.fixture(scope="module")
def trained(tmp_path_factory, gpt2_folder):
    root = tmp_path_factory.mktemp("runs")

    def job(workers, kind, shard):
        data = {"data.path": str(root / "1 written False"), "data.batch": 3} if kind == "ilql" else {}
        settings = KINDS[kind] | data | {"distributed.shard": shard}
        return root / f"{workers} {kind} {shard}", gpt2_folder, settings

    kinds = [kind for kind in KINDS if any(kind in case for case in CASES)]
    train_all([job(1, kind, False) for kind in kinds] + [(root / "unbroken", gpt2_folder, FAULTY)])
    # This run makes an update on two sharded workers, one on three, and its last in this process.
    for workers in (2, 3):
        relay = (root / "relay", gpt2_folder, WRITTEN, {"distributed.shard": True, "updates": workers - 1})
        run_workers(
            train_all, [*(job(*case) for case in CASES if case[0] == workers), relay], workers=workers
        )
    train_all([(root / "relay", gpt2_folder, WRITTEN)])
    return root


@pytest.mark.parametrize(("workers", "kind", "shard"), CASES)
def test_several_workers_give_the_episodes_and_losses_of_one(trained, workers, kind, shard):
    assert_same_run(trained / f"{workers} {kind} {shard}", trained / f"1 {kind} False")


def test_a_checkpoint_resumes_on_another_number_of_workers(trained):
    assert_same_run(trained / "relay", trained / "1 written False")


@pytest.fixture
def command(tmp_path, gpt2_folder, monkeypatch):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support"), prepend=os.pathsep)
    settings = {**FAULTY, "model.name": gpt2_folder, "output": tmp_path / "run"}
    return ["-m", "sayso", "train", "quickstart", *(f"{key}={value}" for key, value in settings.items())]


def test_a_killed_worker_is_named_and_the_run_goes_on_from_its_checkpoint(trained, command, tmp_path):
    (tmp_path / "kill.fault").touch()
    arguments = [sys.executable, *command, "workers=2", "distributed.restarts=1"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Worker 1 was killed by SIGKILL" in done.stderr
    assert "Traceback" not in done.stderr
    assert "resuming after update 1" in done.stdout
    assert_same_run(tmp_path / "run", trained / "unbroken")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("kill", "Worker 1 was killed by SIGKILL"), ("explode", "raised RuntimeError: the simulator exploded")],
)
def test_a_failure_of_the_playing_copy_is_named_and_leaves_no_process(fault, message, command, tmp_path):
    (tmp_path / f"{fault}.fault").touch()
    arguments = [sys.executable, *command, "workers=2", "rollout.lag=1"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert done.returncode
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [alive(pid) for pid in recorded_pids(tmp_path)] == [False, False]


def train_with_short_patience(job):
    with join():  # the workers' own exchanges keep the long timeout
        return train_all([(*job, {"env.id": "faulty_envs:Stuck", "distributed.timeout": 3})])


def test_an_async_step_that_hangs_is_named_at_the_timeout(gpt2_folder, tmp_path):
    with pytest.raises(SaysoError, match="Worker 1 failed: a step of faulty_envs:Stuck has stalled"):
        run_workers(train_with_short_patience, (tmp_path, gpt2_folder), workers=2)


@pytest.fixture
def machines():
    """Two network namespaces, joined by a veth link and by nothing else."""
    names = [f"sayso-{os.getpid()}-{index}" for index in (0, 1)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for index, name in enumerate(names):
        steps += [f"-n {name} address add 10.0.0.{index + 1}/24 dev wire"]
        steps += [f"-n {name} link set {link} up" for link in ("wire", "lo")]
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the ip command")
    try:
        if any(subprocess.run(["ip", *step.split()], check=False).returncode for step in steps):
            pytest.skip("this user cannot create network namespaces")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_machines_name_a_cut_link_and_then_resume(trained, machines, command, tmp_path):
    timeout, started = 15, []

    def start(index):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {index} --master-addr 10.0.0.1".split()
        arguments = [*torchrun, *command, "distributed.shard=true", f"distributed.timeout={timeout}"]
        with (tmp_path / f"{index}.log").open("w") as log:
            inside = ["ip", "netns", "exec", machines[index], sys.executable]
            started.append(subprocess.Popen([*inside, *arguments], stdout=log, stderr=log))
        return started[-1]

    def log(index):
        return (tmp_path / f"{index}.log").read_text()

    def set_link(state):
        subprocess.run(["ip", "-n", machines[1], "link", "set", "wire", state], check=True)

    (fault := tmp_path / "pause.fault").touch()
    try:
        nodes = [start(0), start(1)]
        wait_until(lambda: not fault.exists() or any(node.poll() for node in nodes))
        workers = [child.pid for node in nodes for child in psutil.Process(node.pid).children()]
        set_link("down")
        cut = time.monotonic()
        (tmp_path / "go").touch()
        wait_until(lambda: "Worker 1 on" in log(0) and "stopped answering" in log(0), 60)
        wait_until(lambda: "lost contact with worker 0 at 10.0.0.1" in log(1), 60)
        assert time.monotonic() - cut < timeout + 10
        wait_until(lambda: not any(map(alive, workers)), 30)
        set_link("up")
        assert [node.wait(60) for node in nodes] == [1, 1]

        assert [node.wait(240) for node in [start(0), start(1)]] == [0, 0], log(0) + log(1)
    finally:
        for node in started:
            node.terminate()
    assert "resuming after update 1" in log(0)
    assert_same_run(tmp_path / "run", trained / "unbroken")
