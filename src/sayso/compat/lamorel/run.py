"""One launched process: it joins the others and runs the script.

python -m sayso.compat.lamorel.run script.py [args]
"""

import importlib
import logging
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from sayso.compat.lamorel import caller
from sayso.compat.lamorel.rpc import connect
from sayso.compat.lamorel.settings import LaunchInfo
from sayso.compat.removed_apis import restore_removed_apis
from sayso.distributed.failure import LostWorker
from sayso.distributed.group import join
from sayso.distributed.worker import run_as_main
from sayso.errors import UsageError


def add_stand_ins() -> None:
    """Make the stand-ins for gym, babyai and distutils importable. An installed package still wins."""
    sys.path.append(str(Path(__file__).with_name("stand_ins")))
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("distutils.dir_util")  # GLAM uses it after importing only distutils


def wait_for_other_launchers(info: LaunchInfo) -> None:
    """Wait for all processes, and name any that are missing.

    The group is left at once, since LLM processes later exit on their own, which a watchdog would report.
    """
    try:
        with join(info.join_timeout) as group:
            experiments = group.gather(info.experiment)
    except LostWorker as error:
        raise LostWorker(f"{error}\n{info.advice}") from None
    if len(set(experiments)) > 1:
        raise UsageError(
            f"Launchers with the experiment_id values {sorted(set(experiments))} used the same address. "
            "Give each run a main_process_port of its own."
        )


def run(arguments: list[str]) -> None:
    info = LaunchInfo.read()
    if info.advice:
        wait_for_other_launchers(info)
    for client in ("httpx", "httpx2"):  # at Hydra's log level, each request to the hub would be a line
        logging.getLogger(client).setLevel(logging.WARNING)
    connect()
    add_stand_ins()
    restore_removed_apis()
    run_as_main(arguments)
    for unclosed in caller.callers:
        unclosed.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    run(sys.argv[1:])
