"""Running a language model on all the ranks of a process group."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sayso.distributed.data_parallel import DataParallel
from sayso.distributed.group import Group
from sayso.distributed.pickling import pack
from sayso.distributed.tensors import copy_from_main
from sayso.errors import UsageError
from sayso.model import LanguageModel, devices, load, memory
from sayso.model.packing.network import Network
from sayso.model.tokenization import TokenRules

Heads = Mapping[str, nn.Module] | Callable[[LanguageModel], Mapping[str, nn.Module]] | None


def parallelize(
    lm: LanguageModel,
    group: Group,
    *,
    shard: bool = False,
    offload: bool = False,
    reshard: bool = True,
    device: torch.device | None = None,
) -> LanguageModel:
    """Return the model as all ranks run it, starting from rank 0's weights. Use it in place of `lm`.

    Args:
        shard: each worker keeps a part of the weights, the gradients and the optimiser's state.
        offload: the shards stay on the CPU between uses.
        reshard: free each block after each pass. False trades memory for less traffic.
        device: where shards compute, if not where `lm` is.
    """
    _check_offload(shard, offload)
    copy_from_main([*lm.heads.parameters(), *lm.heads.buffers()], group)
    if not _needs_shards(group, shard, offload):
        copy_from_main((weight for weight in lm.model.parameters() if weight.requires_grad), group)
        return lm if group.size == 1 else lm.running(lm.network, DataParallel(group))
    from sayso.distributed.fsdp import Fsdp  # FSDP is slow to import

    fsdp = Fsdp(group, lm.model, device or lm.device, reshard, offload)
    fsdp.shard(lm.network)
    return lm.running(lm.network, fsdp)


def load_parallel(
    group: Group,
    model: Any,
    *,
    shard: bool = False,
    offload: bool = False,
    reference: bool = False,
    heads: Heads = None,
    **load_arguments: Any,
) -> tuple[LanguageModel, LanguageModel | None]:
    """Load a model for all ranks, and its reference if asked. `heads` may be a function of the model."""
    _check_offload(shard, offload)
    if _needs_shards(group, shard, offload):
        lm, device = _load_once(group, model, **load_arguments)
        lm = parallelize(lm, group, shard=True, offload=offload, device=device)
    else:
        lm = load(model, **load_arguments)
        if load_arguments.get("pretrained", True) is not True:
            copy_from_main((weight for weight in lm.parameters() if not weight.requires_grad), group)
        lm = parallelize(lm, group)
    for name, head in ((heads(lm) if callable(heads) else heads) or {}).items():
        lm.add_head(name, head)
    return lm, lm.reference() if reference else None


def _check_offload(shard: bool, offload: bool) -> None:
    if offload and not shard:
        raise UsageError("offload moves shards to the CPU, so it needs shard as well.")


def _needs_shards(group: Group, shard: bool, offload: bool) -> bool:
    return shard and (group.size > 1 or offload)


def _load_once(
    group: Group, model: Any, *, device: Any = "auto", precision: str = "auto", **options: Any
) -> tuple[LanguageModel, torch.device]:
    """Load the model on rank 0's CPU. The other ranks get a meta copy, and never hold more than shards."""
    from sayso.distributed.fsdp import meta_copy

    target, *more = devices.resolve(device)
    if more or options.get("quantize") or target.type == "mps":
        raise UsageError("Sharding needs one CPU or CUDA device for each worker, and no quantisation.")
    if group.is_main:
        lm = load(model, device="cpu", precision=devices.choose_precision(precision, [target]), **options)
        network = lm.network
        if options.get("token_budget") is None:  # cautious, since a sharded pass cannot be tried again
            lm.token_budget = min(memory.default_budget(target), memory.default_budget(target, network))
        plan = (lm.precision, lm.layout, network.recompute, network.layout.stepwise, network.footprint)
        group.broadcast(
            pack((meta_copy(lm.model), lm.tokenizer, plan, lm.hidden_size, lm.token_budget, lm.cache_mb))
        )
        return lm, target
    blank, tokenizer, plan, hidden_size, budget, cache_mb = pickle.loads(group.broadcast(b""))
    network = Network(blank, *plan)
    token_rules = TokenRules(
        network.model_parts, tokenizer, options.get("special_tokens", True), options.get("truncate")
    )
    heads_only = options.get("train_blocks") == 0
    return LanguageModel(network, token_rules, hidden_size, budget, cache_mb, heads_only=heads_only), target
