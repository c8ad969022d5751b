"""An environment that brings worker 1 to grief, once, at a known point of a run."""

import asyncio
import itertools
import os
import signal
from pathlib import Path

from processes import wait_until
from toy_envs import Mixed


class Faulty(Mixed):
    """A file named after a fault, in the folder $FAULTS, sets it off at this process's tenth step."""

    steps = itertools.count(1)

    def step(self, action):
        if "RANK" in os.environ:
            Path(os.environ["FAULTS"], f"{os.getpid()}.pid").touch()
        if os.environ.get("RANK") == "1" and next(self.steps) == 10:
            folder = Path(os.environ["FAULTS"])
            for fault in sorted(folder.glob("*.fault"))[:1]:
                fault.unlink()
                getattr(self, fault.stem)(folder)
        return super().step(action)

    def kill(self, folder):
        os.kill(os.getpid(), signal.SIGKILL)

    def explode(self, folder):
        raise RuntimeError("the simulator exploded")

    def pause(self, folder):
        wait_until((folder / "go").exists)


class Stuck(Mixed):
    """On worker 1, its async step never returns."""

    async def step(self, action):
        if os.environ.get("RANK") == "1":
            await asyncio.Event().wait()
        return super().step(action)
