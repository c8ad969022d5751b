"""Choosing which weights train: LoRA, the top blocks, and the reference that shares the rest."""

import copy
import importlib.util
import logging
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn

from sayso.errors import UsageError
from sayso.importing import import_extra
from sayso.model.packing.model_parts import ModelParts, blocks_of
from sayso.model.packing.patches import patched


@dataclass(frozen=True)
class Lora:
    """A new low-rank adapter. The rest of the model is frozen."""

    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0  # saved with the adapter; sayso's own passes use no dropout
    targets: str | Sequence[str] | None = None  # module names, or a pattern; by default all linear layers

    def __post_init__(self) -> None:
        if self.rank < 1 or self.alpha <= 0 or not 0 <= self.dropout < 1:
            raise UsageError(f"LoRA needs rank >= 1, alpha > 0 and 0 <= dropout < 1, not {self}.")


def as_lora(settings: Lora | Mapping[str, Any] | None) -> Lora | None:
    if settings is None or isinstance(settings, Lora):
        return settings
    known = [field.name for field in fields(Lora)]
    if not isinstance(settings, Mapping) or set(settings) - set(known):
        raise UsageError(f"lora takes a Lora, or a dict with some of the keys {known}, not {settings!r}.")
    return Lora(**settings)


def import_bitsandbytes() -> None:
    """On some CPUs its import would fetch a kernel from the hub, for a path that sayso switches off."""
    chatter = logging.getLogger("bitsandbytes.backends.cpu.ops")
    present = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with patched([(chatter, "disabled", True)]):
            import_extra("bitsandbytes", "quantize")
    finally:
        del sys.modules["kernels"]
        if present is not None:
            sys.modules["kernels"] = present


def _peft() -> Any:
    """Slow to import, and only adapters need it. It imports bitsandbytes where that is installed."""
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()
    return importlib.import_module("peft")


def add_lora(model: Any, lora: Lora) -> Any:
    peft = _peft()
    targets = lora.targets or _linear_layers(model)
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets if isinstance(targets, str) else list(targets),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"Cannot add LoRA to {targets!r}: {error}") from error


def _linear_layers(model: Any) -> str | list[str]:
    # Mamba's mixer reads some of its layers' weights directly, which would bypass their adapters.
    if any(hasattr(module, "A_log") and hasattr(module, "in_proj") for module in model.modules()):
        return ["in_proj", "x_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
    return "all-linear"


def continue_adapter(model: Any, folder: str) -> Any:
    return _peft().PeftModel.from_pretrained(model, folder, is_trainable=True)


def check_blocks(model_parts: ModelParts, count: int) -> None:
    most = len(blocks_of(model_parts.decoder))
    if not hasattr(count, "__index__") or not 0 <= count <= most:
        raise UsageError(f"train_blocks must be from 0 to the model's {most} blocks, not {count!r}.")


def freeze_below(model_parts: ModelParts, count: int) -> None:
    """Freeze all but the decoder's top `count` blocks and, with any of those, the norm that follows them."""
    blocks = blocks_of(model_parts.decoder)
    kept = {id(p) for block in blocks[len(blocks) - count :] for p in block.parameters()}
    for name, module in model_parts.decoder.named_children():
        if count and (name in ("ln_f", "norm", "norm_f", "layer_norm") or name.startswith("final_")):
            kept |= {id(parameter) for parameter in module.parameters()}
    for parameter in model_parts.base.parameters():
        if id(parameter) not in kept:
            parameter.requires_grad_(False)


def freeze_vocabulary(model_parts: ModelParts) -> None:
    """Freeze the embeddings of tokens and positions, and the vocabulary head."""
    in_blocks = {module for block in model_parts.blocks for module in block.modules()}
    for module in model_parts.base.modules():
        is_table = isinstance(module, nn.Embedding) and module not in in_blocks
        if is_table or module is model_parts.base.get_output_embeddings():
            module.requires_grad_(False)


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy that holds the same tensors where they are frozen, and snapshots of the others."""
    shared: list[Any] = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    shared += [parameter.quant_state for parameter in shared if hasattr(parameter, "quant_state")]
    with torch.no_grad():
        twin = copy.deepcopy(model, {id(item): item for item in shared})
    return twin.requires_grad_(False).eval()
