"""Faster ways to compute some layers, which give the same numbers up to rounding."""

import os
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from sayso.model.packing.gpu_kernels import HeadProduct
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.patching import patched

Kernel = Callable[..., Tensor]  # of a module, a cache or None, and the module's own arguments
_LARGE_WEIGHT = 2**17
_RMS_NORMS = {"LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm"}
_MANY_ROWS = 4
_STREAMED_ROWS = {"AVX2": range(8, 33), "AVX512": (16, 32)}

# oneDNN compiles a kernel for each shape, and it and torch each keep 1,024 of them, at about a megabyte
# apiece. Every pack has a new length, so memory would climb for hundreds of steps.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "96")


def take(values: Tensor, index: np.ndarray) -> Tensor:
    """`values[index]`, with a gradient that is summed in a fixed order."""
    return values.index_select(0, torch.from_numpy(index).to(values.device))


def faster_kernels(modules: Iterable[Any]) -> list[tuple[nn.Module, Kernel]]:
    """The modules that have a faster forward, each with that function."""
    found: list[tuple[nn.Module, Kernel]] = []
    for module in modules:
        if type(module) is NewGELUActivation:
            found.append((module, _gelu))
        elif type(module).__name__ in _RMS_NORMS:
            found.append((module, _rms_norm))
        elif type(module) in (nn.Linear, Conv1D) and module.weight.numel() >= _LARGE_WEIGHT:
            found.append((module, _linear))
        elif (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
            found.append((module, _lora))
        elif hasattr(module, "has_gate") and hasattr(module, "down_proj"):  # transformers' fused experts
            found.append((module, _experts))
    return found


@lru_cache
def _amd_instructions() -> str:
    """On an AMD CPU with oneDNN, its vector instructions. torch's default, MKL, is tuned for Intel's."""
    abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    usable = "AMD" in abilities.get("cpu_name", "") and torch.backends.mkldnn.is_available()
    return torch.backends.cpu.get_cpu_capability() if usable else ""


def prefers_onednn() -> bool:
    """Whether this is an AMD CPU with AVX-512, which oneDNN uses and MKL does not."""
    return _amd_instructions() == "AVX512"


def streams_weight(rows: int, weight: Tensor) -> bool:
    """Whether oneDNN is faster with the weight as its left factor, which it reads without repacking it."""
    suits = rows in _STREAMED_ROWS.get(_amd_instructions(), ()) and weight.is_contiguous()
    return suits and not torch.is_grad_enabled()


def _gelu(module: nn.Module, cache: KVCache | None, inputs: Tensor) -> Tensor:
    return nn.functional.gelu(inputs, approximate="tanh")


def _rms_norm(module: Any, cache: KVCache | None, inputs: Tensor) -> Tensor:
    weight = module.weight
    if weight.dtype != torch.float32:
        return type(module).forward(module, inputs)
    return torch.rms_norm(inputs.float(), weight.shape, weight, module.variance_epsilon)


def _linear(module: Any, cache: KVCache | None, inputs: Tensor) -> Tensor:
    weight = module.weight.t() if isinstance(module, Conv1D) else module.weight
    if type(weight) not in (nn.Parameter, Tensor) or weight.dtype != torch.float32:
        return type(module).forward(module, inputs)
    if torch.is_autocast_enabled(inputs.device.type):
        weight = cache.lowered(module, weight, torch.bfloat16) if cache else weight  # or autocast converts it
        return nn.functional.linear(inputs, weight, module.bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if inputs.is_cpu and inputs.dtype == weight.dtype:
        if streams_weight(len(rows), weight):
            result = product(weight, rows).t().contiguous().view(*inputs.shape[:-1], -1)
            return result if module.bias is None else result.add_(module.bias)
        if len(rows) >= _MANY_ROWS and prefers_onednn():
            return _Product.apply(rows, weight, module.bias).view(*inputs.shape[:-1], -1)
    return nn.functional.linear(inputs, weight, module.bias)


def _lora(module: Any, cache: KVCache | None, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """One plain adapter in two products. PEFT also copies the input to float32, scales and adds."""
    names = [name for name in module.active_adapters if name in module.lora_A]
    if len(names) == 1 and not (
        args or kwargs or module.merged or module.disable_adapters or module.lora_variant
    ):
        down, up = module.lora_A[names[0]], module.lora_B[names[0]]
        same_type = inputs.dtype == up.weight.dtype or torch.is_autocast_enabled(inputs.device.type)
        if same_type and up.bias is None and up.weight.device == inputs.device:
            base, low = module.base_layer(inputs), down(inputs).flatten(0, -2)
            return base.flatten(0, -2).addmm(low, up.weight.t(), alpha=module.scaling[names[0]]).view_as(base)
    return type(module).forward(module, inputs, *args, **kwargs)


def _lowered(owner: Hashable, weight: Tensor, dtype: torch.dtype, cache: KVCache | None) -> Tensor:
    return cache.lowered(owner, weight, dtype) if cache else weight.to(dtype)


def _experts(module: Any, cache: KVCache | None, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Autocast does not reach grouped products, which would run in their weights' float32."""
    lowers = torch.is_autocast_enabled(inputs.device.type)
    matrices = [
        (module, name, _lowered((module, name), weight, torch.bfloat16, cache))
        for name, weight in module.named_parameters(recurse=False)
        if lowers and weight.dim() == 3 and weight.dtype == torch.float32
    ]
    with patched(matrices):
        return type(module).forward(module, inputs, *args, **kwargs)


def vocabulary_head(module: Any, cache: KVCache | None, inputs: Tensor) -> Tensor:
    """On a GPU, a float32 product for a large vocabulary would take as long as all the blocks in bfloat16."""
    halved = _lowered((module, "head"), module.weight.detach(), torch.float16, cache)
    logits = HeadProduct.apply(inputs.flatten(0, -2), module.weight, halved).unflatten(0, inputs.shape[:-1])
    return logits if module.bias is None else logits + module.bias


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`, by oneDNN."""
    dense = weight if weight.t().is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, dense, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        # Applied again, so that gradients of gradients work too.
        multiply = _Product.apply
        if not for_weight:
            of_weight = None
        elif weight.is_contiguous():
            of_weight = multiply(gradient.t(), inputs.t(), None)
        else:
            of_weight = multiply(inputs.t(), gradient.t(), None).t()
        of_inputs = multiply(gradient, weight.t(), None) if for_inputs else None
        return of_inputs, of_weight, gradient.sum(0) if for_bias else None
