"""A worker's rank and the store's address, read from the variables that torchrun or Slurm sets."""

import os
import re
import socket
import subprocess
from dataclasses import dataclass

import psutil

from sayso.errors import UsageError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the workers that see the same GPUs
    local_size: int = 1
    host: str = LOOPBACK  # the store's address
    port: int = 0

    def variables(self) -> dict[str, str]:
        """torchrun's environment variables for this worker, whose launcher serves the store."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": self.local_size,
            "MASTER_ADDR": self.host,
            "MASTER_PORT": self.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": 0,
        }
        return {name: str(value) for name, value in values.items()} | network_variables(self.host)


def launched() -> bool:
    """Whether sayso's launcher, torchrun or srun started this process as a worker."""
    return _by_torchrun() or (int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _in_slurm_shell())


def find_rank_info() -> RankInfo:
    """Read this worker's rank from the environment. Call it only if `launched()`."""
    try:
        info = _from_torchrun() if _by_torchrun() else _from_slurm()
    except KeyError as error:
        raise UsageError(f"This process is one of several workers, but {error.args[0]} is not set.") from None
    except ValueError as error:
        raise UsageError(f"RANK, WORLD_SIZE and MASTER_PORT must be whole numbers: {error}") from None
    if not 0 <= info.rank < info.size:
        raise UsageError(f"RANK is {info.rank}, but WORLD_SIZE={info.size} allows 0 to {info.size - 1}.")
    return info


def network_variables(host: str) -> dict[str, str]:
    """Variables that point gloo and NCCL at the interface that leads to `host`, unless the user chose one.

    By default gloo listens at the address of the machine's name. On a cluster that is often loopback,
    which other machines cannot reach. On a laptop it may be public, which is unsafe.
    """
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # looks the route up, and sends nothing
            own = probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"There is no route to {host}, the main worker's address: {error}") from None
    interfaces = [name for name, held in psutil.net_if_addrs().items() if own in (a.address for a in held)]
    # Between machines NCCL finds faster links than the route to the host.
    names = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] if is_loopback(host) else ["GLOO_SOCKET_IFNAME"]
    return {name: os.environ.get(name, interface) for name in names for interface in interfaces[:1]}


def is_loopback(host: str) -> bool:
    return host == "localhost" or re.fullmatch(r"127(\.\d+){3}", host) is not None


def _by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _in_slurm_shell() -> bool:
    """Whether this is a command typed into `srun --pty bash`, which the step's other tasks do not run."""
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    # A step that is started from that shell inherits the variable, but has no terminal.
    return "SLURM_PTY_PORT" in os.environ and not is_task and psutil.Process().terminal() is not None


def _from_torchrun() -> RankInfo:
    env = os.environ
    local_rank = int(env.get("LOCAL_RANK", 0))
    local_size = int(env.get("LOCAL_WORLD_SIZE", local_rank + 1))
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    return RankInfo(rank, size, local_rank, local_size, env["MASTER_ADDR"], int(env["MASTER_PORT"]))


def _from_slurm() -> RankInfo:
    env = os.environ
    # "4(x2),3" means four tasks on each of two nodes, and three on the next.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    sharers = _tasks_with_my_gpus(tasks[int(env["SLURM_NODEID"])])
    local = (int(env["SLURM_LOCALID"]) % sharers, sharers)
    host = env.get("MASTER_ADDR") or (LOOPBACK if len(tasks) == 1 else _first_slurm_node())
    port = int(env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000)
    return RankInfo(int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), *local, host, port)


def _tasks_with_my_gpus(tasks: int) -> int:
    """How many of a node's tasks see this one's GPUs. That depends on --gpu-bind."""
    each = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # a count, or "type:count"
    if not (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return 1 if each else tasks
    sharers = max(len(visible.split(",")) // int(each or 1), 1)
    return min(sharers, tasks)


def _first_slurm_node() -> str:
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        return subprocess.check_output(command, text=True).split()[0]
    except (OSError, subprocess.CalledProcessError) as error:
        raise UsageError(f"scontrol cannot name the first node ({error}). Set MASTER_ADDR to it.") from None
