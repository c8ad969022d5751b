"""Joining the processes, and the messages between an RL process and its LLM processes."""

import multiprocessing
import os
import pickle
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from sayso.compat.lamorel.gpus import VISIBLE
from sayso.compat.lamorel.settings import TIMEOUT, Settings, SettingsV3, model_ranks, process_count
from sayso.distributed.failure import LostWorker, WorkerError, broke_exchange
from sayso.distributed.group import Group
from sayso.distributed.ranks import RankInfo, find_rank_info, launched, network_variables
from sayso.errors import UsageError

FOR_EVER = 1e8  # seconds; an LLM process waits for the next call as long as its RL process lives


@dataclass(frozen=True)
class Request:
    kind: Literal["heads", "generate", "update", "close"]
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Raised:
    """An LLM process's error, on its way to the RL process."""

    pickled: bytes
    report: str
    consequence: bool  # of another process's error

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        trace = "".join(traceback.format_exception(error))
        report = f"{trace}\nThe LLM process of rank {dist.get_rank()} raised {type(error).__name__}: {error}"
        return cls(pickled, report, isinstance(error, LostWorker))

    def error(self) -> Exception:
        """The same exception, with its first traceback as a note."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            return WorkerError(self.report)
        if not isinstance(error, UsageError):
            error.add_note(f"\n{self.report}")
            error.llm_report = self.report
        return error


def lamorel_init() -> None:
    """Joins the other processes. It may be called again, and does nothing where no launcher has run."""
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
    """The other processes, as one of them sees them."""

    rl: Any  # the process group of the RL processes
    model: str | None  # the model that this process serves
    copies: Group  # that model's processes
    neighbours: list[int]  # the ranks that see the same GPUs


def form_groups(settings: Settings) -> Groups:
    """Every process must call this."""
    connect()
    if dist.get_world_size() != process_count(settings):
        raise UsageError(
            f"The Caller's config asks for {process_count(settings)} processes, but {dist.get_world_size()} "
            "were launched. Change distributed_setup_args in the launcher's config, not in the script."
        )
    seat = (socket.gethostname(), os.environ.get(VISIBLE))
    seats = Group(find_rank_info(), dist.group.WORLD, None).gather(seat)
    limit = timedelta(seconds=settings.timeout)
    rl = dist.new_group(list(range(settings.distributed_setup_args.n_rl_processes)), limit, "gloo")
    nccl = isinstance(settings, SettingsV3) and settings.distributed_setup_args.backend == "nccl"
    model, copies = None, Group.alone()
    for name, ranks in model_ranks(settings).items():
        group = (
            dist.new_group(list(ranks), limit, "cpu:gloo,cuda:nccl" if nccl else "gloo") if ranks else None
        )
        if dist.get_rank() in ranks:
            model, copies = name, Group(RankInfo(ranks.index(dist.get_rank()), len(ranks)), group, None)
            copies.gpu_group = group
    return Groups(rl, model, copies, [rank for rank, other in enumerate(seats) if other == seat])


def pack(message: Any) -> bytes:
    try:
        return pickle.dumps(message)
    except Exception as error:
        raise UsageError(f"A call's arguments and results must be picklable: {error}") from error


def send(packed: bytes, rank: int, timeout: float) -> None:
    with _naming(rank, timeout):
        for part in (torch.tensor([len(packed)]), torch.frombuffer(bytearray(packed), dtype=torch.uint8)):
            _wait(dist.isend(part, rank), timeout)


def receive(rank: int, timeout: float) -> Any:
    with _naming(rank, timeout):
        size = torch.zeros(1, dtype=torch.long)
        _wait(dist.irecv(size, rank), timeout)
        packed = bytearray(int(size))
        _wait(dist.irecv(torch.frombuffer(packed, dtype=torch.uint8), rank), timeout)
    return pickle.loads(packed)


def _wait(work: Any, timeout: float) -> None:
    work.wait(timedelta(seconds=timeout))


@contextmanager
def _naming(rank: int, timeout: float) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "Timed out" in str(error):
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
