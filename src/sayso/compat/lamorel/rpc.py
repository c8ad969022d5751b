"""The process groups of a run, and the messages between an RL process and its LLM processes."""

import multiprocessing
import os
import pickle
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from sayso.compat.lamorel.settings import TIMEOUT, Settings, SettingsV3, model_ranks, process_count
from sayso.compat.launch.files import VISIBLE
from sayso.distributed.failure import LostWorker, WorkerError, broke_exchange
from sayso.distributed.group import Group
from sayso.distributed.ranks import RankInfo, find_rank_info, launched, network_variables
from sayso.errors import UsageError

NO_TIMEOUT = 1e8  # seconds; an LLM process waits for the next call as long as its RL process lives


@dataclass(frozen=True)
class Request:
    kind: Literal["heads", "generate", "update", "close"]
    arguments: dict[str, Any] = field(default_factory=dict)


def lamorel_init() -> None:
    """Join the other processes. It may be called again, and does nothing where no launcher has run."""
    # A script's own helper processes import it again, with the same environment.
    if launched() and multiprocessing.current_process().name == "MainProcess":
        connect()


def connect(timeout: float = TIMEOUT) -> None:
    if dist.is_initialized():
        return
    if not launched():
        raise UsageError(
            "A Caller needs its LLM processes. Start the script with: python -m lamorel_launcher.launch "
            "--config-path DIR --config-name NAME rl_script_args.path=SCRIPT"
        )
    os.environ.update(network_variables(find_rank_info().host))
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))


@dataclass(frozen=True)
class Groups:
    """The process groups that one process belongs to."""

    rl: Any  # the process group of the RL processes
    model: str | None  # the model that this process serves; None in an RL process
    replicas: Group  # that model's processes
    local_ranks: list[int]  # the ranks that see the same GPUs


def form_groups(settings: Settings) -> Groups:
    """Create the group of the RL processes, and one for each model. Every process must call this."""
    connect()
    if dist.get_world_size() != process_count(settings):
        raise UsageError(
            f"The Caller's config asks for {process_count(settings)} processes, but {dist.get_world_size()} "
            "were launched. Change distributed_setup_args in the launcher's config, not in the script."
        )
    location = (socket.gethostname(), os.environ.get(VISIBLE))
    locations = Group(find_rank_info(), dist.group.WORLD, None).gather(location)
    limit = timedelta(seconds=settings.timeout)
    rl = dist.new_group(list(range(settings.distributed_setup_args.n_rl_processes)), limit, "gloo")
    nccl = isinstance(settings, SettingsV3) and settings.distributed_setup_args.backend == "nccl"
    backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
    model, replicas = None, Group.alone()
    for name, ranks in model_ranks(settings).items():
        group = dist.new_group(list(ranks), limit, backend) if ranks else None
        if dist.get_rank() in ranks:
            model, replicas = name, Group(RankInfo(ranks.index(dist.get_rank()), len(ranks)), group, None)
            replicas.gpu_group = group
    return Groups(rl, model, replicas, [rank for rank, other in enumerate(locations) if other == location])


def pack(message: Any) -> bytes:
    try:
        return pickle.dumps(message)
    except Exception as error:
        raise UsageError(f"A call's arguments and results must be picklable: {error}") from error


# torch's send_object_list would not do: it has one timeout for a whole group, and these need one a call.
def send(packed: bytes, rank: int, timeout: float) -> None:
    for part in (torch.tensor([len(packed)]), torch.frombuffer(bytearray(packed), dtype=torch.uint8)):
        _transfer(dist.isend, part, rank, timeout)


def receive(rank: int, timeout: float) -> Any:
    size = torch.zeros(1, dtype=torch.long)
    _transfer(dist.irecv, size, rank, timeout)
    packed = bytearray(int(size))
    _transfer(dist.irecv, torch.frombuffer(packed, dtype=torch.uint8), rank, timeout)
    return pickle.loads(packed)


def _transfer(operation: Callable[..., Any], tensor: torch.Tensor, rank: int, timeout: float) -> None:
    """Send or receive a tensor. If that fails, name the process that stalled or ended."""
    deadline = time.monotonic() + timeout
    try:
        operation(tensor, rank).wait(timedelta(seconds=timeout))
    except RuntimeError as error:
        if time.monotonic() > deadline - 0.001:  # gloo counts in whole milliseconds
            raise WorkerError(
                f"The process of rank {rank} gave no answer within {timeout:g} s. If the work is that slow, "
                "raise lamorel_args.gloo_timeout (v0.2) or distributed_setup_args.timeout (v0.3)."
            ) from None
        if broke_exchange(error):
            raise LostWorker(
                f"The process of rank {rank} has ended, and rank {dist.get_rank()} cannot go on without it. "
                "If it failed, its launcher has printed the cause."
            ) from None
        raise
