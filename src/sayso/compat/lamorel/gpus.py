"""Which GPUs each LLM process gets. Ids are plain ints that count the visible GPUs, as accelerate wants."""

import os
from collections.abc import Sequence

import torch

from sayso.compat.lamorel.settings import UNNAMED, Settings, SettingsV2, SettingsV3, model_ranks
from sayso.compat.launch.files import VISIBLE
from sayso.errors import UsageError


def assign_gpus(
    settings: Settings, local_ranks: Sequence[int], chosen_by_script: bool = False
) -> dict[int, list[int]]:
    """The GPUs of each LLM process among `local_ranks`, by rank. An empty list means the CPU.

    Args:
        local_ranks: the ranks that see the same GPUs as this process.
        chosen_by_script: the script has set this process's CUDA_VISIBLE_DEVICES itself.
    """
    if isinstance(settings, SettingsV2):
        return _equal_blocks(settings, local_ranks)
    return _as_listed(settings, local_ranks, chosen_by_script)


def _equal_blocks(settings: SettingsV2, local_ranks: Sequence[int]) -> dict[int, list[int]]:
    ranks = [rank for rank in model_ranks(settings)[UNNAMED] if rank in local_ranks]
    wanted = settings.llm_args.parallelism
    if not wanted.use_gpu or not ranks:
        return {rank: [] for rank in ranks}
    block = torch.cuda.device_count() // len(ranks)
    if not block:
        lower = "Lower lamorel_args.distributed_setup_args.n_llm_processes, or set"
        advice = lower if torch.cuda.device_count() else "Set"
        raise UsageError(
            f"Each LLM process needs a GPU of its own. This machine runs {len(ranks)}, and {_found()}. "
            f"{advice} lamorel_args.llm_args.parallelism.use_gpu=false."
        )
    used = min(block, wanted.model_parallelism_size)
    return {rank: list(range(index * block, index * block + used)) for index, rank in enumerate(ranks)}


def _as_listed(
    settings: SettingsV3, local_ranks: Sequence[int], chosen_by_script: bool
) -> dict[int, list[int]]:
    setup, found = settings.distributed_setup_args, torch.cuda.device_count()
    assigned = {}
    for name, ranks in model_ranks(settings).items():
        listed = setup.llm_processes[name].devices_per_process
        key = f"lamorel_args.distributed_setup_args.llm_processes.{name}.devices_per_process"
        for rank in set(ranks) & set(local_ranks):
            entry = "cpu" if listed == "cpu" else listed[rank - ranks.start]
            devices = entry if isinstance(entry, list) else [entry]
            ids = [device for device in devices if isinstance(device, int)]
            if chosen_by_script and len(ids) == found:
                ids = list(range(found))
            if ids and max(ids) >= found:
                raise UsageError(f"{key} asks for GPU {max(ids)}, but {_found()}. List those, or cpu.")
            if not ids and setup.backend == "nccl":
                raise UsageError(
                    f"{key} has a process on the CPU, where nccl does not work. "
                    "Set lamorel_args.distributed_setup_args.backend=gloo."
                )
            assigned[rank] = ids
    return assigned


def _found() -> str:
    gpus = ", ".join(f"cuda:{index}" for index in range(torch.cuda.device_count())) or "none"
    return f"the GPUs found are: {gpus}" + (
        f" ({VISIBLE}={os.environ[VISIBLE]})" if VISIBLE in os.environ else ""
    )
