"""Forming and leaving the process group."""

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
from sayso.distributed.ranks import RankInfo, network_variables
from sayso.distributed.watchdog import NOTICE, Watchdog, serve_store

log = logging.getLogger("sayso")
_meetings = itertools.count()


@contextmanager
def watched_group(place: RankInfo, timeout: float) -> Iterator[tuple[dist.ProcessGroup, Watchdog]]:
    """Joins the default group, or uses the one that a script has made. Gives a group for CPU tensors."""
    os.environ.update(network_variables(place.host))
    owned, limit = not dist.is_initialized(), timedelta(seconds=timeout)
    store: Any = open_store(place, timeout) if owned else dist.distributed_c10d._get_default_store()
    # torchrun keeps one store over restarts, and a script may train twice.
    prefix = f"sayso/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    watch = Watchdog(place, dist.PrefixStore(f"{prefix}/watch", store.clone()), timeout)
    try:
        watch.await_everyone()
        if owned:
            rendezvous = dist.PrefixStore(prefix, store)
            dist.init_process_group(
                backend(), store=rendezvous, rank=place.rank, world_size=place.size, timeout=limit
            )
        group = dist.new_group(backend="gloo", timeout=limit)
        yield group, watch
        if not dist.is_initialized():  # a script has ended the group, as accelerate's end_training does
            return
        watch.advance()
        dist.barrier(group)
        watch.stop()
        dist.barrier(group)  # the store may go only when nobody reads it
    except BaseException as error:
        if broke_exchange(error):
            raise watch.explain(error) from None
        watch.report(Failure.of(error, watch.name))
        raise
    finally:
        watch.stop()
    # Not after a failure: closing a group waits for its unfinished collectives.
    dist.destroy_process_group(None if owned else group)


def backend() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"


def open_store(place: RankInfo, timeout: float) -> dist.Store:
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _kept_store(place.host, place.port)
    _await_store(place, timeout)
    return dist.TCPStore(place.host, place.port, timeout=timedelta(seconds=timeout))


# Kept for the life of the process, so that a quicker worker's next meeting finds the same store.
_kept_store = functools.cache(serve_store)


def _await_store(place: RankInfo, timeout: float) -> None:
    """torch would wait too, but deaf to Ctrl-C, and without saying for whom."""
    where, started, told = f"worker 0 at {place.host}:{place.port}", time.monotonic(), False
    while True:
        try:
            return socket.create_connection((place.host, place.port), min(timeout, 5)).close()
        except OSError as error:
            waited = time.monotonic() - started
            if waited > timeout:
                advice = "Start the same command on every machine, and check the address"
                raise LostWorker(
                    f"No answer from {where} within {timeout:g} s ({error}). {advice}."
                ) from None
        if not told and waited > min(NOTICE, timeout / 2):
            log.warning("Worker %d has waited %.0f s for %s.", place.rank, waited, where)
            told = True
        time.sleep(0.2)
