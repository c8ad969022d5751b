"""Loading models as transformers 4 did, and checkpoints as TRL and trlx wrote them."""

import functools
import json
import logging
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from sayso.errors import UsageError
from sayso.model.adapters import import_bitsandbytes, import_peft, new_adapter, target_layers
from sayso.model.hub import reading

log = logging.getLogger("sayso")

HEADS_FILE = "heads.safetensors"
TRLX_PREFIX = "base_model."
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_QUANTIZATION = ("load_in_8bit", "load_in_4bit", "bnb_4bit_", "llm_int8_")
_LOADING = (
    *("dtype", "torch_dtype", "device_map", "max_memory", "low_cpu_mem_usage", "quantization_config"),
    *("trust_remote_code", "use_auth_token", "attn_implementation", "use_safetensors"),
)


def translated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Translate transformers 4's arguments of `from_pretrained` to the installed version's."""
    renamed = {"torch_dtype": "dtype", "use_auth_token": "token"}
    options = {renamed.get(name, name): value for name, value in options.items()}
    options["dtype"] = options.get("dtype") or torch.float32
    quantization = {name: options.pop(name) for name in list(options) if name.startswith(_QUANTIZATION)}
    if quantization.get("load_in_8bit") or quantization.get("load_in_4bit"):
        if options.get("quantization_config") is not None:
            raise UsageError("Pass either quantization_config, or load_in_8bit or load_in_4bit.")
        import_bitsandbytes()
        options["quantization_config"] = transformers.BitsAndBytesConfig(**quantization)
    if not torch.accelerator.is_available():
        options["device_map"] = _on_cpu(options.get("device_map"))
    return options


def without_loading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the loading options, with a warning. Scripts also pass them for a model that is loaded already."""
    idle = [name for name in options if name.startswith((*_LOADING, *_HUB_OPTIONS, *_QUANTIZATION))]
    if idle:
        log.warning("The model is loaded already, so these have no effect: %s.", ", ".join(idle))
    return {name: value for name, value in options.items() if name not in idle}


def translate_all_loading() -> None:
    """Apply `translated` to every model and pipeline in this process. Only a launcher may call this."""
    from transformers import pipelines

    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__
    for_pipeline = pipelines.load_model

    @functools.wraps(from_pretrained)
    def as_before(cls: type, *arguments: Any, **options: Any) -> Any:
        return from_pretrained(cls, *arguments, **translated(options))

    def without_default_dtype(*arguments: Any, **options: Any) -> Any:
        return for_pipeline(*arguments, **{k: v for k, v in options.items() if (k, v) != ("dtype", "auto")})

    transformers.PreTrainedModel.from_pretrained = classmethod(as_before)
    pipelines.load_model = without_default_dtype


def _on_cpu(device_map: Any) -> Any:
    """Replace GPU numbers by the CPU. Scripts pass their process's number even where there is no GPU."""
    if isinstance(device_map, dict):
        return {module: _on_cpu(device) for module, device in device_map.items()}
    return "cpu" if isinstance(device_map, int) else device_map


def _find(name: str, file: str, options: Mapping[str, Any]) -> Any:
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


def _weight_files(name: str, options: Mapping[str, Any]) -> list[str]:
    for file in _WEIGHT_FILES:
        if whole := _find(name, file, options):
            return [whole]
        if index := _find(name, f"{file}.index.json", options):
            shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
            return [_find(name, shard, options) or os.path.join(name, shard) for shard in sorted(shards)]
    return []


def _read(path: str, prefixes: tuple[str, ...]) -> dict[str, Tensor]:
    try:
        if path.endswith(".safetensors"):
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in file.keys() if key.startswith(prefixes)}  # noqa: SIM118
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds objects that are not tensors. It was not run."
        ) from None
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    return {key: tensor for key, tensor in stored.items() if key.startswith(prefixes)}


def stored_weights(name: Any, prefixes: tuple[str, ...], options: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of a folder or hub model whose names start with one of `prefixes`."""
    name = os.fspath(name)
    with reading("model", name):
        files = [*_weight_files(name, options), _find(name, HEADS_FILE, options)]
        return {key: tensor for file in files if file for key, tensor in _read(file, prefixes).items()}


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}


def restore_head(head: nn.Module, prefix: str, weights: Mapping[str, Tensor]) -> None:
    """Load the head if the checkpoint has one. A plain model has none."""
    if stored := under(prefix, weights):
        try:
            head.load_state_dict(stored)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise UsageError(f"The checkpoint's {prefix}* weights do not fit this model: {cause}") from error


def load_model(source: Any, auto_class: Any, options: Mapping[str, Any], is_trainable: bool) -> Any:
    """A transformers or PEFT model from a name, a folder, an adapter's folder or a config."""
    options = translated(options)
    if isinstance(source, transformers.PreTrainedConfig):
        if options.get("device_map") is None:
            options.pop("device_map", None)
        return auto_class.from_config(source, **options).eval()
    source = os.fspath(source)
    with reading("model", source):
        if adapter := _find(source, "adapter_config.json", options):
            base_name = json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")
            if not base_name:
                raise UsageError(f"{adapter} names no base model. Set its base_model_name_or_path.")
            base = load_model(base_name, auto_class, options, is_trainable)
            return import_peft().PeftModel.from_pretrained(base, source, is_trainable=is_trainable)
        try:
            return _whole_model(source, auto_class, options)
        except TypeError as error:  # transformers hands what it does not know to the model's constructor
            raise UsageError(f"Cannot load the model {source!r}: {error}") from error


def _whole_model(source: str, auto_class: Any, options: dict[str, Any]) -> Any:
    weights = under(TRLX_PREFIX, stored_weights(source, (TRLX_PREFIX,), options))
    if not weights:
        return auto_class.from_pretrained(source, **options)
    config = transformers.AutoConfig.from_pretrained(source)
    return auto_class._model_mapping[type(config)].from_pretrained(
        None, config=config, state_dict=weights, **options
    )


def with_adapter(model: Any, peft_config: Any) -> Any:
    """Add a new adapter, unless the model came with one."""
    if isinstance(peft_config, Mapping):
        try:
            peft_config = peft.get_peft_config(dict(peft_config))
        except (KeyError, TypeError) as error:
            raise UsageError(f"peft_config needs a peft_type, and only that type's keys: {error}") from error
    if peft_config is None:
        return model
    if not isinstance(peft_config, peft.PeftConfig):
        raise UsageError(f"peft_config must be a PeftConfig, not a {type(peft_config).__name__}.")
    if peft_config.is_prompt_learning:
        raise UsageError(f"peft_config: {peft_config.peft_type.value} is not supported. Use LoRA.")
    if isinstance(model, peft.PeftModel):
        # The config asks for an adapter to train, and the saved one continues in its place.
        model.set_requires_grad(model.active_adapter)
        return model
    targets = getattr(peft_config, "target_modules", None) or []
    # The value head is no part of this model, and trains anyway.
    saved = [name for name in getattr(peft_config, "modules_to_save", None) or () if name != "v_head"]
    named = targets if isinstance(targets, str) else sorted(targets)
    with new_adapter(model, peft_config, named) as (adapted, _):
        target_layers(adapted, saved)
    return adapted
