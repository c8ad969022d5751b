"""Environments in subprocesses, which Gymnasium's AsyncVectorEnv starts and talks to."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv

from sayso import writes
from sayso.errors import SaysoError, blame

_SECONDS_TO_CLOSE = 10
_SECONDS_AFTER_INTERRUPT = 3

Build = Callable[[Sequence[int]], Any]  # gives the LocalEnvs of some indices


class RemoteEnvs:
    """Has the `call` and `close` of LocalEnvs, with the environments divided among processes."""

    def __init__(self, name: str, build: Build, indices: Sequence[int], processes: int) -> None:
        self._name = name
        self._calling = False  # stays True where Ctrl-C cuts a call short
        host = partial(_Host, name, build, writes.recording.is_set())
        hosts = [partial(host, indices[start::processes]) for start in range(processes)]
        try:
            # A fork would inherit the threads and the CUDA state of the trainer.
            self._vector = AsyncVectorEnv(hosts, shared_memory=False, context="spawn")
        except (EOFError, OSError) as error:
            raise SaysoError(
                f"{self._name}: a process for parallel environments did not start. "
                'A script must do its work under `if __name__ == "__main__":`.'
            ) from error

    def close(self) -> list[SaysoError]:
        if self._vector.closed:
            return []
        try:
            if self._calling:
                self._hang_up()
                return []
            self._vector.call_async("close_envs")
            return [error for sent in self._vector.call_wait(_SECONDS_TO_CLOSE) for error in _unpack(sent)]
        except (EOFError, OSError, multiprocessing.TimeoutError):
            return []  # The process is dead or stuck, and there is nothing left to ask of it.
        finally:
            self._kill()

    def call(self, method: str, request: Mapping[int, Any]) -> dict[int, Any]:
        self._calling = True
        try:
            answers = self._vector.call("serve", method, dict(request))
        except (EOFError, OSError) as error:
            raise SaysoError(f"{self._name}: {self._deaths()} during {method}.") from error
        self._calling = False
        merged: dict[int, Any] = {}
        for answer in list(map(_unpack, answers)):
            if isinstance(answer, SaysoError):
                raise answer
            merged |= answer
        return {index: merged[index] for index in request if index in merged}

    def _hang_up(self) -> None:
        """Close the pipes, whose answers may be half read. A process then closes its environments."""
        for pipe in filter(None, self._vector.parent_pipes):
            pipe.close()
        deadline = time.monotonic() + _SECONDS_AFTER_INTERRUPT
        for process in self._vector.processes:
            process.join(max(deadline - time.monotonic(), 0))

    def _deaths(self) -> str:
        """Name the processes that have ended, and end the rest."""
        processes = self._vector.processes
        ended = multiprocessing.connection.wait([each.sentinel for each in processes], _SECONDS_TO_CLOSE)
        self._kill()
        return ", ".join(
            f"environment process {number} ended with exit code {process.exitcode}"
            for number, process in enumerate(processes)
            if process.sentinel in ended
        )

    def _kill(self) -> None:
        # Gymnasium's own close waits for an answer, which a dead or stuck process never gives.
        self._vector.closed = True
        for process, pipe in zip(self._vector.processes, self._vector.parent_pipes, strict=True):
            process.kill()
            process.join()
            if pipe is not None:
                pipe.close()


class _Host(gym.Env):
    """Holds one process's environments. A vector's own step would step them all, and batch their infos."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, name: str, build: Build, records_writes: bool, indices: Sequence[int]) -> None:
        self._name = name
        self._build = build
        self._records_writes = records_writes
        self._indices = indices
        self._envs: Any = None  # Built on first use, since the vector also makes a host in the parent.

    def serve(self, method: str, request: Mapping[int, Any]) -> bytes:
        try:
            if self._envs is None:
                _follow_parent()
                if self._records_writes:
                    writes.record()
                self._envs = self._build(self._indices)
            own = {index: value for index, value in request.items() if index in self._indices}
            answer = self._envs.call(method, own)
            with blame(f"{self._name}: sending the result of {method} from its process"):
                return _pack(answer)
        except SaysoError as error:
            return _pack(error)

    def close_envs(self) -> bytes:
        return _pack([] if self._envs is None else self._envs.close())

    def close(self) -> None:
        """Gymnasium calls this when the parent has hung up."""
        if self._envs is not None:
            self._envs.close()
            sys.exit()  # in place of the broken pipe's traceback


def _pack(answer: Any) -> bytes:
    """An answer for the parent, with the files that this process has written since its last one."""
    return cloudpickle.dumps((answer, writes.take()))


def _unpack(sent: bytes) -> Any:
    answer, written = cloudpickle.loads(sent)
    writes.add(written)
    return answer


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, even in the middle of a step."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
