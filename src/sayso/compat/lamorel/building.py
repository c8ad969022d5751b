"""From a model's settings to the module that an LLM process serves."""

import copyreg
import os
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from torch import nn

from sayso.compat.lamorel.gpus import VISIBLE, assign_gpus
from sayso.compat.lamorel.handover import handover
from sayso.compat.lamorel.links import Groups
from sayso.compat.lamorel.plugins import Plugins
from sayso.compat.lamorel.settings import ModelV2, ModelV3, Settings, SettingsV2
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.errors import UsageError, suggest
from sayso.model import adapters, devices, hub

Model = ModelV2 | ModelV3


def build_wrapper(settings: Settings, groups: Groups, plugins: Plugins) -> tuple[Wrapper, nn.Module]:
    """The wrapper, and what the initializer has made of it."""
    assert groups.model is not None
    chosen = settings.llm_args if isinstance(settings, SettingsV2) else settings.llm_configs[groups.model]
    rank = dist.get_rank()
    top_k_top_p = os.environ.get(VISIBLE) != handover().visible_gpus
    gpus = assign_gpus(settings, groups.neighbours, top_k_top_p)[rank]
    if gpus:
        torch.cuda.set_device(gpus[0])
    if chosen.seed is not None:
        transformers.set_seed(chosen.seed)
    key = "llm_args" if isinstance(chosen, ModelV2) else f"llm_configs.{groups.model}"
    wrapper = Wrapper(*_read(chosen, gpus, f"lamorel_args.{key}"), chosen, gpus)
    if isinstance(chosen, ModelV2):
        attributes = {"llm_config": wrapper._LLM_model.config}
    else:
        attributes = _named_attributes(groups.model, wrapper)
        for plugin in (plugins.updater, plugins.initializer):
            if plugin is not None:
                vars(plugin).update(attributes)
    for name, head in plugins.heads.items():
        vars(head).update(attributes, device=wrapper.device)
        head.initialize()
        wrapper._module_functions[name] = head
    module = _initialized(wrapper, plugins)
    transformers.set_seed((torch.initial_seed() % 2**31 if chosen.seed is None else chosen.seed) + rank)
    return module if isinstance(module, Wrapper) else wrapper, module


def _named_attributes(name: str, wrapper: Wrapper) -> dict[str, Any]:
    entry = wrapper.settings.model_dump() | {"pad_token": wrapper.pad_token}
    return {
        "llm_config": OmegaConf.create(entry, flags={"allow_objects": True, "struct": True}),
        "model_config": wrapper._LLM_model.config,
        "current_process_config": {"llm": name, "process_index": dist.get_rank()},
    }


def _initialized(wrapper: Wrapper, plugins: Plugins) -> nn.Module:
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
    """Refuse a module name that matches nothing. PEFT skips it in silence if another name matches."""
    names = [f".{name}" for name, _ in module.named_modules()]
    configs = [config for part in module.modules() for config in vars(part).get("peft_config", {}).values()]
    for config, key in product(configs, ("target_modules", "modules_to_save")):
        targets = getattr(config, key, None) or ()
        if config.inference_mode or isinstance(targets, str):  # PEFT checks a pattern itself
            continue
        dot = "." if key == "target_modules" else ""  # as PEFT matches them
        for target in sorted(targets):
            if not any(name.endswith(dot + target) for name in names):
                raise UsageError(
                    f"The adapter's {key} has {target!r}, but the model has no such module to train."
                    + (suggest(target, {name.rpartition(".")[2] for name in names}) or " Remove it.")
                )


def _read(chosen: Model, gpus: list[int], key: str) -> tuple[Any, Any]:
    """The transformers model on its devices, and its tokenizer."""
    if chosen.model_path == "???":
        raise UsageError(f"{key}.model_path is not set. Give a model's name or folder.")
    nearby = Path(handover().start, chosen.model_path).expanduser()
    name = str(nearby) if nearby.is_dir() else chosen.model_path
    if base := hub.adapter_base(name):
        raise UsageError(
            f"{key}.model_path is an adapter. Give {base}, and add the adapter in an initializer."
        )
    options = dict(chosen.constructor_kwargs) if isinstance(chosen, ModelV3) else {}
    trusted = options.pop("trust_remote_code", chosen.trust_remote_code) is True  # and not the text "false"
    dtype = options.pop("dtype", options.pop("torch_dtype", torch.float32))
    kind = "seq2seq" if hub.check_source(name, trust_remote_code=trusted).is_encoder_decoder else "causal"
    if chosen.model_type not in (None, kind):
        raise UsageError(
            f"{key}.model_type is {chosen.model_type}, but {chosen.model_path} is a {kind} model."
        )
    if chosen.load_in_4bit:
        options = _four_bits(chosen, gpus, key) | options
    tokenizer = hub.read_tokenizer(name, trusted)
    if chosen.pretrained:
        # OPT and users' older folders have only pytorch_model.bin, which the core ties to remote code.
        auto = transformers.AutoModelForSeq2SeqLM if kind == "seq2seq" else transformers.AutoModelForCausalLM
        with hub.reading("model", name):
            model = auto.from_pretrained(
                name, dtype=dtype, trust_remote_code=trusted, **{"weights_only": True, **options}
            )
    else:
        model = hub.read_model(name, dtype, False, trusted, **options)
        _untie_as_configured(model)
    if "device_map" not in options:
        place(model, gpus)
    return model, tokenizer


def place(model: Any, gpus: list[int]) -> None:
    if len(gpus) == 1:
        model.to(gpus[0])
    elif gpus:
        from accelerate import dispatch_model

        dispatch_model(model, devices.device_map(model, [torch.device("cuda", gpu) for gpu in gpus]))


def _four_bits(chosen: Model, gpus: list[int], key: str) -> dict[str, Any]:
    if not chosen.pretrained:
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
    """transformers 5 ties every new T5's vocabulary head, but flan-t5 and its checkpoints have their own."""
    if getattr(model.config, "scale_decoder_outputs", True) is False:
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.randn_like(head.weight) * model.config.initializer_factor)
