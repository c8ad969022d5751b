"""Sizing passes and caches by the device's memory, and trying again with less when it runs out."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import psutil
import torch

from sayso.errors import UsageError
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network

log = logging.getLogger("sayso")
T = TypeVar("T")

_RETRYING: ContextVar[Any] = ContextVar("retrying", default=None)
_CPU_BUDGET, _GPU_BUDGET = 2048, 4096
_FEWEST_TOKENS, _MOST_GPU_TOKENS = 256, 16_384
_TRAINING_BYTES = 16  # for each trained weight: its gradient, Adam's two moments and the reference's copy
_CPU_CACHE = 512 * 2**20


def available(device: torch.device) -> float:
    """The bytes that sayso may still fill.

    In main memory it is a fixed share of the whole, so that the same calls always give the same bits.
    """
    if device.type != "cuda":
        return psutil.virtual_memory().total / 4
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


def cache_bytes(device: torch.device) -> float:
    """The default size of what `frozen()` keeps."""
    return available(device) / 4 if device.type == "cuda" else _CPU_CACHE


def default_budget(device: torch.device, network: Network | None = None) -> int:
    """The distinct tokens in one pass: as many as can be trained on, or a cautious number for any model."""
    if network is None:
        return _GPU_BUDGET if device.type == "cuda" else _CPU_BUDGET
    room, most = available(device), _CPU_BUDGET
    if device.type == "cuda":
        weights = [weight for weight in network.parameters() if weight.device == device]
        room -= _TRAINING_BYTES * sum(weight.numel() for weight in weights if weight.requires_grad)
        room, most = 0.7 * room, _MOST_GPU_TOKENS  # the rest is for logits and for the backward pass
    tokens = int(room / activation_bytes(network)) // _FEWEST_TOKENS * _FEWEST_TOKENS
    return min(max(tokens, _FEWEST_TOKENS), most)


def activation_bytes(network: Network) -> float:
    """About what the backward pass needs kept for each token, judged by the matrices' inputs and outputs."""
    config = network.model_parts.config
    experts = getattr(config, "num_experts_per_tok", None)
    widths = [
        _width(block, experts if isinstance(experts, int) else 1) for block in network.model_parts.blocks
    ]
    each = 4 if network.runner.precision == "bfloat16" else 6
    if network.recompute or network.model_parts.wants_checkpointing:
        return each * (2 * max(widths, default=1) + len(widths) * getattr(config, "hidden_size", 1024))
    return each * max(sum(widths), 1)


def _width(module: Any, experts: int) -> float:
    if hasattr(module, "in_features"):  # a quantised or adapted layer's weights have other shapes
        return module.in_features + module.out_features
    matrices = (weight for weight in module.parameters(recurse=False) if weight.dim() > 1)
    own = sum(sum(weight.shape[-2:]) * (experts if weight.dim() > 2 else 1) for weight in matrices)
    for name, child in module.named_children():
        listed = name == "experts" and isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        own += _width(child, experts) * (experts / len(child) if listed else 1)
    return own


def retry(lm: Any, work: Callable[[], T], cache: KVCache | None = None) -> T:
    """Call `work` until it fits: with ever smaller passes of a `LanguageModel`, then with checkpointing.

    What helped stays in force, but one call at most halves the budget, in case its trouble was a passing one.
    """
    if _RETRYING.get() is lm:  # the outer call can change more
        return work()
    network, before = lm.network, (lm.token_budget, lm.network.recompute)
    token, last_try = _RETRYING.set(lm), False
    try:
        while True:
            network.largest_pass = 0
            try:
                result = work()
                lm.token_budget = max(lm.token_budget, before[0] // 2)
                return result
            except Exception as error:
                if not ran_out(error):
                    raise
                if last_try or lm.parallel.sharded:
                    what = "one sequence does not fit" if last_try else "a pass of a sharded model"
                    raise does_not_fit(what) from error
            if smaller := min(lm.token_budget, network.largest_pass) // 2:
                lm.token_budget = smaller
                log.warning("Out of memory. Trying again with %d tokens in a pass.", smaller)
            else:
                last_try, lm.token_budget = True, 1
                network.recompute |= torch.is_grad_enabled()
                log.warning(
                    "Out of memory. Trying again with one sequence at a time, and keeping less of it."
                )
            if cache is not None:
                cache.clear()
            release()
    except BaseException:
        lm.token_budget, network.recompute = before
        raise
    finally:
        _RETRYING.reset(token)


def ran_out(error: BaseException | None) -> bool:
    """Whether this error, or its cause, is an allocation that failed."""
    if error is None:
        return False
    # Only CUDA's allocator has an error type of its own.
    said = type(error) is RuntimeError and any(
        words in str(error) for words in ("can't allocate memory", "MPS backend out of memory")
    )
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError) or ran_out(error.__cause__)


def release() -> None:
    """Free what a failed pass has left behind."""
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn running out of memory, where nothing can be tried again, into one message."""
    try:
        yield
    except Exception as error:
        if ran_out(error) and not isinstance(error, UsageError):
            raise does_not_fit(what) from error
        raise


def does_not_fit(what: str) -> UsageError:
    return UsageError(
        f"Out of memory: {what}. These settings need less: a lower model.token_budget, "
        "model.gradient_checkpointing, model.lora, model.quantize, distributed.shard, and shorter sequences "
        "by policy.max_new_tokens or prompt.history."
    )
