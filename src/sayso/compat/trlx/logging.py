"""`trlx.logging`. Its level also governs sayso's warnings, and the samples that evaluations print."""

import logging
import os
from logging import CRITICAL, DEBUG, ERROR, FATAL, INFO, NOTSET, WARN, WARNING
from typing import Any

from transformers.utils.logging import (
    disable_progress_bar,
    enable_progress_bar,
    is_progress_bar_enabled,
    log_levels,
    tqdm,
)

__all__ = ["CRITICAL", "DEBUG", "ERROR", "FATAL", "INFO", "NOTSET", "WARN", "WARNING", "log_levels"]
__all__ += ["disable_progress_bar", "enable_progress_bar", "is_progress_bar_enabled", "tqdm"]
__all__ += ["add_handler", "enable_explicit_format", "get_logger", "get_verbosity", "remove_handler"]
__all__ += ["reset_format", "set_verbosity"]

_root, _handler = logging.getLogger("trlx"), logging.StreamHandler()
_root.addHandler(_handler)
_root.setLevel(log_levels.get(os.environ.get("TRLX_VERBOSITY", "").lower(), INFO))
_root.propagate = False

add_handler, remove_handler, get_verbosity = _root.addHandler, _root.removeHandler, _root.getEffectiveLevel


class _ByRank(logging.LoggerAdapter):
    def log(self, level: int, msg: Any, *args: Any, ranks: Any = ("0",), **kwargs: Any) -> None:
        """Log in the processes that `ranks` lists. An empty list means all."""
        rank = os.environ.get("RANK", "0")
        if not ranks or rank in map(str, ranks):
            self.logger.log(level, f"[RANK {rank}] {msg}", *args, **kwargs)


def get_logger(name: str | None = None) -> logging.LoggerAdapter:
    return _ByRank(logging.getLogger(name or _root.name))


def set_verbosity(verbosity: int) -> None:
    _root.setLevel(verbosity)
    logging.getLogger("sayso").setLevel(verbosity)


def enable_explicit_format() -> None:
    _handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))


def reset_format() -> None:
    _handler.setFormatter(None)
