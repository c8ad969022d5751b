"""Reading accelerate and DeepSpeed launch files. Neither tool's launcher is used."""

import json
import logging
import os
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from sayso.errors import UsageError

log = logging.getLogger("sayso")

LARGEST_FILE = 1_000_000  # bytes
PORT = 29500  # accelerate's default
VISIBLE = "CUDA_VISIBLE_DEVICES"

# Each table maps a key of the file to a field of LaunchFile.
_ACCELERATE = {
    **{key: key for key in ("distributed_type", "num_processes", "num_machines", "machine_rank")},
    **{key: key for key in ("main_process_ip", "main_process_port", "gpu_ids", "use_cpu", "mixed_precision")},
    "fp16": "fp16",  # what mixed_precision was in early files
    "deepspeed_config.deepspeed_config_file": "deepspeed_file",
    "deepspeed_config.zero_stage": "stage",
    "deepspeed_config.offload_optimizer_device": "offload_optimizer",
    "deepspeed_config.offload_param_device": "offload_parameters",
    "deepspeed_config.zero3_save_16bit_model": "save_16bit",
    "deepspeed_config.gradient_accumulation_steps": "accumulation",
    "deepspeed_config.gradient_clipping": "clip",
    "fsdp_config.fsdp_offload_params": "fsdp_offload",
    "fsdp_config.fsdp_sharding_strategy": "fsdp_strategy",
    "fsdp_config.fsdp_reshard_after_forward": "fsdp_strategy",
}
_DEEPSPEED = {
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "zero_optimization.stage": "stage",
    "zero_optimization.offload_optimizer.device": "offload_optimizer",
    "zero_optimization.offload_param.device": "offload_parameters",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save": "save_16bit",
    "gradient_accumulation_steps": "accumulation",
    "gradient_clipping": "clip",
    "train_batch_size": "batch",
    "train_micro_batch_size_per_gpu": "micro_batch",
}
_WITHOUT_EFFECT = """
    compute_environment main_training_function rdzv_backend same_network downcast_bf16 tpu_* debug
    enable_cpu_affinity *.deepspeed_multinode_launcher *.zero3_init_flag fsdp_config.fsdp_* steps_per_print
    wall_clock_breakdown zero_allow_untested_optimizer *.overlap_comm *.contiguous_gradients *.sub_group_size
    *_bucket_size *.allgather_partitions *.reduce_scatter *.round_robin_gradients *.stage3_* *.pin_memory
    fp16.*scale* fp16.hysteresis ipex_config
""".split()  # noqa: SIM905
_WARNED = {
    "optimizer": "the script's optimiser is used",
    "scheduler": "the script's schedule is used",
    "dynamo_config": "models are not compiled",
    "dynamo_backend": "models are not compiled",
}
_CASE_SENSITIVE = ("deepspeed_file", "main_process_ip", "gpu_ids")
_FSDP_STAGES = {"full_shard": 3, True: 3, None: 3, "shard_grad_op": 2, False: 2, "no_shard": 0}


class LaunchFile(BaseModel):
    """The settings in the launch files. None stands for absent or "auto"."""

    distributed_type: Literal["no", "multi_gpu", "multi_cpu", "fsdp", "deepspeed"] = "no"
    num_processes: PositiveInt | None = None
    num_machines: PositiveInt = 1
    machine_rank: NonNegativeInt = 0
    main_process_ip: str | None = None
    main_process_port: int | None = Field(default=None, ge=0, le=65535)
    gpu_ids: str | int | list[int] = "all"
    use_cpu: bool = False
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None
    bf16: bool | None = None
    fp16: bool | None = None
    deepspeed_file: str | None = None
    stage: int | None = Field(default=None, ge=0, le=3)
    offload_optimizer: Literal["none", "cpu"] | None = None
    offload_parameters: Literal["none", "cpu"] | None = None
    fsdp_offload: bool = False
    fsdp_strategy: Literal["full_shard", "shard_grad_op", "no_shard", True, False] | None = None
    save_16bit: bool = False
    accumulation: PositiveInt | None = None
    clip: NonNegativeFloat | None = None
    batch: PositiveInt | None = None
    micro_batch: PositiveInt | None = None


class LaunchSettings(BaseModel, frozen=True):
    """What a launch file asks of a trainer. None leaves the script's own value."""

    shard: bool = False  # ZeRO stages 1 to 3, or FSDP
    reshard: bool = True  # free each block after its forward pass, and shard the reference too (stage 3)
    offload: bool = False
    precision: Literal["auto", "float32", "bfloat16"] | None = None
    accumulation: int | None = None
    clip: float | None = None
    save_16bit: bool = False  # save models in the dtype that they compute in
    batch: int | None = None
    micro_batch: int | None = None

    def check_batch(self, micro_batch: int, accumulation: int, workers: int) -> None:
        """Warn if the file's batch sizes differ from the script's, which are the ones used."""
        sizes = [
            ("train_micro_batch_size_per_gpu", self.micro_batch, micro_batch),
            ("train_batch_size", self.batch, micro_batch * accumulation * workers),
        ]
        for key, expected, used in sizes:
            if expected not in (None, used):
                log.warning("The launch file has %s=%d, but the script's %d is used.", key, expected, used)

    def variables(self) -> dict[str, str]:
        return {"SAYSO_LAUNCH": self.model_dump_json()}


def launch_settings() -> LaunchSettings:
    """In a worker: what `sayso launch` was asked for. The defaults in any other process."""
    return LaunchSettings.model_validate_json(os.environ.get("SAYSO_LAUNCH", "{}"))


def accelerate_variables(
    precision: str | None = None, cpu: bool = False, gpu_ids: str | int | list[int] = "all"
) -> dict[str, str]:
    """The environment variables for a script's own `Accelerator`. They never switch DeepSpeed on."""
    variables = {"ACCELERATE_MIXED_PRECISION": precision} if precision else {}
    if cpu or gpu_ids != "all":
        variables[VISIBLE] = "" if cpu else str(gpu_ids).strip("[]").replace(" ", "")
    if not count_gpus(variables.get(VISIBLE)):  # else the Accelerator would not join the other workers
        variables["ACCELERATE_USE_CPU"] = "true"
    return variables


def count_gpus(visible: str | None) -> int:
    """How many GPUs a worker has if its CUDA_VISIBLE_DEVICES is `visible`. None leaves that as it is."""
    found = torch.cuda.device_count()
    return found if visible is None else min(found, len(visible.split(",")) if visible else 0)


def read_launch_file(path: str | Path) -> tuple[LaunchFile, LaunchSettings]:
    """Read an accelerate file with the DeepSpeed file that it names, or a DeepSpeed file alone."""
    content = _parse(Path(path))
    if "distributed_type" not in content and any(key.split(".")[0] in content for key in _DEEPSPEED):
        file = _validate(path, content, _DEEPSPEED, {"distributed_type": "deepspeed", "stage": 0})
    else:
        file = _validate(path, content, _ACCELERATE, {})
    if file.deepspeed_file:
        named = _validate(file.deepspeed_file, _parse(Path(file.deepspeed_file)), _DEEPSPEED, {})
        file = _merge(path, file, named)
    return file, _settings(path, file)


def _parse(path: Path) -> dict:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError(f"it is over {LARGEST_FILE:,} bytes")
        content = (json.loads if path.suffix.lower() == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the launch file {path.absolute()}: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"The launch file {path} must hold `key: value` settings.")
    return content


def _leaves(
    path: str | Path, content: dict, table: dict[str, str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Yield the table's keys that are set, with their values. Refuse any other key that could matter."""
    for name, value in content.items():
        key = f"{prefix}{name}"
        if value in (None, "auto", {}, []):
            continue
        if key in table:
            yield key, value
        elif isinstance(value, dict) and any(known.startswith(f"{key}.") for known in table):
            yield from _leaves(path, value, table, f"{key}.")
        elif key in _WARNED:
            if value not in ("NO", "no", False):
                log.warning("%s: %s has no effect: %s.", path, key, _WARNED[key])
        elif not any(fnmatch(key, pattern) for pattern in _WITHOUT_EFFECT):
            raise UsageError(f"{path}: the key {key} is not supported. Correct or remove it.")


def _validate(path: str | Path, content: dict, table: dict[str, str], defaults: dict) -> LaunchFile:
    fields, keys = dict(defaults), {}
    for key, value in _leaves(path, content, table):
        field = table[key]
        if value is False and field in ("distributed_type", "mixed_precision"):
            value = "no"  # YAML reads a bare `no` as false
        fields[field] = value.lower() if isinstance(value, str) and field not in _CASE_SENSITIVE else value
        keys[field] = key
    try:
        return LaunchFile(**fields)
    except ValidationError as error:
        problem = error.errors()[0]
        given = f" is {problem['input']!r}" if isinstance(problem["input"], str | int | float) else ""
        raise UsageError(f"{path}: {keys[str(problem['loc'][0])]}{given}: {problem['msg']}.") from None


def _merge(path: str | Path, inline: LaunchFile, named: LaunchFile) -> LaunchFile:
    stated = named.model_dump(exclude_unset=True)
    for key, field in _ACCELERATE.items():
        if field in stated and field in inline.model_fields_set and stated[field] != getattr(inline, field):
            values = f"{getattr(inline, field)}, but {inline.deepspeed_file} says {stated[field]}"
            raise UsageError(f"{path}: {key} is {values}. Set it in one place.")
    return inline.model_copy(update={"stage": inline.stage or 0} | stated)


def _settings(path: str | Path, file: LaunchFile) -> LaunchSettings:
    stages = {"fsdp": _FSDP_STAGES[file.fsdp_strategy], "deepspeed": 2 if file.stage is None else file.stage}
    stage = stages.get(file.distributed_type, 0)
    offload = file.fsdp_offload or "cpu" in (file.offload_optimizer, file.offload_parameters)
    if offload and not stage:
        raise UsageError(f"{path}: CPU offload needs sharding. Choose FSDP, or a ZeRO stage from 1 to 3.")
    return LaunchSettings(
        shard=stage > 0,
        reshard=stage not in (1, 2),
        offload=offload,
        precision=_precision(path, file),
        clip=file.clip or None,
        **file.model_dump(include={"accumulation", "save_16bit", "batch", "micro_batch"}),
    )


def _precision(path: str | Path, file: LaunchFile) -> Literal["auto", "float32", "bfloat16"]:
    enabled = {"bf16": file.bf16, "fp16": file.fp16}
    asked = {name for name, on in enabled.items() if on} | ({file.mixed_precision} - {None})
    if len(asked) > 1 or enabled.get(str(file.mixed_precision)) is False:
        raise UsageError(f"{path}: mixed_precision, bf16.enabled and fp16.enabled disagree. Set one of them.")
    if "fp16" in asked:
        log.warning("%s: in place of fp16, models run in bfloat16 where it is fast, else in float32.", path)
        return "auto"
    return "bfloat16" if "bf16" in asked else "float32"
