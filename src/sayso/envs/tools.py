"""Python functions as tools. Whatever goes wrong in a call becomes a message to the model."""

import asyncio
import copy
import hashlib
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from sayso.chat.messages import Message, function_of, read_tools
from sayso.envs import waiting
from sayso.envs.contract import Reply, mend, show
from sayso.errors import UsageError, whole_number
from sayso.importing import find_callable

JOURNAL = "tool_calls.jsonl"  # in a run's folder
MOST_AT_ONCE = 256  # async calls, for each toolbox
FAILURES = ("tool_exceptions", "tool_timeouts", "unknown_tools", "broken_calls")


class Result(NamedTuple):
    message: Message
    failure: str | None = None  # one of FAILURES


class Toolbox:
    """Carries out the calls of replies. Any thread may use it.

    Async tools run at the same time. The others run one at a time, while they hold `turn`.
    """

    def __init__(self, tools: Any, timeout: float, max_result_chars: int) -> None:
        given = tools if isinstance(tools, list | tuple) else [tools]
        functions = [find_callable(each, "tools") if isinstance(each, str) else each for each in given]
        if wrong := [each for each in functions if not callable(each)]:
            raise UsageError(f"tools must be functions or module:callable, not {show(wrong[0])}.")
        if type(timeout) not in (int, float) or not 0 < timeout <= 1e6:
            raise UsageError(f"tool_timeout must be a number of seconds above 0, not {timeout!r}.")
        self.schemas = read_tools(functions)
        names = [function_of(schema)["name"] for schema in self.schemas]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"two tools are named {twice[0]!r}. The model calls a tool by its name.")
        self.waits = any(map(waiting.is_async, functions))
        self.turn: AbstractContextManager[Any] = threading.Lock()
        self._functions: dict[str, Callable[..., Any]] = dict(zip(names, functions, strict=True))
        self._sources = dict(zip(names, map(_source, functions), strict=True))
        self._timeout = timeout
        self._longest = whole_number("max_result_chars", max_result_chars, least=1)
        self._places = asyncio.Semaphore(MOST_AT_ONCE)
        self._journal = Journal()

    def start(self, reply: Reply) -> list[Future[Result]]:
        """The results of a reply's calls, in their order, and then one for each broken call."""
        calls = reply.message.get("tool_calls", ())
        return [self._start(call, reply, number) for number, call in enumerate(calls)] + [
            waiting.done(self._failed({}, "broken_calls", f"The call cannot be read: {reason}"))
            for reason in reply.broken_calls
        ]

    def _start(self, call: dict[str, Any], reply: Reply, number: int) -> Future[Result]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        address = {"name": name} | ({"tool_call_id": call["id"]} if "id" in call else {})
        if name not in self._functions:
            known = ", ".join(self._functions)
            text = f"There is no tool {name!r}. The tools are: {known}."
            return waiting.done(self._failed(address, "unknown_tools", text))
        origin, function = reply.origin, self._functions[name]
        file, key = origin.journal, _digest(origin.update, origin.seed, number, call, self._sources[name])
        if earlier := self._journal.find(file, key):
            return waiting.done(earlier)

        def finish(value: Any = None, error: BaseException | None = None) -> Result:
            result = self._result(address, value, error)
            self._journal.add(file, key, result)
            return result

        async def awaited(pending: Awaitable[Any]) -> Result:
            async with self._places:
                try:
                    async with asyncio.timeout(self._timeout) as limit:
                        return finish(await pending)
                except (Exception, SystemExit) as error:
                    return finish(error=waiting.TimeIsUp() if limit.expired() else error)

        try:
            with self.turn:
                value = waiting.call_within(self._timeout, lambda: function(**copy.deepcopy(arguments)))
        except (Exception, SystemExit, waiting.TimeIsUp) as error:
            return waiting.done(finish(error=error))
        return waiting.start(awaited(value)) if inspect.isawaitable(value) else waiting.done(finish(value))

    def _result(self, address: dict[str, str], value: Any, error: BaseException | None) -> Result:
        if isinstance(error, waiting.TimeIsUp):
            return self._failed(
                address, "tool_timeouts", f"The call timed out after {self._timeout:g} seconds."
            )
        if error is None:
            try:
                return Result({"role": "tool", **address, "content": self._cut(str(value))})
            except Exception as unprintable:  # such as an integer of too many digits
                error = unprintable
        return self._failed(address, "tool_exceptions", f"{type(error).__name__}: {error}")

    def _failed(self, address: dict[str, str], failure: str, text: str) -> Result:
        content = json.dumps({"error": self._cut(text)}, ensure_ascii=False)
        return Result({"role": "tool", "name": "error", **address, "content": content}, failure)

    def _cut(self, text: str) -> str:
        more = len(text) - self._longest
        return mend(text if more <= 0 else f"{text[: self._longest]}… [{more} more characters were cut]")


class Journal:
    """The results of the calls since the last checkpoint, which a resumed run reads in place of calling."""

    def __init__(self) -> None:
        self._stored: dict[str, Result] | None = None
        self._lock = threading.Lock()

    def find(self, file: str | None, key: str) -> Result | None:
        with self._lock:
            if self._stored is None and file:
                self._stored = {}
                with suppress(FileNotFoundError), open(file, encoding="ascii", errors="replace") as lines:
                    for line in lines:
                        with suppress(ValueError, TypeError):  # a kill may have cut the last line
                            stored, *result = json.loads(line)
                            self._stored[stored] = Result(*result)
            return (self._stored or {}).pop(key, None)

    def add(self, file: str | None, key: str, result: Result) -> None:
        # Workers share the file, so a line is one write. Another machine may not have the run's folder.
        if file:
            with suppress(FileNotFoundError), open(file, "ab", buffering=0) as lines:
                lines.write(f"\n{json.dumps([key, *result])}".encode())


def _source(function: Callable[..., Any]) -> str:
    """A tool's code, where Python has it. Results from before the tool was mended must not be read back."""
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
