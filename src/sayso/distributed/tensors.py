"""Gathering, copying and summing weights, gradients and optimiser state, whether whole or sharded.

A function that gathers or sums is collective: every rank must call it for the same tensors in the same order.
"""

import functools
import itertools
import os
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sayso.distributed.group import Group
from sayso.distributed.ranks import is_loopback

BUCKET = 2**23  # numbers in one exchange: few round trips, and a bounded copy
CELLS = 2**24  # numbers in shared memory: 64 MiB, however many ranks there are


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # spares a run without shards the import of DTensor


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def full_tensor(tensor: Any, device: torch.device | str = "cpu") -> Tensor:
    """The whole tensor, without its graph. A plain one is not copied; a sharded one arrives on `device`."""
    if not is_sharded(tensor):
        return tensor.detach()
    # An offloaded shard lies on the CPU, while its mesh exchanges on the GPU.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().to(device)


def copy_into(tensor: Any, full: Tensor) -> None:
    """Overwrite a tensor, or this rank's shard of it, from the whole. No other rank is needed."""
    if tensor.shape != full.shape:
        raise ValueError(f"cannot copy a tensor of shape {tuple(full.shape)} into {tuple(tensor.shape)}")
    if is_sharded(tensor):
        mesh = tensor.device_mesh
        full = full[shard_rows(len(full), mesh.get_local_rank(), mesh.size())]
    local_part(tensor).copy_(full)


def shard_rows(rows: int, rank: int, size: int) -> slice:
    """The rows that FSDP2 gives to a rank. The last ranks may get none."""
    each = -(-rows // size)
    return slice(min(rank * each, rows), min((rank + 1) * each, rows))


def placed_like(weight: Tensor, value: Any) -> Any:
    """A copy of a stored value on a weight's device, and sharded like the weight if it has its shape."""
    if not isinstance(value, Tensor):
        return value
    if value.shape != weight.shape:
        return value.to(weight.device, copy=True)
    placed = torch.zeros_like(weight, dtype=value.dtype)
    copy_into(placed, value)
    return placed


def optimizer_state(optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor]) -> dict[str, Any]:
    """The optimiser's state under keys such as NAME/exp_avg and NAME/step. Nothing is copied or gathered."""
    return {
        f"{name}/{kind}": value
        for name, weight in named.items()
        for kind, value in sorted(optimizer.state.get(weight, {}).items())
        if value is not None
    }


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, named: Mapping[str, Tensor], state: Mapping[str, Any]
) -> None:
    """Replace the optimiser's state by that of `optimizer_state`, whose tensors must now be whole."""
    optimizer.state.clear()
    for key, value in state.items():
        name, kind = key.rsplit("/", 1)
        if name in named:
            optimizer.state[named[name]][kind] = placed_like(named[name], value)


def sum_gradients(parameters: Iterable[Tensor], group: Group) -> None:
    """Give every rank the sum of all ranks' gradients.

    A parameter that no rank used keeps no gradient, as in one process. Shards are left to FSDP.
    """
    if group.size == 1:
        return
    whole = [parameter for parameter in parameters if parameter.requires_grad and not is_sharded(parameter)]
    has_gradient = zip(*group.gather([parameter.grad is not None for parameter in whole]), strict=True)
    gradients = []
    for parameter in itertools.compress(whole, map(any, has_gradient)):
        parameter.grad = (
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        ).contiguous()
        gradients.append(parameter.grad)
    plain = all(gradient.is_cpu and gradient.dtype == torch.float32 for gradient in gradients)
    if plain and (table := shared_table(group)):
        table.sum(gradients)
    else:
        _in_buckets(gradients, group, dist.all_reduce)
    for parameter in whole:
        # Fused optimisers pair a weight with its gradient by their places in memory.
        if parameter.grad is not None and not parameter.is_contiguous():
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)


def copy_from_main(tensors: Iterable[Tensor], group: Group) -> None:
    """Overwrite every rank's unsharded tensors with those of rank 0."""
    if group.size > 1:
        whole = [tensor.detach() for tensor in tensors if not is_sharded(tensor)]
        _in_buckets(whole, group, functools.partial(dist.broadcast, group_src=0))


def _in_buckets(tensors: list[Tensor], group: Group, collective: Callable[..., Any]) -> None:
    for bucket in _buckets(tensors):
        # A model that is split over several GPUs exchanges through its first.
        on_gpu = bucket[0].is_cuda
        device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else bucket[0].device
        parts = [tensor.to(device).flatten() for tensor in bucket]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        with group.exchange():
            collective(flat, group=group.gpu_group if on_gpu else group.cpu_group)
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view_as(tensor))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    for _, alike in itertools.groupby(tensors, lambda tensor: (tensor.device.type, tensor.dtype)):
        bucket: list[Tensor] = []
        held = 0
        for tensor in alike:
            if bucket and held + tensor.numel() > BUCKET:
                yield bucket
                bucket, held = [], 0
            bucket.append(tensor)
            held += tensor.numel()
        yield bucket


class SharedTable:
    """Sums CPU tensors in memory that one machine's ranks share, which is faster than gloo's sockets.

    The table has a row for each rank, and a last one for their sum.
    """

    def __init__(self, group: Group, path: str) -> None:
        self._group = group
        cells = torch.from_file(path, True, CELLS - CELLS % (group.size + 1), dtype=torch.float32)
        self._rows = cells.view(group.size + 1, -1)

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace contiguous float32 tensors by their sums over all ranks, with the same bits on each."""
        group = self._group
        for pieces in _rounds(tensors, self._rows.shape[1]):
            sizes = [len(piece) for piece in pieces]
            rows = self._rows[:, : sum(sizes)]
            torch.cat(pieces, out=rows[group.rank])
            group.barrier()
            own = rows.tensor_split(group.size, dim=1)[group.rank]
            torch.add(own[0], own[1], out=own[-1])
            for row in own[2:-1]:
                own[-1] += row
            group.barrier()
            for piece, total in zip(pieces, rows[-1].split(sizes), strict=True):
                piece.copy_(total)


@functools.lru_cache(1)
def shared_table(group: Group) -> SharedTable | None:
    """The group's table, or None if it spans machines. The file is removed once all ranks have mapped it."""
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
