"""Reading models, adapters and tokenizers from the hub or a folder."""

import json
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import is_offline_mode
from safetensors import SafetensorError
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from sayso.errors import UsageError

Name = str | os.PathLike[str]
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "spiece.model")


@contextmanager
def reading(what: str, name: Name) -> Iterator[None]:
    """Load files without progress bars, and turn a failure into one message."""
    shown = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    loader = logging.getLogger("transformers.modeling_utils")
    loader.addFilter(_is_worth_showing)
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own, which runs only with trust_remote_code=True."
        raise UsageError(f"Cannot load the {what} {os.fspath(name)!r}: {cause}") from error
    finally:
        loader.removeFilter(_is_worth_showing)
        if shown:
            transformers_logging.enable_progress_bar()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Hide the harmless warning that flan-t5's config ties weights that differ."""
    return "we will NOT tie them" not in record.getMessage()


def at_revision(name: Name, revision: str | None) -> str:
    """A hub name with its branch, tag or commit, as "name@revision", which all functions here take."""
    name = os.fspath(name)
    if revision is None:
        return name
    if os.path.isdir(name):
        raise UsageError(f"revision is for a model on the hub, but {name!r} is a folder.")
    return f"{name}@{revision}"


def locate(name: Name) -> tuple[str, str | None]:
    """The folder or hub name, and the revision. No hub name has an @ of its own."""
    name = os.fspath(name)
    repository, _, revision = (name, "", "") if os.path.exists(name) else name.partition("@")
    return repository, revision or None


def find(name: Name, file: str) -> str | None:
    """The local path of one of a model's files, or None if it has no such file."""
    repository, revision = locate(name)
    return cached_file(repository, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def read(kind: Any, name: Name, **options: Any) -> Any:
    repository, revision = locate(name)
    return kind.from_pretrained(repository, revision=revision, **options)


def adapter_base(name: Name) -> str | None:
    """The model that a saved adapter was trained on, or None if `name` holds a whole model."""
    name = os.fspath(name)
    with reading("model", name):
        if not os.path.isdir(name) and (locate(name)[0].count("/") > 1 or name.startswith((".", "/", "~"))):
            raise UsageError(f"Cannot load the model {name!r}: there is no such folder.")
        if find(name, "config.json"):
            return None
        file = find(name, "adapter_config.json")
        config = json.loads(Path(file).read_text()) if file else {}
    base = config.get("base_model_name_or_path")
    if file and not base:
        raise UsageError(f"The adapter {name!r} names no base model. Give the model, and this as adapter.")
    if base:
        return base if os.path.isdir(base) else at_revision(base, config.get("revision"))
    cause = "no such folder or hub model has a config.json, or the hub cannot be reached"
    if os.path.isdir(name):
        cause = "the folder has no config.json"
    elif is_offline_mode():
        cause = "it is neither a folder nor in the cache, and HF_HUB_OFFLINE forbids a download"
    raise UsageError(f"Cannot load the model {name!r}: {cause}.")


def check_adapter(name: Name) -> None:
    with reading("adapter", name):
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            if not find(name, file):
                raise UsageError(f"Cannot load the adapter {os.fspath(name)!r}: it has no {file}.")


def check_source(name: Name, *, trust_remote_code: bool = False) -> Any:
    """Raise UsageError unless `name` is a language model or an adapter of one. Return the model's config."""
    source = adapter_base(name) or name
    with reading("model", source):
        config = read(transformers.AutoConfig, source, trust_remote_code=trust_remote_code)
    if type(config) not in auto_class(config)._model_mapping and not hasattr(config, "auto_map"):
        raise UsageError(
            f"{os.fspath(name)!r} is a {config.model_type} model, "
            "not a causal or encoder-decoder language model."
        )
    return config


def auto_class(config: Any) -> Any:
    """The class that loads this family. Some that also read images have no class for text alone."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    causal, multimodal = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    is_multimodal = type(config) in multimodal._model_mapping and "text_config" in config.sub_configs
    return multimodal if is_multimodal and type(config) not in causal._model_mapping else causal


def read_model(
    name: Name, dtype: torch.dtype, pretrained: bool, trust_remote_code: bool, **options: Any
) -> Any:
    config = check_source(name, trust_remote_code=trust_remote_code)
    options |= {"dtype": dtype, "trust_remote_code": trust_remote_code}
    with reading("model", name):
        if not pretrained:
            return auto_class(config).from_config(config, **options).eval()
        if not trust_remote_code and not any(find(name, file) for file in _WEIGHT_FILES):
            raise UsageError(
                f"Cannot load the model {os.fspath(name)!r}: it has no model.safetensors. "
                "Pickled weights (pytorch_model.bin) are read only with trust_remote_code=True."
            )
        # transformers would fetch kernels from the hub, and choose some that have no backward pass.
        return read(auto_class(config), name, use_kernels=False, **options)


def has_tokenizer(name: Name) -> bool:
    with reading("tokenizer", name):
        return any(find(name, file) for file in _TOKENIZER_FILES)


def read_tokenizer(name: Name, trust_remote_code: bool) -> Any:
    with reading("tokenizer", name):
        return read(transformers.AutoTokenizer, name, trust_remote_code=trust_remote_code)
