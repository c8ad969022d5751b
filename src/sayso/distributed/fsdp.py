"""Turning a model's weights into FSDP2 shards."""

import copy
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from sayso.distributed.group import Group
from sayso.distributed.ranks import LOOPBACK, network_variables
from sayso.distributed.rendezvous import backend
from sayso.distributed.tensors import copy_from_main
from sayso.errors import UsageError
from sayso.model.packing.network import Network


def meta_copy(model: Any) -> Any:
    """A copy of a model whose parameters have shapes but no memory."""
    blanks = {id(parameter): _blank(parameter) for parameter in model.parameters()}
    return copy.deepcopy(model, blanks)


def fill(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Gives a hollow model these weights, by name. Those that were tied stay tied."""
    _replace(model, lambda name, blank: nn.Parameter(weights[name].detach(), blank.requires_grad))


def follow_shards(optimizer: torch.optim.Optimizer) -> None:
    """Points an optimiser from before sharding at the shards. Otherwise it would train nothing, silently."""
    for group in optimizer.param_groups:
        if any(hasattr(weight, "sharded_as") and optimizer.state.get(weight) for weight in group["params"]):
            raise UsageError("This optimiser has stepped the whole model. Build a new one for its shards.")
        group["params"] = [getattr(weight, "sharded_as", weight) for weight in group["params"]]


class Sharding:
    """How one team shards: each block is a unit, and the rest of the model is one more.

    Heads stay whole on every worker, so a loss or a sampling hook can call them directly.
    """

    def __init__(self, group: Group, device: torch.device, reshard: bool, offload: bool) -> None:
        self.group, self.device, self.reshard, self.offload = group, device, reshard, offload
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # FSDP computes on the current one
        if not dist.is_initialized():  # one worker that offloads
            os.environ.update(network_variables(LOOPBACK))
            dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
        # An optimiser that steps a whole head's single bias among shards draws this, and does right.
        warnings.filterwarnings("ignore", "Found a non-scalar tensor with numel=1")
        # These blocks hand on views, which nothing writes to.
        warnings.filterwarnings(
            "ignore", r"FSDP2-wrapped module \(FSDP(\w*T5Block|OPTDecoderLayer)\) returned a view"
        )
        ranks = (
            group.cpu_group
            if group.cpu_group and device.type == "cpu"
            else group.gpu_group or dist.group.WORLD
        )
        self.mesh = DeviceMesh.from_group(ranks, device.type)  # type: ignore[arg-type]

    def scatter(self, network: Network) -> None:
        """Shards a network in place, from worker 0's weights. The others' model may be hollow.

        Only one weight at a time is whole on a device, and each is freed once it has been dealt out.
        """
        model = network.model
        if getattr(model, "is_quantized", False) or len({p.device for p in model.parameters()}) > 1:
            raise UsageError("A model that is quantised, or split over devices, cannot be sharded as well.")
        whole = dict(model.named_parameters())
        self._wrap(network)
        with self.group.exchange():
            _replace(model, lambda name, blank: self._dealt(whole.pop(name)))

    def adopt(self, network: Network, shards: Mapping[str, Tensor]) -> None:
        """Shards a hollow network whose shards are at hand."""
        self._wrap(network)
        fill(network.model, shards)

    def _wrap(self, network: Network) -> None:
        _replace(network.model, lambda name, parameter: _blank(parameter))
        # FSDP2 cannot divide a single number.
        whole = {*network.heads.parameters(), *(p for p in network.model.parameters() if not p.dim())}
        offload = CPUOffloadPolicy(self.device.type == "cuda") if self.offload else OffloadPolicy()
        common: dict[str, Any] = {"mesh": self.mesh, "offload_policy": offload, "ignored_params": whole}
        precision = MixedPrecisionPolicy()
        if network.runner.precision == "bfloat16":
            # Autocast alone would keep its whole bfloat16 copy of every block until the backward pass.
            precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        for block in network.model_parts.blocks:
            fully_shard(block, reshard_after_forward=self.reshard, mp_policy=precision, **common)
            _expect_idle_experts(block)
        fully_shard(network, reshard_after_forward=False, **common)

    def _dealt(self, weight: nn.Parameter) -> nn.Parameter:
        values = torch.empty_like(weight, device=self.device) if weight.is_meta else weight.detach()
        values = values.to(self.device).contiguous()
        if values.dim():
            values = distribute_tensor(values, self.mesh, [Shard(0)])
            values = values.cpu() if self.offload else values
        else:
            copy_from_main([values], self.group)
        dealt = nn.Parameter(values, weight.requires_grad)
        vars(weight)["sharded_as"] = dealt  # for an optimiser that was built earlier
        return dealt


def _expect_idle_experts(block: Any) -> None:
    """Where each expert is a module, workers would exchange the gradients of different ones, as if alike."""
    experts = (m for name, m in block.named_modules() if name.endswith("experts"))
    listed = (m for m in experts if isinstance(m, nn.ModuleDict | nn.ModuleList))
    if not any(weight.requires_grad for module in listed for weight in module.parameters()):
        return
    if not hasattr(block, "set_reduce_scatter_unused_params"):
        raise UsageError("Sharding this mixture of experts needs torch 2.13 or later.")
    block.set_reduce_scatter_unused_params(True)


def _blank(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _replace(model: nn.Module, make: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    places = list(model.named_parameters(remove_duplicate=False))
    made: dict[int, nn.Parameter] = {}
    for name, parameter in places:
        if id(parameter) not in made:
            made[id(parameter)] = make(name, parameter)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(parameter)])
