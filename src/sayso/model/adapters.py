"""Choosing which weights train: adding, checking and merging adapters, and freezing layers."""

import copy
import importlib.util
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
import transformers
from torch import nn

from sayso.errors import UsageError, suggest
from sayso.importing import import_extra
from sayso.model.hub import Name, auto_class, locate, reading
from sayso.model.packing.hf_forward import Runner
from sayso.model.packing.model_parts import ModelParts, blocks_of
from sayso.model.packing.patching import patched

Layers = dict[str, list[nn.Module]]  # an adapter's layers, by the name that the user knows them by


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
    """Import bitsandbytes offline. On some CPUs it would fetch a kernel from the hub that is never used."""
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


def import_peft() -> Any:
    """Import peft, which is slow to import, and which imports bitsandbytes where that is installed."""
    if importlib.util.find_spec("bitsandbytes"):
        import_bitsandbytes()
    return importlib.import_module("peft")


def lora_config(model: Any, lora: Lora) -> Any:
    targets = lora.targets or _default_targets(model)
    return import_peft().LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets if isinstance(targets, str) else list(targets),
        fan_in_fan_out=_has_conv1d(model),
    )


def saved_adapter(model: Any, name: Name) -> Any:
    """The model with a saved adapter, which goes on training."""
    repository, revision = locate(name)
    return import_peft().PeftModel.from_pretrained(model, repository, revision=revision, is_trainable=True)


def _has_conv1d(model: nn.Module) -> bool:
    """Whether the model has GPT-2's linear layers, which keep their weights transposed."""
    return any(type(module).__name__ == "Conv1D" for module in model.modules())


def _default_targets(model: Any) -> str | list[str]:
    # Mamba's mixer reads some of its layers' weights directly, which would bypass their adapters.
    if any(hasattr(module, "A_log") and hasattr(module, "in_proj") for module in model.modules()):
        return ["in_proj", "x_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
    if auto_class(model.config) is transformers.AutoModelForImageTextToText:
        return _text_layers(model)
    return "all-linear"


def _text_layers(model: Any) -> str:
    """A pattern for the linear layers of a multimodal model's decoder. Its vision tower has like names."""
    decoder = ModelParts(model).decoder
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    kinds = {name.rpartition(".")[2] for name, m in decoder.named_modules() if isinstance(m, nn.Linear)}
    return rf"{re.escape(prefix)}\..*\.({'|'.join(sorted(kinds))})"


@contextmanager
def new_adapter(model: Any, config: Any, targets: str | Sequence[str] | None) -> Iterator[tuple[Any, Layers]]:
    """Add an adapter, and give the adapted model and the layers of each of `targets`.

    A target that matches nothing is refused at once. One that the forward pass never calls is refused after
    the block, in which the caller prepares the model to run. A refusal leaves the model without the adapter.
    """
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        adapted = import_peft().get_peft_model(model, config)
    except ValueError as error:
        raise UsageError(f"Cannot add the adapter: {error}") from error
    try:
        layers = target_layers(adapted, targets)
        yield adapted, layers
        _require_called(adapted, layers)
    except UsageError:
        adapted.unload()
        for weight, was in trainable.items():
            weight.requires_grad_(was)
        raise


def _adapter_layers(model: Any) -> dict[str, Any]:
    named = ModelParts(model).base.named_modules()
    return {name: module for name, module in named if hasattr(module, "adapter_layer_names")}


def layers_by_kind(model: Any) -> Layers:
    """The adapter's trainable layers, by the last part of their names."""
    kinds: Layers = {}
    for name, layer in _adapter_layers(model).items():
        if _trains(layer):
            kinds.setdefault(name.rpartition(".")[2], []).append(layer)
    return kinds


def target_layers(model: Any, targets: str | Sequence[str] | None) -> Layers:
    """The adapter's layers for each target of a list, or each kind that a pattern matched.

    PEFT accepts a list of which only one target matches. This refuses the others.
    """
    if not targets or isinstance(targets, str):
        return layers_by_kind(model) if targets and targets != "all-linear" else {}
    layers, configs, found = _adapter_layers(model), model.peft_config.values(), {}

    def listed(*keys: str) -> list[str]:
        return [name for config in configs for key in keys for name in getattr(config, key, None) or ()]

    for target in targets:
        if matches := [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]:
            found[target] = matches
        # PEFT renames the targets of fused experts, and adapts them as parameters.
        elif target in listed("target_modules", "modules_to_save") or not listed("target_parameters"):
            known = {name.rpartition(".")[2] for name, _ in model.named_modules()}
            raise UsageError(f"The adapter's target {target!r} matches no layer.{suggest(target, known)}")
    return found


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def require_unfrozen(layers: Layers, option: str) -> None:
    """Refuse `option` if it has frozen all the layers of one name."""
    for name, members in layers.items():
        if not any(map(_trains, members)):
            raise UsageError(
                f"{option} freezes the adapter on {name!r}, which then would not train. "
                "Change that option, or leave the layer out of the adapter's targets."
            )


@torch.no_grad()
def _require_called(model: Any, layers: Layers) -> None:
    """Refuse layers that a pass over text skips, or whose weights their parent reads directly."""
    if not layers:
        return
    # Which experts run depends on the tokens.
    called = {layer for name, layer in _adapter_layers(model).items() if "experts" in name}
    lowered = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
    runner = Runner(model, "bfloat16" if lowered else "float32")
    ids = torch.zeros(1, 2, dtype=torch.long, device=runner.device)
    inputs = {"input_ids": ids} | ({} if runner.model_parts.encoder is None else {"decoder_input_ids": ids})
    keep_quantized_layout(model)
    with ExitStack() as hooks, runner.running(nullcontext, False, None):
        for layer in {layer for members in layers.values() for layer in members}:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
        model(**inputs, attention_mask=torch.ones_like(ids), use_cache=False)
    for name, members in layers.items():
        if called.isdisjoint(members):
            raise UsageError(
                f"The model's forward pass never calls {name!r}, so an adapter there would not train. "
                "Leave it out of the adapter's targets."
            )


def require_trainable_adapter(model: Any) -> None:
    """Refuse to train a model whose adapter is frozen, disabled or merged, unless its own matrices train."""
    quantizer = getattr(model, "hf_quantizer", None)
    if getattr(model, "is_quantized", False) and quantizer and not quantizer.is_trainable:
        raise UsageError(
            "This model is stored in a quantisation that has no backward pass, so it would not train. "
            "Load it by name with lora, or dequantised."
        )
    if not (adapters := set(getattr(model, "peft_config", ()))):
        return
    trained = [(set(name.split(".")), p) for name, p in model.named_parameters() if p.requires_grad]
    if any(adapters.isdisjoint(parts) and p.dim() > 1 for parts, p in trained):
        return
    layers = [layer for layer in _adapter_layers(model).values() if hasattr(layer, "merged")]
    active = {name for layer in layers for name in layer.active_adapters} or adapters
    if any(layer.disable_adapters for layer in layers):
        state, remedy = "disabled", "Call enable_adapter_layers() first."
    elif any(layer.merged for layer in layers):
        state, remedy = "merged into the frozen weights", "Call unmerge_adapter() first."
    elif not any(active & parts and "modules_to_save" not in parts for parts, _ in trained):
        state, remedy = "frozen", "PEFT loads an adapter for inference unless it is given is_trainable=True."
    else:
        return
    raise UsageError(f"The adapter {min(active)!r} is {state}, so the model would not train. {remedy}")


def keep_quantized_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights, on a CPU, in a form that passes no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def merged(model: Any) -> Any:
    """A plain, trainable transformers model with any adapter added in. `model` cannot be used afterwards."""
    if getattr(model, "is_quantized", False):
        model = _dequantized(model)  # merging into 4-bit weights would round the adapter away
    # An adapter on one of two tied layers must not be merged into both.
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in (module.base_layer for module in model.modules() if hasattr(module, "base_layer")):
        if uses[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    return (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).requires_grad_()


@torch.no_grad()
def _dequantized(model: Any) -> Any:
    """A float32 copy of a quantised model and its adapter."""
    peft, base = import_peft(), ModelParts(model).base
    with reading("model", base.name_or_path):
        commit = getattr(base.config, "_commit_hash", None)
        plain = type(base).from_pretrained(base.name_or_path, revision=commit, dtype=torch.float32)
    if model is not base:
        config = copy.deepcopy(model.active_peft_config)
        config.fan_in_fan_out = _has_conv1d(plain)
        plain = peft.get_peft_model(plain, config)
    for name, target in plain.named_modules():
        source = model.get_submodule(name)
        for kind, weight in target.named_parameters(recurse=False):
            values = getattr(source, kind)
            if hasattr(values, "quant_state"):
                values = peft.utils.integrations.dequantize_module_weight(source)
                values = values.T if _has_conv1d(target) else values
            weight.copy_(values)
    return plain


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


def freeze_all_but_text(model_parts: ModelParts) -> None:
    """Freeze the parts of a multimodal model that no text reaches."""
    used = {*model_parts.decoder.parameters(), *model_parts.base.get_output_embeddings().parameters()}
    for parameter in set(model_parts.base.parameters()) - used:
        parameter.requires_grad_(False)


def freeze_vocabulary(model_parts: ModelParts) -> None:
    """Freeze the embeddings of tokens and positions, and the vocabulary head."""
    in_blocks = {module for block in model_parts.blocks for module in block.modules()}
    for module in model_parts.base.modules():
        is_table = isinstance(module, nn.Embedding) and module not in in_blocks
        if is_table or module is model_parts.base.get_output_embeddings():
            module.requires_grad_(False)


def sharing(*things: Any) -> dict[int, Any]:
    """A memo with which `deepcopy` shares these objects, and a quantised weight's state with it."""
    states = [each.quant_state for each in things if hasattr(each, "quant_state")]
    return {id(each): each for each in (*things, *states)}


def frozen_copy(model: nn.Module) -> nn.Module:
    """A frozen copy of a model, which shares the tensors that were frozen already."""
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    with torch.no_grad():
        twin = copy.deepcopy(model, sharing(*frozen))
    return twin.requires_grad_(False).eval()
