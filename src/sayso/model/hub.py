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


def _find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def adapter_base(name: Name) -> str | None:
    """The model that a saved adapter was trained on, or None if `name` holds a whole model."""
    name = os.fspath(name)
    with reading("model", name):
        if not os.path.isdir(name) and (name.count("/") > 1 or name.startswith((".", "/", "~"))):
            raise UsageError(f"Cannot load the model {name!r}: there is no such folder.")
        if _find(name, "config.json"):
            return None
        file = _find(name, "adapter_config.json")
        base = file and json.loads(Path(file).read_text()).get("base_model_name_or_path")
    if file and not base:
        raise UsageError(f"The adapter {name!r} names no base model. Give the model, and this as adapter.")
    if not base:
        raise UsageError(f"Cannot load the model {name!r}: no such folder or hub model has a config.json.")
    return base


def check_adapter(name: Name) -> None:
    with reading("adapter", name):
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            if not _find(os.fspath(name), file):
                raise UsageError(f"Cannot load the adapter {os.fspath(name)!r}: it has no {file}.")


def check_source(name: Name, *, trust_remote_code: bool = False) -> Any:
    """Raise UsageError unless `name` is a language model or an adapter of one. Return the model's config."""
    source = adapter_base(name) or name
    with reading("model", source):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)
    if type(config) not in _auto_class(config)._model_mapping and not hasattr(config, "auto_map"):
        raise UsageError(
            f"{os.fspath(name)!r} is a {config.model_type} model, "
            "not a causal or encoder-decoder language model."
        )
    return config


def _auto_class(config: Any) -> Any:
    return (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )


def read_model(
    name: Name, dtype: torch.dtype, pretrained: bool, trust_remote_code: bool, **options: Any
) -> Any:
    config = check_source(name, trust_remote_code=trust_remote_code)
    options |= {"dtype": dtype, "trust_remote_code": trust_remote_code}
    with reading("model", name):
        if not pretrained:
            return _auto_class(config).from_config(config, **options).eval()
        if not trust_remote_code and not any(_find(os.fspath(name), file) for file in _WEIGHT_FILES):
            raise UsageError(
                f"Cannot load the model {os.fspath(name)!r}: it has no model.safetensors. "
                "Pickled weights (pytorch_model.bin) are read only with trust_remote_code=True."
            )
        return _auto_class(config).from_pretrained(name, **options)


def has_tokenizer(name: Name) -> bool:
    with reading("tokenizer", name):
        return any(_find(os.fspath(name), file) for file in _TOKENIZER_FILES)


def read_tokenizer(name: Name, trust_remote_code: bool) -> Any:
    with reading("tokenizer", name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
