"""Lamorel's import name, for programs that run on sayso."""

from sayso.compat.lamorel import *  # noqa: F403
from sayso.compat.lamorel import __all__ as __all__
