"""One file for each command. A command imports torch only once the settings have passed the quick checks."""

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sayso import importing
from sayso.config.schema import Config

T = TypeVar("T")


def starts_workers(config: Config) -> bool:
    """Whether the settings ask for other processes than this one."""
    from sayso.distributed.group import launched

    settings = config.distributed
    return not launched() and bool(config.workers > 1 or settings.restarts or settings.shard)


def on_workers(job: Callable[[Config], T], config: Config) -> T:
    """Run `job` in this process, or in as many new ones as the settings ask for."""
    from sayso.distributed.launch import run_workers
    from sayso.runs.trust import names_in

    if not starts_workers(config):
        result = job(config)
        gc.collect()  # a model is part of reference cycles, and the caller's next run needs its memory
        return result
    settings = config.distributed
    job = functools.partial(_with_callables, importing.only_here(names_in(config)), job)
    return run_workers(
        job, config, workers=config.workers, restarts=settings.restarts, timeout=settings.timeout
    )


def _with_callables(callables: Mapping[str, Any], job: Callable[[Config], T], config: Config) -> T:
    importing.GIVEN.update(callables)
    return job(config)
