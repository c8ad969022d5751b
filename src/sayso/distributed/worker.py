"""The main loop of a worker process: run each job that the launcher sends, and answer it.

It imports no torch, so a script that it runs starts as it would under plain `python`.
"""

import faulthandler
import gc
import logging
import os
import pickle
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from sayso.distributed.failure import Failure


def serve(descriptor: int) -> None:
    """Answer jobs on the pipe until the last one, a signal, or the launcher's end."""
    faulthandler.enable()  # a crash in native code then shows its traceback too
    _on_signals(signal.default_int_handler)
    os.set_inheritable(descriptor, False)
    pipe, last = Connection(descriptor), False
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while not last:
            path, job, last = pipe.recv()
            if path is not None:
                sys.path[:] = path
            answer = run_job(job, f"Worker {os.environ['RANK']}")
            sys.stdout.flush()
            pipe.send(answer)
    _on_signals(signal.SIG_DFL)  # from here on, a KeyboardInterrupt would only print a traceback


def run_job(job: bytes, name: str) -> bytes | Failure:
    """Call a pickled function. Return its pickled result, or the failure of the worker called `name`."""
    try:
        return cloudpickle.dumps(pickle.loads(job)())
    except KeyboardInterrupt:
        # An interrupted launcher reads no answer. If this one is read, the signal came from elsewhere.
        return Failure("ended", f"{name} was ended by a signal (SIGTERM or SIGINT).", 130)
    except BaseException as error:
        trace = error.__traceback__  # shown from the first frame that is neither this file's nor runpy's
        while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            trace = trace.tb_next
        return Failure.of(error.with_traceback(trace), name)


def run_with_log(level: int, function: Callable[[Any], Any], argument: Any) -> Any:
    """Call `function(argument)`. Worker 0 logs at the launcher's level, and the others only warn."""
    if os.environ["RANK"] == "0":
        logging.basicConfig(format="%(message)s")
    logging.getLogger("sayso").setLevel(level if os.environ["RANK"] == "0" else max(level, logging.WARNING))
    try:
        return function(argument)
    finally:
        gc.freeze()  # the process ends next, and collecting garbage would delay that by seconds


def run_as_main(arguments: Sequence[str]) -> None:
    """Do what `python script.py ...` or `python -m module ...` would."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # searching the libraries imported so far for garbage takes seconds at exit
    try:
        if arguments[0] == "-m":
            sys.argv = list(arguments[1:])
            sys.path.insert(0, os.getcwd())
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = list(arguments)
            sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit:
        if exit.code:
            raise


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
