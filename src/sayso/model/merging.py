"""A trained model as a plain transformers one."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from sayso.model.hub import reading


def merged(model: Any) -> Any:
    """The model with any adapter added into it, and all weights trainable. The argument is spent."""
    if getattr(model, "is_quantized", False):
        return _dequantised(model.get_base_model() if hasattr(model, "get_base_model") else model)
    _untie_adapted(model)
    return (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).requires_grad_()


def _untie_adapted(model: Any) -> None:
    """An adapter on one of two tied layers would otherwise be merged into both."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in (module.base_layer for module in model.modules() if hasattr(module, "base_layer")):
        if uses[id(layer.weight)] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())


@torch.no_grad()
def _dequantised(model: Any) -> Any:
    """PEFT's own merge would round the adapter away to 4 bits."""
    with reading("model", model.name_or_path):
        plain = type(model).from_pretrained(model.name_or_path, dtype=torch.float32)
    model.eval()
    for name, target in plain.named_modules():
        source = model.get_submodule(name)
        layer = getattr(source, "base_layer", source)
        for kind, weight in target.named_parameters(recurse=False):
            if kind == "weight" and (layer is not source or hasattr(layer.weight, "quant_state")):
                weight.copy_(_weight_of(source, target))
            else:
                weight.copy_(getattr(layer, kind))
    return plain


def _weight_of(source: nn.Module, target: Any) -> torch.Tensor:
    """A linear map is what it does to the unit vectors. GPT-2's layers keep theirs transposed."""
    linear = isinstance(target, nn.Linear)
    units = torch.eye(target.weight.shape[1 if linear else 0], device=next(source.parameters()).device)
    columns = source(units) - source(torch.zeros_like(units))
    return columns.T if linear else columns
