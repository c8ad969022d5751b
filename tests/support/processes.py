"""Waiting for processes and files, for tests that start real workers."""

import time

import psutil


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def recorded_pids(folder):
    """The processes that left a file named PID.pid in the folder."""
    return [int(path.stem) for path in folder.glob("*.pid")]
