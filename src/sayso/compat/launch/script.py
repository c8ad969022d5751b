"""`sayso launch`: a user's script in as many processes as a launch file asks for."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sayso.compat.launch.files import LaunchFile, LaunchSettings, read_launch_file
from sayso.distributed.failure import WorkerError
from sayso.distributed.ranks import LOOPBACK, find_rank_info, launched
from sayso.errors import UsageError

PORT = 29500  # accelerate's default


def launch_script(
    script: str | Path,
    args: Sequence[str] = (),
    *,
    config_file: str | Path | None = None,
    run_as: str | None = None,
    workers: int | None = None,
) -> int:
    """Runs the script in every worker, and returns the exit status.

    Args:
        run_as: the library whose name the script imports, "trl" or "trlx".
        workers: over all machines; overrides the file's `num_processes`.
    """
    if not Path(script).is_file():
        raise UsageError(f"There is no script {script}.")
    file, settings = read_launch_file(config_file) if config_file else (LaunchFile(), LaunchSettings())
    arguments = [str(script), *args]
    if run_as:
        arguments = ["-m", "sayso.compat.launch.run", run_as, *arguments]
    variables = _variables(file, settings)
    gpus = _count_gpus(variables.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:  # else a script's Accelerator would not join the other workers
        variables["ACCELERATE_USE_CPU"] = "true"
    if launched():  # torchrun or srun has made the workers already, and this process is one of them
        # srun keeps no store, so worker 0 must. torchrun sets this variable itself.
        place = find_rank_info().variables() | {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        os.execve(sys.executable, [sys.executable, *arguments], {**place, **os.environ, **variables})
    try:
        _start(arguments, file, variables, workers, gpus)
    except WorkerError as error:
        print(error, file=sys.stderr)
        return error.status
    return 0


def _variables(file: LaunchFile, settings: LaunchSettings) -> dict[str, str]:
    """A script's own Accelerator reads the ACCELERATE_ variables. It is never told to use DeepSpeed."""
    variables = settings.variables()
    if settings.precision == "bfloat16":
        variables["ACCELERATE_MIXED_PRECISION"] = "bf16"
    if file.distributed_type == "multi_cpu" or (file.use_cpu and file.distributed_type != "deepspeed"):
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif file.gpu_ids != "all":
        variables["CUDA_VISIBLE_DEVICES"] = str(file.gpu_ids).strip("[]").replace(" ", "")
    return variables


def _count_gpus(visible: str | None) -> int:
    import torch

    found = torch.cuda.device_count()
    return found if visible is None else min(found, len(visible.split(",")) if visible else 0)


def _start(
    arguments: list[str], file: LaunchFile, variables: dict[str, str], workers: int | None, gpus: int
) -> None:
    from sayso.distributed.launch import Rendezvous, check_workers, run_script

    if workers is None:
        workers = (
            1 if file.distributed_type == "no" else file.num_processes or max(gpus, 1) * file.num_machines
        )
    here, spare = divmod(workers, file.num_machines)
    if spare or file.machine_rank >= file.num_machines:
        raise UsageError(
            f"With num_machines={file.num_machines}, the number of workers ({workers}) must be a multiple "
            f"of it, and machine_rank ({file.machine_rank}) must be below it."
        )
    check_workers(here)
    if 0 < gpus < here:
        raise UsageError(
            f"{here} workers on this machine need a GPU each, but it has {gpus}. "
            "Lower num_processes or --workers."
        )
    rendezvous = None
    if file.num_machines > 1:
        address = (file.main_process_ip or LOOPBACK, file.main_process_port or PORT)
        rendezvous = Rendezvous(*address, workers, file.machine_rank * here)
    run_script(arguments, workers=here, variables=[variables] * here, rendezvous=rendezvous)
