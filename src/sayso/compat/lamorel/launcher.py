"""`python -m lamorel_launcher.launch`: a Hydra application that runs a script in every process."""

import argparse
import os
import socket
import sys
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from sayso.compat.lamorel import run
from sayso.compat.lamorel.data_parallel import shares
from sayso.compat.lamorel.gpus import assign_gpus
from sayso.compat.lamorel.plugins import lamorel_logger
from sayso.compat.lamorel.settings import (
    TIMEOUT,
    Accelerate,
    LaunchInfo,
    Settings,
    SettingsV2,
    SettingsV3,
    process_count,
    read_settings,
)
from sayso.compat.launch.files import PORT, LaunchFile, accelerate_variables, read_launch_file
from sayso.distributed.failure import LostWorker
from sayso.distributed.launch import Rendezvous, run_script
from sayso.distributed.ranks import LOOPBACK, RankInfo
from sayso.distributed.rendezvous import open_store
from sayso.errors import SaysoError, UsageError
from sayso.importing import import_extra

JOIN_TIMEOUT = 300.0  # seconds, for v0.2 configs without gloo_timeout

_ADVICE_V2 = (
    "Start one launcher for each lamorel_args.accelerate_args.machine_rank from 0 to {last}, "
    "or run alone with lamorel_args.accelerate_args.num_machines=1."
)
_ADVICE_V3 = (
    "Start {total} launchers in all, one of them on {host}, "
    "or run alone with lamorel_args.distributed_setup_args.multinode=false."
)
_USAGE = "python -m lamorel_launcher.launch --config-path DIR --config-name NAME rl_script_args.path=SCRIPT"


@dataclass(frozen=True)
class Plan:
    """Which of a run's processes this launcher starts, and how they find the others."""

    ranks: range
    variables: dict[str, str]
    rendezvous: Rendezvous | None = None  # None for a free port on loopback
    timeout: float = TIMEOUT  # for the other launchers to join
    advice: str = ""  # what to do if they do not; empty where this is the only launcher
    experiment: str = ""


def main() -> None:
    # Asking about GPUs must not start CUDA, or a later CUDA_VISIBLE_DEVICES would come too late.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        _start_hydra()
    except (SaysoError, KeyboardInterrupt) as error:
        _exit(error)


def _start_hydra() -> None:
    hydra = import_extra("hydra", "lamorel")
    parser = argparse.ArgumentParser(allow_abbrev=False, usage=_USAGE)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    given, rest = parser.parse_known_args()
    if given.config_path is None or given.config_name is None:
        raise UsageError(f"Give a config's folder and name: {_USAGE}")
    folder = Path(given.config_path).expanduser().absolute()
    name = given.config_name.removesuffix(".yaml")
    if not (folder / f"{name}.yaml").is_file():
        raise UsageError(f"There is no config {folder / name}.yaml.")
    flags = [f"--config-path={folder}", f"--config-name={name}"]
    sys.argv[1:] = [*flags, *rest]

    def launch(config: Any) -> None:
        try:
            _launch(config, folder, flags)
        except SaysoError as error:  # Hydra would add a traceback
            _exit(error)

    # Scripts name no version_base, so their configs are read by the laxer rules of 1.1.
    warnings.filterwarnings("ignore", "Future Hydra versions will no longer change working directory")
    with warnings.catch_warnings(action="ignore"):
        application = hydra.main(version_base="1.1", config_path=None)(launch)
    application()


def _exit(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        sys.exit(130)
    print(error, file=sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else getattr(error, "status", 1))


def _launch(config: Any, folder: Path, flags: list[str]) -> None:
    from hydra.core.hydra_config import HydraConfig

    hydra = HydraConfig.get()
    os.chdir(hydra.runtime.cwd)  # the rules of 1.1 have moved to the output folder
    settings = read_settings(config.get("lamorel_args"))
    settings.apply_log_level()
    script = _script(config, Path(hydra.runtime.cwd))
    as_typed: Any = OmegaConf.to_container(hydra.overrides, resolve=False)
    own = [override for override in as_typed["hydra"] if not override.startswith(("hydra.mode", "hydra.run"))]
    arguments = [script, *as_typed["task"], *own, "hydra.run.dir=."]
    with ExitStack() as resources:
        if isinstance(settings, SettingsV2):
            plan = plan_v2(settings, folder)
            arguments.append(f"++lamorel_args.accelerate_args.num_processes={process_count(settings)}")
        else:
            plan = plan_v3(settings, resources)
        os.environ.update(plan.variables)
        assign_gpus(settings, plan.ranks)
        if plan.advice:
            others = [rank for rank in range(process_count(settings)) if rank not in plan.ranks]
            message = "This launcher starts the ranks %s, and waits up to %g s for the ranks %s. %s"
            lamorel_logger.warning(message, list(plan.ranks), plan.timeout, others, plan.advice)
        run_script(
            ["-m", run.__name__, *arguments, *flags],
            workers=len(plan.ranks),
            variables=_process_variables(settings, plan, hydra.runtime.cwd),
            rendezvous=plan.rendezvous,
            cwd=hydra.runtime.output_dir,
        )


def _script(config: Any, start: Path) -> str:
    path = OmegaConf.select(config, "rl_script_args.path")
    if not path:
        raise UsageError("Name the script to run: rl_script_args.path=SCRIPT")
    script = start / Path(str(path)).expanduser()
    if not script.is_file():
        raise UsageError(f"rl_script_args.path: there is no script {script}.")
    return str(script)


def _process_variables(settings: Settings, plan: Plan, start: str) -> list[dict[str, str]]:
    """The environment of each process."""
    info = LaunchInfo(
        start_folder=start, join_timeout=plan.timeout, advice=plan.advice, experiment=plan.experiment
    )
    common = info.variables() | {"HYDRA_FULL_ERROR": "1"}  # else Hydra would turn an error into a bare exit
    if "OMP_NUM_THREADS" in os.environ:
        return [common] * len(plan.ranks)
    # RL and LLM processes take turns, so each of the two kinds divides all the cores.
    is_rl = [rank < settings.distributed_setup_args.n_rl_processes for rank in plan.ranks]
    return [
        common | {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // is_rl.count(kind), 1))}
        for kind in is_rl
    ]


def plan_v2(settings: SettingsV2, folder: Path) -> Plan:
    """Each of `num_machines` launchers starts a nearly equal share of the ranks."""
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
        port = flags.main_process_port
        return Plan(ranks, variables, Rendezvous(LOOPBACK, port, total, 0) if port else None)
    host = flags.main_process_ip or file.main_process_ip or LOOPBACK
    port = flags.main_process_port or file.main_process_port or PORT
    timeout, advice = settings.gloo_timeout or JOIN_TIMEOUT, _ADVICE_V2.format(last=machines - 1)
    return Plan(ranks, variables, Rendezvous(host, port, total, ranks.start), timeout, advice)


def _accelerate_file(flags: Accelerate, folder: Path) -> LaunchFile:
    if flags.config_file is None:
        return LaunchFile()
    file, _ = read_launch_file(folder / flags.config_file)
    if file.distributed_type in ("deepspeed", "fsdp"):
        raise UsageError(
            f"{flags.config_file} has distributed_type {file.distributed_type}, but Lamorel's LLM processes "
            "each hold the whole model. Use MULTI_GPU, with model_parallelism_size for a large model."
        )
    return file


def _accelerate_variables(flags: Accelerate, file: LaunchFile) -> dict[str, str]:
    """The variables for the script's own Accelerator. A flag in the config wins over accelerate's file."""
    variables = accelerate_variables(
        (file.mixed_precision if flags.mixed_precision is None else flags.mixed_precision) or None,
        file.use_cpu if flags.cpu is None else flags.cpu,
        file.gpu_ids if flags.gpu_ids is None else flags.gpu_ids,
    )
    if flags.num_cpu_threads_per_process:
        variables["OMP_NUM_THREADS"] = str(flags.num_cpu_threads_per_process)
    return variables


def plan_v3(settings: SettingsV3, resources: ExitStack) -> Plan:
    """With `multinode`, each launcher starts one process, and ranks go in the order of arrival."""
    setup, total = settings.distributed_setup_args, process_count(settings)
    if not setup.multinode or total == 1:
        return Plan(range(total), accelerate_variables())
    host, port = setup.multinode_args.main_process_ip, setup.multinode_args.main_process_port
    if host is None or port is None:
        raise UsageError(
            "With multinode, lamorel_args.distributed_setup_args.multinode_args needs "
            "main_process_ip and main_process_port."
        )
    advice = _ADVICE_V3.format(total=total, host=host)
    try:
        rank = _claim_rank(host, port, setup.init_timeout, resources)
    except LostWorker as error:
        raise LostWorker(f"{error}\n{advice}") from None
    if rank >= total:
        raise UsageError(
            f"The run at {host}:{port} has its {total} processes. Choose another main_process_port."
        )
    experiment = str(setup.multinode_args.experiment_id)
    ranks, rendezvous = range(rank, rank + 1), Rendezvous(host, port, total, rank)
    return Plan(ranks, accelerate_variables(), rendezvous, setup.init_timeout, advice, experiment)


def _claim_rank(host: str, port: int, timeout: float, resources: ExitStack) -> int:
    """Take the next free rank. Rank 0 goes to the launcher that binds the UDP port, which is only a lock."""
    claim = resources.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    try:
        claim.bind((host, port))
    except OSError:
        return open_store(RankInfo(rank=1, host=host, port=port), timeout).add("lamorel/launchers", 1)
    return 0
