"""Opening torch's store, and forming and leaving the process group."""

import functools
import itertools
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sayso.distributed.failure import Failure, LostWorker, broke_exchange
from sayso.distributed.ranks import RankInfo, is_loopback, network_variables
from sayso.distributed.watchdog import WARN_AFTER, Watchdog
from sayso.errors import UsageError

log = logging.getLogger("sayso")
_joins = itertools.count()


@contextmanager
def process_group(info: RankInfo, timeout: float) -> Iterator[tuple[dist.ProcessGroup, Watchdog]]:
    """Form the default group, unless a script has. Yield a gloo group for CPU tensors, and its watchdog."""
    os.environ.update(network_variables(info.host))
    owned, limit = not dist.is_initialized(), timedelta(seconds=timeout)
    store: Any = open_store(info, timeout) if owned else dist.distributed_c10d._get_default_store()
    # torchrun keeps one store over restarts, and a script may train twice.
    prefix = f"sayso/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    watchdog = Watchdog(info, dist.PrefixStore(f"{prefix}/watchdog", store.clone()), timeout)
    try:
        watchdog.wait_for_all()
        if owned:
            own = dist.PrefixStore(prefix, store)
            dist.init_process_group(backend(), store=own, rank=info.rank, world_size=info.size, timeout=limit)
        group = dist.new_group(backend="gloo", timeout=limit)
        yield group, watchdog
        if not dist.is_initialized():  # a script has ended the group, as accelerate's end_training does
            return
        watchdog.count_exchange()
        dist.barrier(group)
        watchdog.stop()
        dist.barrier(group)  # the store may go only when no watchdog reads it
    except BaseException as error:
        if broke_exchange(error):
            raise watchdog.explain(error) from None
        watchdog.report(Failure.of(error, watchdog.name))
        raise
    finally:
        watchdog.stop()
    # Not after a failure: destroying a group waits for its unfinished collectives.
    dist.destroy_process_group(None if owned else group)


def backend() -> str:
    """The back ends of the default process group on this machine."""
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


def serve_store(host: str, port: int) -> dist.TCPStore:
    """Serve the store. For a loopback host it listens there alone, where torch would take all interfaces."""
    try:
        if not is_loopback(host):
            return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, multi_tenant=True)
        listener = socket.create_server((host, port))
        port = listener.getsockname()[1]
        return dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    except (OSError, dist.DistNetworkError) as error:
        raise UsageError(f"Cannot open port {port} for the workers: {error}. Choose another port.") from None


# Kept for the life of the process, so that a quicker worker finds the same store when it joins again.
_kept_store = functools.cache(serve_store)


def open_store(info: RankInfo, timeout: float) -> dist.Store:
    """Connect to the store. Worker 0 serves it, unless its launcher does."""
    if info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _kept_store(info.host, info.port)
    _wait_for_store(info, timeout)
    return dist.TCPStore(info.host, info.port, timeout=timedelta(seconds=timeout))


def _wait_for_store(info: RankInfo, timeout: float) -> None:
    """Wait until the port is open. torch's own wait ignores Ctrl-C, and does not say what it waits for."""
    where, started, warned = f"worker 0 at {info.host}:{info.port}", time.monotonic(), False
    while True:
        try:
            return socket.create_connection((info.host, info.port), min(timeout, 5)).close()
        except OSError as error:
            waited = time.monotonic() - started
            if waited > timeout:
                raise LostWorker(
                    f"No answer from {where} within {timeout:g} s ({error}). "
                    "Start the same command on every machine, and check the address."
                ) from None
        if not warned and waited > min(WARN_AFTER, timeout / 2):
            log.warning("Worker %d has waited %.0f s for %s.", info.rank, waited, where)
            warned = True
        time.sleep(0.2)
