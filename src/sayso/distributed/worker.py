"""A worker process: it runs the jobs that its launcher sends, and answers each with a result or a failure."""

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
    faulthandler.enable()  # a crash in native code then shows its traceback too
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    os.set_inheritable(descriptor, False)
    pipe, name, more = Connection(descriptor), f"Worker {os.environ['RANK']}", True
    pooled = False
    with suppress(EOFError, OSError, KeyboardInterrupt):
        while more:
            path, job, more = pipe.recv()
            pooled = pooled or more
            answer = _answer(path, job, name)
            sys.stdout.flush()
            pipe.send(answer)
    _leave_quietly()
    if pooled:
        os._exit(0)  # a thread of torch can abort the interpreter's own exit, with an alarming message


def run_with_log(level: int, function: Callable[[Any], Any], argument: Any) -> Any:
    """Worker 0 logs what its launcher would. The others would only repeat it, so they keep to warnings."""
    if os.environ["RANK"] == "0":
        logging.basicConfig(format="%(message)s")
    logging.getLogger("sayso").setLevel(level if os.environ["RANK"] == "0" else max(level, logging.WARNING))
    try:
        return function(argument)
    finally:
        gc.freeze()  # the process ends next, and collecting would delay that by seconds


def run_as_main(arguments: Sequence[str]) -> None:
    """Does what `python script.py ...` or `python -m module ...` would."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # the libraries so far are no garbage, and searching them at exit takes seconds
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


def _answer(path: list[str] | None, job: bytes, name: str) -> bytes | Failure:
    if path is not None:
        sys.path[:] = path
    try:
        return cloudpickle.dumps(pickle.loads(job)())
    except KeyboardInterrupt:
        # A launcher that was interrupted itself reads no answer, so to one that does, this is a kill.
        return Failure("ended", f"{name} was ended by a signal (SIGTERM or SIGINT).", 130)
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_next and _is_plumbing(trace.tb_frame.f_globals):
            trace = trace.tb_next
        return Failure.of(error.with_traceback(trace), name)


def _is_plumbing(module: dict) -> bool:
    return module.get("__name__") in (__name__, "runpy")


def _leave_quietly() -> None:
    """The launcher has the answer. A signal now would only print a traceback from the interpreter's exit."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
