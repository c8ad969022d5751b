"""Environments whose steps wait."""

import asyncio
import os
import random
import sqlite3
import time
from pathlib import Path

from processes import wait_until
from toy_envs import Mixed


class Jittery(Mixed):
    """Its steps end in another order each time."""

    async def step(self, action):
        await asyncio.sleep(random.SystemRandom().choice([0, 0, 0.02, 0.05]))
        return super().step(action)


class Meeting(Mixed):
    """A step is not async, and waits until `count` have begun. It uses what belongs to one thread."""

    def __init__(self, count):
        self.count, self.database = count, sqlite3.connect(":memory:")

    def step(self, action):
        folder = Path(os.environ["MEETING"])
        (folder / f"{os.getpid()} {id(self)}").touch()
        wait_until(lambda: len(list(folder.iterdir())) >= self.count, 60)
        time.sleep(random.SystemRandom().choice([0, 0.02]))
        self.database.execute("select 1")
        return super().step(action)

    def close(self):
        self.database.close()
