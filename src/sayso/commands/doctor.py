"""`sayso doctor`: what is installed, what would be used, and whether two processes can talk."""

import platform
from importlib import metadata

import torch
import torch.distributed as dist

from sayso import __version__
from sayso.distributed.group import join
from sayso.distributed.launch import run_workers
from sayso.distributed.rendezvous import backend
from sayso.errors import SaysoError

PACKAGES = ("torch", "transformers", "peft", "accelerate", "gymnasium", "minigrid", "bitsandbytes")
TIMEOUT = 60.0  # seconds


def diagnose() -> list[tuple[str, str]]:
    """The lines of the report, each as a label and a text."""
    from sayso.model import devices  # here, to spare the two workers the import of transformers

    present = devices.present()
    rows = [("sayso", __version__), ("python", f"{platform.python_version()} on {platform.platform()}")]
    rows += [(package, _version(package)) for package in PACKAGES]
    rows += [("device", _describe(device)) for device in present]
    rows.append(("precision", f"{devices.choose_precision('auto', present[:1])} on {present[0]}"))
    return [*rows, ("exchange", _try_exchange("auto" if torch.cuda.device_count() > 1 else "cpu"))]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{device}: {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}"
    if device.type == "cpu":
        return f"cpu: {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    return str(device)


def _try_exchange(device: str) -> str:
    try:
        total = run_workers(_add_up, device, workers=2, timeout=TIMEOUT)
    except SaysoError as error:
        return f"failed: {str(error).splitlines()[-1]}"
    if total != 3:
        return f"failed: two processes added 1 and 2 up to {total}"
    return f"ok: two processes exchanged a tensor over {'gloo' if device == 'cpu' else backend()}"


def _add_up(device: str) -> float:
    with join(TIMEOUT) as group, group.exchange():
        number = torch.tensor([group.rank + 1.0], device=str(group.devices(device)))
        dist.all_reduce(number)
        return number.item()
