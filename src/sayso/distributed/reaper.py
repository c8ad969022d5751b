"""Kills the workers when their launcher dies: `python reaper.py LAUNCHER_PID WORKER_PID...`.

It is a process of its own because a worker that is stopped, or stuck in native code, cannot end itself.
"""

import os
import signal
import sys
import time
from contextlib import suppress

if __name__ == "__main__":
    launcher, *workers = map(int, sys.argv[1:])
    while os.getppid() == launcher:
        time.sleep(0.1)
    for worker in workers:
        with suppress(ProcessLookupError):
            os.killpg(worker, signal.SIGKILL)
