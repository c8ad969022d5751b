"""Waiting for the user's functions: an event loop for async ones, and a time limit for the others."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeVar

T = TypeVar("T")

_STARTING = threading.Lock()


class TimeIsUp(BaseException):
    """No Exception, so that it passes through the user's `except Exception`."""


def is_async(function: Callable[..., Any]) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def start(awaitable: Awaitable[T]) -> Future[T]:
    """Run on this process's one event loop, so that the user's clients and locks can be shared by calls.

    The loop has a thread of its own, since a notebook already runs one in the main thread.
    """

    async def awaited() -> T:
        return await awaitable

    with _STARTING:
        return asyncio.run_coroutine_threadsafe(awaited(), _event_loop())


def result_of(value: Any) -> Any:
    """What a function returned, waited for if the function is async."""
    return start(value).result() if isawaitable(value) else value


def settle(future: Future[T], function: Callable[[], T]) -> None:
    """Give a future the result of a call, or its error."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Start a call that does not keep the process alive if it hangs."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, function), name="sayso-call", daemon=True).start()
    return future


def done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # whoever waits for the task gets these
                loop.run_forever()

    threading.Thread(target=run, name="sayso-event-loop", daemon=True).start()
    return loop


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Call a function, or raise TimeIsUp.

    In the main thread a signal stops it, even in an endless calculation. Elsewhere it is left to run on.
    """
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer"):
        return _under_alarm(seconds, function)
    if not wait([future := in_thread(function)], seconds).done:
        raise TimeIsUp
    return future.result()


def _under_alarm(seconds: float, function: Callable[[], T]) -> T:
    def interrupt(*_: object) -> None:
        raise TimeIsUp

    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    left, interval = signal.getitimer(signal.ITIMER_REAL)  # of the caller's own alarm
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # it repeats, in case of a bare `except`
            return function()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)  # again, since the alarm may have rung in the line above
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if left:
            signal.setitimer(signal.ITIMER_REAL, max(left - (time.monotonic() - began), 1e-3), interval)
