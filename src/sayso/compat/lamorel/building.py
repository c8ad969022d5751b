"""Loads the model that an LLM process serves, and applies the script's heads and initializer."""

import copyreg
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from torch import nn

from sayso.compat.lamorel.gpus import assign_gpus
from sayso.compat.lamorel.plugins import Plugins
from sayso.compat.lamorel.rpc import Groups
from sayso.compat.lamorel.settings import LaunchInfo, ModelV2, ModelV3, Settings, SettingsV2
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.compat.launch.files import VISIBLE
from sayso.errors import UsageError
from sayso.model import adapters, devices, hub

Model = ModelV2 | ModelV3


def build_wrapper(settings: Settings, groups: Groups, plugins: Plugins) -> tuple[Wrapper, nn.Module]:
    """Return the wrapper, and the module that the initializer has made of it."""
    assert groups.model is not None
    config = settings.llm_args if isinstance(settings, SettingsV2) else settings.llm_configs[groups.model]
    rank = dist.get_rank()
    chosen_by_script = os.environ.get(VISIBLE) != LaunchInfo.read().visible_gpus
    gpus = assign_gpus(settings, groups.local_ranks, chosen_by_script)[rank]
    if gpus:
        torch.cuda.set_device(gpus[0])
    if config.seed is not None:
        transformers.set_seed(config.seed)
    key = "llm_args" if isinstance(config, ModelV2) else f"llm_configs.{groups.model}"
    wrapper = Wrapper(*_load_model(config, gpus, f"lamorel_args.{key}"), config, gpus)
    if isinstance(config, ModelV2):
        attributes = {"llm_config": wrapper._LLM_model.config}
    else:
        attributes = _v3_attributes(groups.model, wrapper)
        for plugin in (plugins.updater, plugins.initializer):
            if plugin is not None:
                vars(plugin).update(attributes)
    for name, head in plugins.heads.items():
        vars(head).update(attributes, device=wrapper.device)
        head.initialize()
        wrapper._module_functions[name] = head
    module = _run_initializer(wrapper, plugins)
    transformers.set_seed((torch.initial_seed() % 2**31 if config.seed is None else config.seed) + rank)
    return module if isinstance(module, Wrapper) else wrapper, module


def _v3_attributes(name: str, wrapper: Wrapper) -> dict[str, Any]:
    """The attributes that v0.3 sets on heads, updaters and initializers."""
    entry = wrapper.settings.model_dump() | {"pad_token": wrapper.pad_token}
    return {
        "llm_config": OmegaConf.create(entry, flags={"allow_objects": True, "struct": True}),
        "model_config": wrapper._LLM_model.config,
        "current_process_config": {"llm": name, "process_index": dist.get_rank()},
    }


def _run_initializer(wrapper: Wrapper, plugins: Plugins) -> nn.Module:
    module = wrapper.eval()
    if plugins.initializer is not None:
        module = plugins.initializer.initialize_model(wrapper)
    if not isinstance(module, nn.Module):
        raise UsageError(f"initialize_model must return the module to use, not {module!r:.80}.")
    if plugins.updater is not None:
        _check_adapter_targets(module)
    elif wrapper.is_half:
        module.requires_grad_(False)  # only weights that train are kept in float32
    return module.eval()


def _check_adapter_targets(module: nn.Module) -> None:
    """Refuse a misspelt target in any adapter that is to train."""
    for model in module.modules():
        for config in vars(model).get("peft_config", {}).values():
            for key in () if config.inference_mode else ("target_modules", "modules_to_save"):
                adapters.target_layers(model, getattr(config, key, None))


def _load_model(config: Model, gpus: list[int], key: str) -> tuple[Any, Any]:
    """Load the transformers model onto its devices. Return it with its tokenizer."""
    if config.model_path == "???":
        raise UsageError(f"{key}.model_path is not set. Give a model's name or folder.")
    folder = Path(LaunchInfo.read().start_folder, config.model_path).expanduser()
    name = str(folder) if folder.is_dir() else config.model_path
    if base := hub.adapter_base(name):
        raise UsageError(
            f"{key}.model_path is an adapter. Give {base}, and add the adapter in an initializer."
        )
    options = dict(config.constructor_kwargs) if isinstance(config, ModelV3) else {}
    trusted = options.pop("trust_remote_code", config.trust_remote_code) is True  # and not the text "false"
    dtype = options.pop("dtype", options.pop("torch_dtype", torch.float32))
    kind = "seq2seq" if hub.check_source(name, trust_remote_code=trusted).is_encoder_decoder else "causal"
    if config.model_type not in (None, kind):
        raise UsageError(
            f"{key}.model_type is {config.model_type}, but {config.model_path} is a {kind} model."
        )
    if config.load_in_4bit:
        options = _quantization(config, gpus, key) | options
    tokenizer = hub.read_tokenizer(name, trusted)
    if config.pretrained:
        # OPT and older folders have only pytorch_model.bin, which sayso.load reads only with trust.
        auto = transformers.AutoModelForSeq2SeqLM if kind == "seq2seq" else transformers.AutoModelForCausalLM
        with hub.reading("model", name):
            model = auto.from_pretrained(
                name, dtype=dtype, trust_remote_code=trusted, **{"weights_only": True, **options}
            )
    else:
        model = hub.read_model(name, dtype, False, trusted, **options)
        _untie_as_configured(model)
    if "device_map" not in options:
        move_to_gpus(model, gpus)
    return model, tokenizer


def move_to_gpus(model: Any, gpus: list[int]) -> None:
    if len(gpus) == 1:
        model.to(gpus[0])
    elif gpus:
        from accelerate import dispatch_model

        dispatch_model(model, devices.device_map(model, [torch.device("cuda", gpu) for gpu in gpus]))


def _quantization(config: Model, gpus: list[int], key: str) -> dict[str, Any]:
    if not config.pretrained:
        raise UsageError(f"{key}.load_in_4bit needs pretrained weights.")
    adapters.import_bitsandbytes()
    from bitsandbytes.nn import Params4bit

    # A packed weight would pickle its whole layer, which torch.load then refuses to read.
    copyreg.pickle(Params4bit, lambda weight: weight.data.__reduce_ex__(2))
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16 if gpus else torch.float32,
    )
    if len(gpus) < 2:
        return {"quantization_config": quantization, "device_map": {"": gpus[0] if gpus else "cpu"}}
    memory = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    return {"quantization_config": quantization, "device_map": "balanced", "max_memory": memory}


def _untie_as_configured(model: Any) -> None:
    """Give a new flan-t5 its own vocabulary head, as its checkpoints have. transformers 5 ties it."""
    if getattr(model.config, "scale_decoder_outputs", True) is False:
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.randn_like(head.weight) * model.config.initializer_factor)
