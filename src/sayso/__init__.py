"""Train Hugging Face language models to act, by reinforcement learning."""

import importlib
from typing import Any

from sayso.errors import SaysoError, UsageError

__version__ = "0.2.0"

# Imported on first use, so that environments and the command's checks start without torch.
_HOMES = {
    "load": "sayso.commands.load",
    "Loss": "sayso.model",
    "ValueHead": "sayso.model",
    "pool": "sayso.distributed.pool",
    "train": "sayso.commands.train",
    "evaluate": "sayso.commands.evaluate",
    "export": "sayso.commands.export",
    "load_agent": "sayso.commands.load",
    "Algorithm": "sayso.algorithms.base",
}
_PACKAGES = ("algorithms", "envs")

__all__ = ["SaysoError", "UsageError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"sayso.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'sayso' has no attribute {name!r}")
