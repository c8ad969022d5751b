"""Building a LanguageModel from a name, a folder or a transformers model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
import transformers
from torch import nn

from sayso.errors import UsageError, one_of
from sayso.model import adapters, devices, hub, memory
from sayso.model.adapters import Lora
from sayso.model.devices import Device
from sayso.model.hub import Name
from sayso.model.language_model import LanguageModel
from sayso.model.memory import default_budget
from sayso.model.packing.model_parts import ModelParts
from sayso.model.packing.network import Network
from sayso.model.packing.probe import choose_layout
from sayso.model.tokenization import TokenRules

_LARGE_TABLE = 15_000_000


def load(
    model: Any,
    tokenizer: Any = None,
    *,
    precision: str = "auto",
    device: Device | Sequence[Device] = "auto",
    heads: Mapping[str, nn.Module] | None = None,
    special_tokens: bool = True,
    truncate: str | None = None,
    layout: str | None = None,
    token_budget: int | None = None,
    cache_mb: float | None = None,
    lora: Lora | Mapping[str, Any] | None = None,
    adapter: Name | None = None,
    quantize: str | None = None,
    train_blocks: int | None = None,
    freeze_embeddings: bool | Literal["auto"] = False,
    check_targets: bool = True,
    gradient_checkpointing: bool = False,
    pretrained: bool = True,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Load a hub name or a folder, or wrap a transformers or PEFT model, which is used in place.

    docs/models.md describes each option.
    """
    one_of("precision", precision, devices.PRECISIONS)
    one_of("truncate", truncate, (None, "left", "right"))
    one_of("layout", layout, (None, "tree", "shared_encoder", "rows"))
    one_of("freeze_embeddings", freeze_embeddings, (False, True, "auto"))
    one_of("quantize", quantize, (None, "nf4"))
    if (token_budget is not None and token_budget < 1) or (cache_mb or 0) < 0:
        raise UsageError(
            f"token_budget must be above 0 and cache_mb at least 0, not {token_budget}, {cache_mb}."
        )
    if not isinstance(heads or {}, Mapping | nn.ModuleDict):
        raise UsageError(f"heads must be a dict of modules by name, not a {type(heads).__name__}.")
    lora = adapters.as_lora(lora)
    if lora is not None and train_blocks == 0 and check_targets:
        raise UsageError("train_blocks=0 trains only the heads, so the adapter of lora would not train.")
    named = isinstance(model, str | os.PathLike)
    if not named:
        _check_object(model, quantize, pretrained, revision)
        model = getattr(model, "_orig_mod", model)  # torch.compile would trace anew for every pack
    elif base := hub.adapter_base(model := hub.at_revision(model, revision)):
        if adapter is not None:
            raise UsageError(f"{os.fspath(model)!r} is an adapter already, so adapter cannot be given too.")
        model, adapter = base, model
    _check_adapters(model, lora, adapter)
    targets = devices.resolve(device) if named or device != "auto" else _devices_of(model)
    precision = devices.choose_precision(precision, targets)
    source = model if named else None
    tokenizer = _tokenizer(tokenizer, [adapter, source], trust_remote_code)
    if named:
        model = _read(
            model, precision, targets, bool(lora or adapter), quantize, pretrained, trust_remote_code
        )
    elif targets[0].type != "cpu" and getattr(model, "use_kernels", False):
        model.reset_kernels()  # in eval mode, transformers chooses hub kernels that may have no backward pass
    if train_blocks is not None:
        adapters.check_blocks(ModelParts(model), train_blocks)  # before a user's model is changed
    with ExitStack() as stack:
        asked: adapters.Layers = {}
        if lora is not None:
            config, names = adapters.lora_config(model, lora), lora.targets if check_targets else None
            config.revision = source and hub.locate(source)[1]
            model, asked = stack.enter_context(adapters.new_adapter(model, config, names))
        if adapter is not None:
            model = adapters.saved_adapter(model, adapter)
        if train_blocks is not None:
            adapters.freeze_below(ModelParts(model), train_blocks)
            adapters.require_unfrozen(asked, f"train_blocks={train_blocks}")
        _freeze_embeddings(model, freeze_embeddings, check_targets)
        _set_types(model, precision)
        with memory.explained("the model's weights do not fit"):
            _place(model, targets)

    layout, stepwise, footprint, hidden_size = choose_layout(model, precision, layout)
    network = Network(model, precision, layout, gradient_checkpointing, stepwise, footprint)
    token_rules = TokenRules(network.model_parts, tokenizer, special_tokens, truncate)
    budget = token_budget or default_budget(targets[0], network)
    lm = LanguageModel(network, token_rules, hidden_size, budget, cache_mb, heads_only=train_blocks == 0)
    for name, head in (heads or {}).items():
        lm.add_head(name, head)
    return lm


def _check_object(model: Any, quantize: str | None, pretrained: bool, revision: str | None) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
        raise UsageError(
            "model must be a name, a folder, or a causal or encoder-decoder model with a language-modelling "
            f"head, not a {type(model).__name__}."
        )
    if quantize or revision or not pretrained:
        raise UsageError(
            "quantize, revision and pretrained=False need a model's name or folder, not a loaded model."
        )


def _check_adapters(model: Any, lora: Lora | None, adapter: Name | None) -> None:
    if sum([lora is not None, adapter is not None, hasattr(model, "peft_config")]) > 1:
        raise UsageError("A model takes one adapter: a new one (lora), a saved one (adapter), or its own.")
    if adapter is not None:
        hub.check_adapter(adapter)


def _tokenizer(given: Any, homes: Sequence[Name | None], trust_remote_code: bool) -> Any:
    if given is None:
        given = next((home for home in homes if home is not None and hub.has_tokenizer(home)), None)
    return hub.read_tokenizer(given, trust_remote_code) if isinstance(given, str | os.PathLike) else given


def _devices_of(model: nn.Module) -> list[torch.device]:
    """The devices of a model that has been placed, or the best device for one that is simply on the CPU."""
    found = list(dict.fromkeys(p.device for p in model.parameters() if not p.is_meta))
    if _is_placed(model) or found != [torch.device("cpu")]:
        return found or [torch.device("cpu")]
    return devices.resolve("auto")


def _is_placed(model: Any) -> bool:
    return bool(getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False))


def _place(model: Any, targets: Sequence[torch.device]) -> None:
    if _is_placed(model) or set(targets) == {parameter.device for parameter in model.parameters()}:
        return
    if len(targets) == 1:
        model.to(targets[0])
    else:
        from accelerate import dispatch_model

        base = ModelParts(model).base
        dispatch_model(base, devices.device_map(base, targets))


def _read(
    name: Name,
    precision: str,
    targets: Sequence[torch.device],
    adapted: bool,
    quantize: str | None,
    pretrained: bool,
    trust_remote_code: bool,
) -> Any:
    config = hub.check_source(name, trust_remote_code=trust_remote_code)
    options = _nf4(precision, pretrained) if quantize else {}
    stored = getattr(config, "quantization_config", None) if pretrained else None
    if stored and adapted and stored.get("quant_method") == "mxfp4":  # its kernels have no backward pass
        options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    elif stored or quantize:  # these are placed as they are read, and cannot be moved afterwards
        options |= _device_map(targets)
    # Frozen weights need no float32 master copy.
    lean = precision == "bfloat16" and adapted and targets[0].type != "cpu"
    with memory.explained("the model's weights do not fit"):
        model = hub.read_model(
            name, torch.bfloat16 if lean else torch.float32, pretrained, trust_remote_code, **options
        )
    if hub.auto_class(config) is transformers.AutoModelForImageTextToText:
        adapters.freeze_all_but_text(ModelParts(model))
    return model


def _nf4(precision: str, pretrained: bool) -> dict[str, Any]:
    if not pretrained:
        raise UsageError("quantize needs pretrained weights.")
    adapters.import_bitsandbytes()
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=getattr(torch, precision)
    )
    return {"quantization_config": config}


def _device_map(targets: Sequence[torch.device]) -> dict[str, Any]:
    from accelerate.utils import get_max_memory

    if len(targets) == 1:
        return {"device_map": {"": targets[0]}}
    free = {name: size for name, size in get_max_memory().items() if name in [t.index for t in targets]}
    return {"device_map": "balanced", "max_memory": free}


def _freeze_embeddings(model: Any, choice: bool | str, check_targets: bool) -> None:
    # Freezing small tables saves no time, and it caps how sure of a token a small model can become.
    if choice and (choice != "auto" or model.get_input_embeddings().weight.numel() > _LARGE_TABLE):
        layers = adapters.layers_by_kind(model) if check_targets else {}
        adapters.freeze_vocabulary(ModelParts(model))
        adapters.require_unfrozen(layers, f"freeze_embeddings={choice}")


def _set_types(model: Any, precision: str) -> None:
    """Convert weights to float32. In bfloat16, frozen matrices other than the vocabulary head are spared."""
    model_parts, head = ModelParts(model), model.get_output_embeddings()
    in_stacks = {id(parameter) for stack in model_parts.stacks for parameter in stack.parameters()}
    # BERT's head has a dense layer before the vocabulary's.
    dense = [module for module in model_parts.base.modules() if isinstance(module, nn.Linear)]
    outer = [module for module in dense if id(module.weight) not in in_stacks]
    in_head = {id(parameter) for module in (head, *outer) if module for parameter in module.parameters()}
    for tensor in (*model.parameters(), *model.buffers()):
        exact = precision == "float32" or tensor.requires_grad or tensor.dim() < 2 or id(tensor) in in_head
        if exact and tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    adapters.keep_quantized_layout(model)
