"""Lamorel's interface, v0.2 and v0.3. docs/lamorel.md describes it."""

from sayso.compat.lamorel.caller import Caller
from sayso.compat.lamorel.checkpoints import load_checkpoint
from sayso.compat.lamorel.plugins import BaseModelInitializer, BaseModuleFunction, BaseUpdater, lamorel_logger
from sayso.compat.lamorel.rpc import lamorel_init

__all__ = [
    "BaseModelInitializer",
    "BaseModuleFunction",
    "BaseUpdater",
    "Caller",
    "lamorel_init",
    "lamorel_logger",
    "load_checkpoint",
]
