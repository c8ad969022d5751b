"""Choosing devices and precision from what the hardware supports."""

from collections.abc import Sequence
from typing import Any

import torch

from sayso.errors import UsageError

Device = str | int | torch.device
PRECISIONS = ("auto", "float32", "bfloat16")


def present() -> list[torch.device]:
    """This machine's devices, the best first."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus + [torch.device("mps", 0)] * torch.backends.mps.is_available() + [torch.device("cpu")]


def resolve(device: Device | Sequence[Device]) -> list[torch.device]:
    """The devices that a name, an index or a list of them stands for."""
    names = [device] if isinstance(device, Device) or not isinstance(device, Sequence) else device
    if not names:
        raise UsageError("device is an empty list.")
    return list(dict.fromkeys(map(_resolve_one, names)))


def _resolve_one(name: Device) -> torch.device:
    devices = present()
    kind, _, index = str(name).strip().lower().partition(":")
    if kind.isdigit():
        kind, index = "gpu", kind
    if kind == "auto" or (kind == "gpu" and devices[0].type != "cpu"):
        kind = devices[0].type
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "cuda" and not index and devices[0].type == "cuda":
        index = str(torch.cuda.current_device())
    for device in devices:
        if (device.type, str(device.index)) == (kind, index or "0"):
            return device
    raise UsageError(f"There is no device {name!r}. This machine has: {', '.join(map(str, devices))}.")


def choose_precision(precision: str, devices: Sequence[torch.device]) -> str:
    """Resolve "auto" to bfloat16 only where it is native. Emulated, it is much slower than float32."""
    if precision != "auto":
        return precision
    return "bfloat16" if all(map(_has_bfloat16, devices)) else "float32"


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # torch and oneDNN can each be held to older instructions than the processor has.
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def device_map(model: Any, devices: Sequence[torch.device]) -> dict[str, Any]:
    """Assign the model's blocks evenly to the devices."""
    from accelerate import infer_auto_device_map
    from accelerate.utils import get_balanced_memory, get_max_memory

    free = get_max_memory()
    names = [device.index if device.type == "cuda" else device.type for device in devices]
    whole = list(model._no_split_modules or [])
    memory = get_balanced_memory(model, {name: free[name] for name in names}, whole)
    placement = infer_auto_device_map(model, memory, whole)
    if "disk" in placement.values():
        raise UsageError(f"The model does not fit in the free memory of {', '.join(map(str, devices))}.")
    return placement
