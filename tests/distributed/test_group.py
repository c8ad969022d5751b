import os
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from sayso import SaysoError, UsageError
from sayso.compat.launch.script import launch_script
from sayso.distributed.group import Group, join, launched
from sayso.distributed.ranks import RankInfo, find_rank_info
from sayso.distributed.rendezvous import serve_store

AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
SRUN = {
    "SLURM_JOB_ID": "123456",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "node[7-9]",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.mark.slow
def test_a_group_of_one_needs_no_torch():
    code = (
        "import sys; from sayso.distributed.group import join\n"
        "with join(1) as group:\n"
        "    group.barrier()\n"
        "    print(group.gather('a'), group.broadcast('b'), group.is_main, group.devices([0, 1]))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['a'] b True [0, 1]\nFalse\n"


def test_srun_describes_a_rank(environment, monkeypatch):
    environment.update(SLURM_PROCID="0", SLURM_NTASKS="11")
    assert not launched()  # the batch script itself is no worker
    environment.update(SRUN)
    monkeypatch.setattr(subprocess, "check_output", lambda command, text: "node7\nnode8\nnode9\n")
    assert launched()
    assert find_rank_info() == RankInfo(rank=9, size=11, local_rank=1, local_size=3, host="node7", port=23456)
    environment.update(MASTER_ADDR="head", MASTER_PORT="99", SLURM_GPUS_PER_TASK="2")
    assert find_rank_info() == RankInfo(rank=9, size=11, local_rank=0, local_size=1, host="head", port=99)


@pytest.mark.parametrize(
    ("visible", "per_task"),
    [
        (["0,1,2,3"] * 4, None),
        (["0,1,2,3"] * 4, "1"),  # --gpu-bind=none
        (["0", "1", "2", "3"], None),  # --gpu-bind=single:1
        (["0,1", "0,1", "2,3", "2,3"], None),  # --gpu-bind=closest
        (["0,1", "2,3", "4,5", "6,7"], "a100:2"),
    ],
)
def test_each_task_of_srun_gets_its_own_gpu_however_they_are_bound(
    environment, monkeypatch, visible, per_task
):
    environment.update(SRUN, MASTER_ADDR="head", SLURM_NODEID="0")
    environment.update({"SLURM_GPUS_PER_TASK": per_task} if per_task else {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible[0].split(",")))
    taken = set()
    for task, seen in enumerate(visible):
        environment.update(SLURM_LOCALID=str(task), CUDA_VISIBLE_DEVICES=seen)
        taken.add(seen.split(",")[torch.device(Group(find_rank_info(), None, None).devices()).index])
    assert len(taken) == 4


@pytest.mark.parametrize(("terminal", "is_worker"), [("/dev/pts/0", False), (None, True)])
def test_a_shell_from_srun_is_no_worker_but_its_steps_are(environment, monkeypatch, terminal, is_worker):
    environment.update(SRUN, SLURM_PTY_PORT="44263", SLURM_TASK_PID="0")
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal)
    assert launched() == is_worker


@pytest.mark.parametrize(("given", "kept_by_agent"), [({}, "False"), ({AGENT_STORE: "True"}, "True")])
def test_a_launched_script_has_someone_to_keep_its_store(environment, monkeypatch, given, kept_by_agent):
    environment.update(SRUN, MASTER_ADDR="127.0.0.1", **given)
    monkeypatch.setattr(os, "execve", lambda program, arguments, variables: sys.exit(variables))
    with pytest.raises(SystemExit) as replaced:
        launch_script(__file__)
    assert (replaced.value.code["RANK"], replaced.value.code[AGENT_STORE]) == ("9", kept_by_agent)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "whole numbers"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}, "allows 0 to 1"),
    ],
)
def test_a_broken_description_is_named(environment, variables, message):
    environment.update(variables)
    with pytest.raises(UsageError, match=message):
        find_rank_info()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "notice", "message"),
    [(0, "for workers 1, 2", "workers 1, 2 did not join"), (2, "for worker 0", "No answer from worker 0")],
)
def test_waiting_says_who_is_missing(environment, caplog, rank, notice, message):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with pytest.raises(SaysoError, match=message), join(1.5):
        pass
    assert notice in caplog.text


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.5", "localhost"])
def test_a_store_at_a_loopback_address_listens_there_alone(host):
    store = serve_store(host, 0)
    sockets = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in sockets if each.laddr.port == store.port] == [
        socket.gethostbyname(host)
    ]


def test_each_worker_gets_its_own_devices(monkeypatch):
    first, second = (Group(RankInfo(2 + local, 4, local, 2), None, None) for local in (0, 1))
    monkeypatch.setattr("torch.cuda.set_device", lambda device: None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert (first.devices("auto"), second.devices("cuda")) == ("cuda:0", "cuda:1")
    assert first.devices([0, 1, 2, 3]) == ["cuda:0", "cuda:1"]
    assert second.devices([0, 1, 2, 3]) == ["cuda:2", "cuda:3"]
    assert second.devices("cpu") == "cpu"
    assert second.devices(("0", "gpu:3")) == "cuda:3"
    assert second.devices(torch.device("cpu")) == torch.device("cpu")
    with pytest.raises(UsageError, match="no device 7"):
        first.devices([0, 7])
    with pytest.raises(UsageError, match="do not divide"):
        first.devices([0, 1, 2])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(UsageError, match=r"2 workers .* it has 1 \(cuda:0\). Lower `workers`"):
        first.devices("auto")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert second.devices("auto") == "cpu"
