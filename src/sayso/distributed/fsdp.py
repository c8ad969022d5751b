"""Sharding a model's weights, gradients and optimiser state with FSDP2."""

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from sayso.distributed.data_parallel import DataParallel
from sayso.distributed.fsdp_sync import lockstep_of
from sayso.distributed.group import Group
from sayso.distributed.ranks import LOOPBACK, network_variables
from sayso.distributed.rendezvous import backend
from sayso.distributed.tensors import copy_from_main, full_tensor, is_sharded, local_part
from sayso.errors import UsageError
from sayso.model import memory
from sayso.model.packing.network import Network
from sayso.model.packing.tree import Tree
from sayso.model.parallel import Parallel, divide_gradients, local_calls


def meta_copy(model: Any) -> Any:
    """A copy of a model whose parameters have shapes but no memory."""
    blanks = {id(parameter): _blank(parameter) for parameter in model.parameters()}
    return copy.deepcopy(model, blanks)


def fill(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a meta copy these weights, by name. Tied weights stay tied."""
    _replace(model, lambda name, blank: nn.Parameter(weights[name].detach(), blank.requires_grad))


class Fsdp(DataParallel):
    """Each rank holds a shard of the weights. Each block is an FSDP unit, and the rest is one more.

    Every pass needs all ranks, so a rank with nothing to compute still makes the call, with an empty batch.
    Heads stay whole on every rank, so a loss or a sampling hook can call them directly.
    """

    device: torch.device
    sharded = True

    def __init__(self, group: Group, model: Any, device: torch.device, reshard: bool, offload: bool) -> None:
        super().__init__(group)
        self.device, self.reshard, self.offload = device, reshard, offload
        self.meta_model = meta_copy(model)  # from before sharding, which changes the modules' classes
        self._lockstep = lockstep_of(group)
        self._copies: dict[Network, Network] | None = None  # inside frozen(), what `for_sampling` gave
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # FSDP computes on the current one
        if not dist.is_initialized():  # one worker that offloads
            os.environ.update(network_variables(LOOPBACK))
            dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
        # A head's single bias, stepped among shards, causes this warning. The step is correct.
        warnings.filterwarnings("ignore", "Found a non-scalar tensor with numel=1")
        # These blocks return views, which nothing writes to.
        warnings.filterwarnings(
            "ignore", r"FSDP2-wrapped module \(FSDP(\w*T5Block|OPTDecoderLayer)\) returned a view"
        )
        ranks = (
            group.cpu_group
            if group.cpu_group and device.type == "cpu"
            else group.gpu_group or dist.group.WORLD
        )
        self.mesh = DeviceMesh.from_group(ranks, device.type)  # type: ignore[arg-type]

    @contextmanager
    def session(self, trains: bool = False) -> Iterator[None]:
        if torch.is_grad_enabled() and not trains and not self._lockstep.in_session:
            raise UsageError(
                "A sharded model gives gradients by backward or update. Use torch.no_grad() here."
            )
        with local_calls(), self._lockstep.session():
            yield

    @contextmanager
    def frozen(self, prefixes: bool) -> Iterator[None]:
        outer = self._copies
        self._copies = {} if outer is None else outer
        try:
            with super().frozen(prefixes):
                yield
        finally:
            self._copies = outer

    def for_sampling(self, network: Network) -> Network:
        """A whole copy where every rank has room for one, since shards are gathered again for each token."""
        copies = {} if self._copies is None else self._copies
        # Inside a session, the other ranks may not make this call.
        if network not in copies and not self._lockstep.in_session:
            copies[network] = self._whole_copy(network) or network
        return copies.get(network, network)

    @torch.no_grad()
    def _whole_copy(self, network: Network) -> Network | None:
        lowered = {
            id(weight)
            for block in network.model_parts.blocks
            for weight in block.parameters()
            if network.runner.precision == "bfloat16" and weight.dim() > 1 and weight.is_floating_point()
        }
        shards = dict(network.model.named_parameters())
        types = {name: torch.bfloat16 if id(p) in lowered else p.dtype for name, p in shards.items()}
        size = sum(shard.numel() * types[name].itemsize for name, shard in shards.items())
        sharers = self.group.info.local_size if self.device.type == "cpu" else 1
        # The other half is for keys and values.
        if not all(self.group.gather(size <= memory.available(self.device) / sharers / 2)):
            return None
        model = meta_copy(self.meta_model).requires_grad_(False).eval()
        with self.group.exchange():
            fill(model, {name: full_tensor(p.to(types[name]), self.device) for name, p in shards.items()})
        whole = network.with_model(model.to(self.device))
        whole.heads = network.heads
        whole(Tree([whole.line((0,), ())]), len)  # an encoder must have run once before cached sources serve
        return whole

    def backward(self, total: Tensor | None) -> None:
        self._lockstep.backward(total)

    def reduce_gradients(self, parameters: Sequence[Tensor], count: float) -> None:
        super().reduce_gradients([p for p in parameters if not is_sharded(p)], count)
        # FSDP has already averaged the shards' gradients over the ranks.
        divide_gradients([p for p in parameters if is_sharded(p)], count / self.size)

    def gradient_norm(self, parameters: Sequence[Tensor]) -> float:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        own = [local_part(gradient) for gradient in gradients if is_sharded(gradient) or self.group.is_main]
        return math.hypot(*self.group.gather(float(nn.utils.get_total_norm(own))))

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Point an optimiser from before sharding at the shards. Otherwise it would train nothing."""
        for group in optimizer.param_groups:
            if any(hasattr(p, "sharded_as") and optimizer.state.get(p) for p in group["params"]):
                raise UsageError(
                    "This optimiser has stepped the whole model. Build a new one for its shards."
                )
            group["params"] = [getattr(p, "sharded_as", p) for p in group["params"]]

    def stepping(self) -> AbstractContextManager[None]:
        return implicit_replication()  # lets one kernel take shards and whole heads together

    def reference(self, network: Network) -> tuple[Network, Parallel]:
        """The copy shares the shards that are frozen."""
        named = network.model.named_parameters()
        shards = {name: p.detach().clone() if p.requires_grad else p for name, p in named}
        frozen = network.with_model(meta_copy(self.meta_model).requires_grad_(False).eval())
        parallel = Fsdp(self.group, frozen.model, self.device, self.reshard, self.offload)
        self._wrap(frozen)
        fill(frozen.model, shards)
        self._lockstep.attach(frozen)
        return frozen, parallel

    def shard(self, network: Network) -> None:
        """Shard a network in place, from rank 0's weights. The other ranks may hold a meta copy.

        Only one weight at a time is whole on a device, and each is freed once it has been scattered.
        """
        model = network.model
        if getattr(model, "is_quantized", False) or len({p.device for p in model.parameters()}) > 1:
            raise UsageError("A model that is quantised, or split over devices, cannot be sharded as well.")
        whole = dict(model.named_parameters())
        self._wrap(network)
        with self.group.exchange():
            _replace(model, lambda name, blank: self._scattered(whole.pop(name)))
        self._lockstep.attach(network)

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

    def _scattered(self, weight: nn.Parameter) -> nn.Parameter:
        values = torch.empty_like(weight, device=self.device) if weight.is_meta else weight.detach()
        values = values.to(self.device).contiguous()
        if values.dim():
            values = distribute_tensor(values, self.mesh, [Shard(0)])
            values = values.cpu() if self.offload else values
        else:
            copy_from_main([values], self.group)
        shard = nn.Parameter(values, weight.requires_grad)
        vars(weight)["sharded_as"] = shard  # for an optimiser that was built earlier
        return shard


def _expect_idle_experts(block: Any) -> None:
    """Make FSDP reduce unused experts too. Otherwise ranks would mix the gradients of different experts."""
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
