"""Weights, gradients and optimiser moments, whether whole or in shards.

With shards these are collective: every worker must call them for the same tensors in the same order.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sayso.distributed.group import Group
from sayso.distributed.shared_memory import shared_table

BUCKET = 2**23  # numbers in one exchange: few round trips, and a bounded copy


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # spares a run without shards the import of DTensor


def local_part(tensor: Tensor) -> Tensor:
    """What this worker holds of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[attr-defined]


def full_tensor(tensor: Any) -> Tensor:
    """The whole tensor, without its graph. A plain one is not copied; a sharded one arrives on the CPU."""
    if not is_sharded(tensor):
        return tensor.detach()
    # An offloaded shard lies on the CPU, while its mesh exchanges on the GPU.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu()


def copy_into(tensor: Any, full: Tensor) -> None:
    """Overwrites a tensor, or this worker's shard of it, from the whole. This one needs no other worker."""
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
    """Gives every worker the sum of all workers' gradients. Divide the loss by the whole batch's count.

    A parameter that no worker used keeps no gradient, as in one process. Shards are summed already.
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
        _exchange(gradients, group, dist.all_reduce)
    for parameter in whole:
        # Fused optimisers pair a weight with its gradient by their places in memory.
        if parameter.grad is not None and not parameter.is_contiguous():
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)


def copy_from_main(tensors: Iterable[Tensor], group: Group) -> None:
    """Overwrites every worker's whole tensors with those of worker 0."""
    if group.size > 1:
        whole = [tensor.detach() for tensor in tensors if not is_sharded(tensor)]
        _exchange(whole, group, functools.partial(dist.broadcast, group_src=0))


def _exchange(tensors: list[Tensor], group: Group, collective: Callable[..., Any]) -> None:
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
