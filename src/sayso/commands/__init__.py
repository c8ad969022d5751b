"""One file for each command. A command imports torch only once the settings have passed the quick checks."""

from collections.abc import Callable
from typing import TypeVar

from sayso.config.schema import Config

T = TypeVar("T")


def on_workers(job: Callable[[Config], T], config: Config) -> T:
    """Run `job` in this process, or in as many new ones as the settings ask for."""
    from sayso.distributed.group import launched
    from sayso.distributed.launch import run_workers

    settings = config.distributed
    if launched() or (config.workers == 1 and not settings.restarts and not settings.shard):
        return job(config)
    return run_workers(
        job, config, workers=config.workers, restarts=settings.restarts, timeout=settings.timeout
    )
