"""Lamorel's import name, for programs that run on sayso."""

from sayso.compat.lamorel import (
    BaseModelInitializer,
    BaseModuleFunction,
    BaseUpdater,
    Caller,
    lamorel_init,
    lamorel_logger,
)

__all__ = [
    "BaseModelInitializer",
    "BaseModuleFunction",
    "BaseUpdater",
    "Caller",
    "lamorel_init",
    "lamorel_logger",
]
