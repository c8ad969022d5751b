"""`sayso launch`: run a user's script in as many processes as a launch file asks for.

With `--as`, each process runs this module first, so that `import trl` or `import trlx` gives sayso's.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch.distributed as dist

from sayso.compat.launch.files import (
    PORT,
    VISIBLE,
    LaunchFile,
    LaunchSettings,
    accelerate_variables,
    count_gpus,
    read_launch_file,
)
from sayso.compat.removed_apis import restore_removed_apis
from sayso.distributed.failure import WorkerError
from sayso.distributed.group import join
from sayso.distributed.launch import Rendezvous, check_workers, run_script
from sayso.distributed.ranks import LOOPBACK, find_rank_info, launched
from sayso.distributed.worker import run_as_main
from sayso.errors import SaysoError, UsageError, one_of


def launch_script(
    script: str | Path,
    args: Sequence[str] = (),
    *,
    config_file: str | Path | None = None,
    run_as: str | None = None,
    workers: int | None = None,
) -> int:
    """Run the script in every worker, and return the exit status.

    Args:
        run_as: the library whose name the script imports, "trl" or "trlx".
        workers: over all machines; overrides the file's `num_processes`.
    """
    if not Path(script).is_file():
        raise UsageError(f"There is no script {script}.")
    file, settings = read_launch_file(config_file) if config_file else (LaunchFile(), LaunchSettings())
    arguments = [str(script), *args]
    if run_as:
        arguments = ["-m", __name__, one_of("--as", run_as, ("trl", "trlx")), *arguments]
    cpu = file.distributed_type == "multi_cpu" or (file.use_cpu and file.distributed_type != "deepspeed")
    precision = "bf16" if settings.precision == "bfloat16" else None
    variables = settings.variables() | accelerate_variables(precision, cpu, file.gpu_ids)
    if launched():  # torchrun or srun has started the workers already, and this process is one of them
        # srun serves no store, so worker 0 must. torchrun sets this variable itself.
        rank = find_rank_info().variables() | {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        os.execve(sys.executable, [sys.executable, *arguments], {**rank, **os.environ, **variables})
    here, rendezvous = _plan(file, workers, count_gpus(variables.get(VISIBLE)))
    try:
        run_script(arguments, workers=here, variables=[variables] * here, rendezvous=rendezvous)
    except WorkerError as error:
        print(error, file=sys.stderr)
        return error.status
    return 0


def _plan(file: LaunchFile, workers: int | None, gpus: int) -> tuple[int, Rendezvous | None]:
    """The number of workers on this machine, and the address that it shares with any other machines."""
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
    if file.num_machines == 1:
        return here, None
    host, port = file.main_process_ip or LOOPBACK, file.main_process_port or PORT
    return here, Rendezvous(host, port, workers, file.machine_rank * here)


def run_as_library(name: str, arguments: list[str]) -> None:
    """In a worker: run a script that was written for the library `name`."""
    # Asking about GPUs must not start CUDA, or the script's own CUDA_VISIBLE_DEVICES would come too late.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # These import transformers, which the launcher itself does not need.
    from sayso.compat.classic.engine import TIMEOUT
    from sayso.compat.classic.loading import translate_all_loading

    stand_in(name)
    restore_removed_apis()
    translate_all_loading()
    with join(TIMEOUT), _keep_process_group():  # so that an error in one process is reported as that error
        run_as_main(arguments)


def stand_in(name: str) -> None:
    """Register `sayso.compat.NAME` and all its submodules under the original library's name."""
    importlib.import_module(package := f"sayso.compat.{name}")
    for path in [path for path in sys.modules if f"{path}.".startswith(f"{package}.")]:
        sys.modules[path.removeprefix("sayso.compat.")] = sys.modules[path]


def _keep_process_group() -> AbstractContextManager[None]:
    """Ignore a script's calls to create and destroy the default process group, which exists already."""
    from sayso.model.packing.hf_forward import Patch, patched

    destroy = dist.destroy_process_group

    def destroy_own(group: dist.ProcessGroup | None = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    patches: list[Patch] = [
        (dist, "init_process_group", lambda *_, **__: None),
        (dist, "destroy_process_group", destroy_own),
    ]
    return patched(patches if dist.is_initialized() else [])


if __name__ == "__main__":
    try:
        run_as_library(sys.argv[1], sys.argv[2:])
    except SaysoError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
