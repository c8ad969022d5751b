"""Which of a run's processes one launcher starts, and where they meet the others."""

import socket
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sayso.compat.lamorel.gpus import VISIBLE
from sayso.compat.lamorel.settings import TIMEOUT, Accelerate, SettingsV2, SettingsV3, process_count
from sayso.compat.lamorel.shares import shares
from sayso.compat.launch.files import LaunchFile, read_launch_file
from sayso.compat.launch.script import PORT
from sayso.distributed.failure import LostWorker
from sayso.distributed.launch import Rendezvous
from sayso.distributed.ranks import LOOPBACK, RankInfo
from sayso.distributed.rendezvous import open_store
from sayso.errors import UsageError

MEETING_TIMEOUT = 300.0  # for v0.2 configs without gloo_timeout

_ADVICE_V2 = (
    "Start one launcher for each lamorel_args.accelerate_args.machine_rank from 0 to {last}, "
    "or run alone with lamorel_args.accelerate_args.num_machines=1."
)
_ADVICE_V3 = (
    "Start {total} launchers in all, one of them on {host}, "
    "or run alone with lamorel_args.distributed_setup_args.multinode=false."
)


@dataclass(frozen=True)
class Part:
    ranks: range
    rendezvous: Rendezvous | None = None  # None for a free port on loopback
    timeout: float = TIMEOUT
    advice: str = ""  # empty where this is the only launcher
    experiment: str = ""
    variables: dict[str, str] = field(default_factory=dict)


def part_v2(settings: SettingsV2, folder: Path) -> Part:
    flags, total = settings.accelerate_args, process_count(settings)
    file = _accelerate_file(flags, folder)
    machines = flags.num_machines or file.num_machines
    machine = file.machine_rank if flags.machine_rank is None else flags.machine_rank
    if machines > total or machine >= machines:
        raise UsageError(
            f"lamorel_args.accelerate_args.num_machines ({machines}) must be at most the number of "
            f"processes ({total}), and machine_rank ({machine}) must be below it."
        )
    ranks, variables = shares(total, machines)[machine], _accelerate_variables(flags, file)
    if machines == 1:
        rendezvous = (
            Rendezvous(LOOPBACK, flags.main_process_port, total, 0) if flags.main_process_port else None
        )
        return Part(ranks, rendezvous, variables=variables)
    host = flags.main_process_ip or file.main_process_ip or LOOPBACK
    rendezvous = Rendezvous(
        host, flags.main_process_port or file.main_process_port or PORT, total, ranks.start
    )
    timeout = settings.gloo_timeout or MEETING_TIMEOUT
    return Part(ranks, rendezvous, timeout, _ADVICE_V2.format(last=machines - 1), variables=variables)


def _accelerate_file(flags: Accelerate, folder: Path) -> LaunchFile:
    if flags.config_file is None:
        return LaunchFile()
    file, _ = read_launch_file(folder / flags.config_file)
    if file.distributed_type in ("deepspeed", "fsdp"):
        raise UsageError(
            f"{flags.config_file} has distributed_type {file.distributed_type}, but Lamorel's LLM processes "
            "hold whole copies. Use MULTI_GPU, with model_parallelism_size for a large model."
        )
    return file


def _accelerate_variables(flags: Accelerate, file: LaunchFile) -> dict[str, str]:
    variables: dict[str, str] = {}
    precision = file.mixed_precision if flags.mixed_precision is None else flags.mixed_precision
    if precision:  # for the script's own Accelerator
        variables["ACCELERATE_MIXED_PRECISION"] = precision
    if flags.num_cpu_threads_per_process:
        variables["OMP_NUM_THREADS"] = str(flags.num_cpu_threads_per_process)
    gpus = file.gpu_ids if flags.gpu_ids is None else flags.gpu_ids
    if file.use_cpu if flags.cpu is None else flags.cpu:
        variables[VISIBLE] = ""
    elif gpus != "all":
        variables[VISIBLE] = str(gpus).strip("[]").replace(" ", "")
    return variables


def part_v3(settings: SettingsV3, held: ExitStack) -> Part:
    """With `multinode`, each launcher starts one process, and ranks go in the order of arrival."""
    setup, total = settings.distributed_setup_args, process_count(settings)
    if not setup.multinode or total == 1:
        return Part(range(total))
    host, port = setup.multinode_args.main_process_ip, setup.multinode_args.main_process_port
    if host is None or port is None:
        raise UsageError(
            "With multinode, lamorel_args.distributed_setup_args.multinode_args needs "
            "main_process_ip and main_process_port."
        )
    advice = _ADVICE_V3.format(total=total, host=host)
    try:
        rank = _draw_rank(host, port, setup.init_timeout, held)
    except LostWorker as error:
        raise LostWorker(f"{error}\n{advice}") from None
    if rank >= total:
        raise UsageError(
            f"The run at {host}:{port} has its {total} processes. Choose another main_process_port."
        )
    experiment = str(setup.multinode_args.experiment_id)
    return Part(
        range(rank, rank + 1), Rendezvous(host, port, total, rank), setup.init_timeout, advice, experiment
    )


def _draw_rank(host: str, port: int, timeout: float, held: ExitStack) -> int:
    """Only the first launcher on `host` can bind the datagram port, which is a lock and is never read."""
    claim = held.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    try:
        claim.bind((host, port))
    except OSError:
        return open_store(RankInfo(rank=1, host=host, port=port), timeout).add("lamorel/launchers", 1)
    return 0
