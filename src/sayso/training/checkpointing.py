"""Moving a policy's weights to and from a checkpoint, and keeping signals from cutting a save short."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

import torch
from torch import Tensor

from sayso.config.schema import CheckpointConfig
from sayso.distributed.group import Group
from sayso.distributed.tensors import copy_into, full_tensor, local_part
from sayso.errors import UsageError
from sayso.policies.base import Policy
from sayso.runs.checkpoints import WEIGHTS, Checkpoint
from sayso.runs.identity import GO_ON
from sayso.seeds import derive_seed

MOST_COPIED_WEIGHTS = 300_000_000  # with Adam's moments, 3.6 GB


def keeps_copy(policy: Policy, settings: CheckpointConfig) -> bool:
    """Whether to hold the last completed update in memory, to save it after an interrupt."""
    if settings.on_interrupt != "auto":
        return settings.on_interrupt
    return sum(tensor.numel() for tensor in policy.stored().values()) <= MOST_COPIED_WEIGHTS


def copied(tensors: Mapping[str, Tensor], group: Group) -> dict[str, Tensor]:
    """Gather whole copies on the main rank's CPU. The other ranks take part, and get an empty dict."""
    copies = {}
    for name, tensor in tensors.items():
        with group.exchange():
            whole = full_tensor(tensor)
        if group.is_main:
            copies[name] = whole.to("cpu", copy=True).contiguous()
    return copies


def fingerprint(policy: Policy, group: Group) -> int:
    """A digest of the first numbers of each starting matrix, the same for any precision or sharding."""
    corners = {
        name: local_part(weight).flatten()[: min(weight.shape[1], 16)].bfloat16().tolist()
        for name, weight in sorted(policy.parameters().items())
        if name.startswith("model.") and weight.dim() == 2 and weight.is_floating_point()
    }
    # A new adapter has random A and zero B, and changes nothing. A saved one shows in its B.
    telling = [x for name, x in corners.items() if "lora_" not in name or ("lora_B" in name and any(x))]
    return group.broadcast(derive_seed(telling))


@torch.no_grad()
def restore_weights(policy: Policy, checkpoint: Checkpoint, group: Group) -> None:
    """Load a checkpoint's weights and state into the policy from which its run started."""
    if checkpoint.state["starting_model"] not in (None, fingerprint(policy, group)):
        raise UsageError(
            f"model.name no longer has the weights that {checkpoint.folder} was trained from. "
            f"Keep the run's model and policy.kind, or {GO_ON}."
        )
    policy.restore(checkpoint.state["agent"])
    if checkpoint.state["update"] == 0:
        return
    stored, own = checkpoint.tensors(WEIGHTS), policy.stored()
    misfits = stored.keys() ^ own.keys() or {name for name in own if own[name].shape != stored[name].shape}
    if misfits:
        raise UsageError(
            f"{checkpoint.folder / WEIGHTS} does not fit these settings: {len(misfits)} tensors differ, "
            f"{min(misfits)} among them"
        )
    for name, tensor in own.items():
        copy_into(tensor, stored[name])


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C."""
    with _handled_by(signal.default_int_handler):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay a signal until the block has ended."""
    received = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        raise KeyboardInterrupt


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    # Python delivers signals to the main thread alone.
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
