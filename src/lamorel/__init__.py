"""Lamorel's import name, for programs that run on sayso."""

from sayso.compat import lamorel as _ours
from sayso.compat import names as _names
from sayso.compat.lamorel import *  # noqa: F403
from sayso.compat.lamorel import __all__ as __all__

_names.publish(__name__, [_ours])
