"""One launched process: it joins the others and runs the script.

python -m sayso.compat.lamorel.run script.py [args]
"""

import importlib
import logging
import sys
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

from sayso.compat.lamorel import caller
from sayso.compat.lamorel.handover import Handover, handover
from sayso.compat.lamorel.links import connect
from sayso.compat.removed_apis import restore_removed_apis
from sayso.distributed.failure import LostWorker
from sayso.distributed.group import join
from sayso.distributed.worker import run_as_main
from sayso.errors import UsageError


def add_stand_ins() -> None:
    """Last on the path, so that a package that is really installed wins."""
    sys.path.append(str(Path(__file__).with_name("stand_ins")))
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("distutils.dir_util")  # GLAM uses it after importing only distutils


def await_other_launchers(given: Handover) -> None:
    """A roll call that names who is missing. The team ends here, since LLM processes exit on their own."""
    try:
        with join(given.meeting_timeout) as group:
            experiments = group.gather(given.experiment)
    except LostWorker as error:
        raise LostWorker(f"{error}\n{given.advice}") from None
    if len(set(experiments)) > 1:
        raise UsageError(
            f"Launchers with the experiment_id values {sorted(set(experiments))} met at one address. "
            "Give each run a main_process_port of its own."
        )


def run(arguments: list[str]) -> None:
    given = handover()
    if given.advice:
        await_other_launchers(given)
    for client in ("httpx", "httpx2"):  # at Hydra's log level, each request to the hub would be a line
        logging.getLogger(client).setLevel(logging.WARNING)
    connect()
    add_stand_ins()
    restore_removed_apis()
    try:
        run_as_main(arguments)
    except Exception as error:
        if not hasattr(error, "llm_report"):
            raise
        # As it stands, the report ends with the rank at fault rather than with this one.
        raise LostWorker("".join(traceback.format_exception(error)).rstrip()) from None
    for built in caller.built:
        built.close()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    run(sys.argv[1:])
