"""Summing CPU tensors through memory that one machine's workers share, in place of sockets."""

import functools
import os
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor

from sayso.distributed.group import Group
from sayso.distributed.ranks import is_loopback

CELLS = 2**24  # 64 MiB, however many workers there are


class SharedTable:
    """A row for each worker's numbers, and a last one for their sum."""

    def __init__(self, group: Group, path: str) -> None:
        self._group = group
        cells = torch.from_file(path, True, CELLS - CELLS % (group.size + 1), dtype=torch.float32)
        self._rows = cells.view(group.size + 1, -1)

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replaces contiguous float32 tensors by their sums over the team, the same bits for every worker."""
        group = self._group
        for pieces in _rounds(tensors, self._rows.shape[1]):
            sizes = [len(piece) for piece in pieces]
            rows = self._rows[:, : sum(sizes)]
            torch.cat(pieces, out=rows[group.rank])
            self._meet()
            own = rows.tensor_split(group.size, dim=1)[group.rank]
            torch.add(own[0], own[1], out=own[-1])
            for row in own[2:-1]:
                own[-1] += row
            self._meet()
            for piece, total in zip(pieces, rows[-1].split(sizes), strict=True):
                piece.copy_(total)

    def _meet(self) -> None:
        with self._group.exchange():
            dist.barrier(self._group.cpu_group)


@functools.lru_cache(1)
def shared_table(group: Group) -> SharedTable | None:
    """None unless all workers are on one machine. Its file is removed once all have mapped it."""
    if not is_loopback(group.info.host):
        return None
    with ExitStack() as files:
        path = ""
        if group.is_main:
            file = files.enter_context(tempfile.NamedTemporaryFile(prefix="sayso-"))
            file.write(bytes(4 * CELLS))
            file.flush()
            path = file.name
        machine, path = group.broadcast((socket.gethostname(), path))
        table = SharedTable(group, path) if machine == socket.gethostname() and os.path.exists(path) else None
        return table if all(group.gather(table is not None)) else None


def _rounds(tensors: Sequence[Tensor], width: int) -> Iterator[list[Tensor]]:
    pieces: list[Tensor] = []
    room = width
    for piece in (piece for tensor in tensors for piece in tensor.view(-1).split(width)):
        if len(piece) > room:
            yield pieces
            pieces, room = [], width
        pieces.append(piece)
        room -= len(piece)
    if pieces:
        yield pieces
