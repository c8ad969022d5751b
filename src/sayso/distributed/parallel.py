"""Giving a policy to a team."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sayso.distributed.dividing import Dividing
from sayso.distributed.group import Group
from sayso.distributed.pickling import pack
from sayso.distributed.replica import Replica
from sayso.distributed.tensors import copy_from_main
from sayso.errors import UsageError
from sayso.model import LanguageModel, devices, load, loading
from sayso.model.packing.network import Network
from sayso.model.tokenization import TokenRules

Heads = Mapping[str, nn.Module] | Callable[[LanguageModel], Mapping[str, nn.Module]] | None


def spread(
    lm: LanguageModel,
    group: Group,
    *,
    shard: bool = False,
    offload: bool = False,
    reshard: bool = True,
    divide: bool = True,
    device: torch.device | None = None,
) -> LanguageModel:
    """The same policy, run by the whole team and starting from worker 0's weights. Use it in place of `lm`.

    Args:
        shard: each worker keeps a part of the weights, the gradients and the optimiser's state.
        offload: the shards stay on the CPU between uses.
        reshard: free each block after each pass. False trades memory for less traffic.
        divide: all workers make each call with the same batch, and it is divided. If False each brings
            its own batch and gets its own results, and `backward` gives the gradient of all together.
        device: where shards compute, if not where `lm` is.
    """
    _check_offload(shard, offload)
    copy_from_main([*lm.heads.parameters(), *lm.heads.buffers()], group)
    if not _needs_shards(group, shard, offload):
        copy_from_main((weight for weight in lm.model.parameters() if weight.requires_grad), group)
        return lm if group.size == 1 else (Dividing if divide else Replica)(lm, group)
    from sayso.distributed.fsdp import Sharding, meta_copy
    from sayso.distributed.sharded import DividingSharded, Sharded  # FSDP is slow to import

    sharding, blank = Sharding(group, device or lm.device, reshard, offload), meta_copy(lm.model)
    sharding.scatter(lm.network)
    return (DividingSharded if divide else Sharded)(lm, sharding, blank)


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
    """Loads a policy for the team, and its reference if asked. `heads` may be a function of the policy."""
    _check_offload(shard, offload)
    if _needs_shards(group, shard, offload):
        lm, device = _load_once(group, model, **load_arguments)
        lm = spread(lm, group, shard=True, offload=offload, device=device)
    else:
        lm = load(model, **load_arguments)
        if load_arguments.get("pretrained", True) is not True:
            copy_from_main((weight for weight in lm.parameters() if not weight.requires_grad), group)
        lm = spread(lm, group)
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
    """Worker 0 reads the model, on its CPU. The others get a hollow copy, and never hold more than shards."""
    from sayso.distributed.fsdp import meta_copy

    target, *more = devices.resolve(device)
    if more or options.get("quantize") or target.type == "mps":
        raise UsageError("Sharding needs one CPU or CUDA device for each worker, and no quantisation.")
    if options.get("token_budget") is None:
        options["token_budget"] = loading.default_budget(target)
    if group.is_main:
        lm = load(model, device="cpu", precision=devices.choose_precision(precision, [target]), **options)
        plan = (lm.precision, lm.layout, lm.network.recompute, lm.network.layout.stepwise)
        group.broadcast(
            pack((meta_copy(lm.model), lm.tokenizer, plan, lm.hidden_size, lm.token_budget, lm.cache_mb))
        )
        return lm, target
    blank, tokenizer, plan, *sizes = pickle.loads(group.broadcast(b""))
    network = Network(blank, *plan)
    token_rules = TokenRules(
        network.model_parts, tokenizer, options.get("special_tokens", True), options.get("truncate")
    )
    return LanguageModel(network, token_rules, *sizes), target
