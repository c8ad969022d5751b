"""What trlx's models share: loading in either layout, freezing and saving."""

import os
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.classic.headed import HeadedModel
from sayso.compat.classic.loading import (
    HEADS_FILE,
    load_model,
    restore_head,
    stored_weights,
    under,
    with_adapter,
    without_loading_options,
)
from sayso.compat.names import refuse_overrides
from sayso.compat.trlx.data.configs import ModelConfig
from sayso.errors import UsageError
from sayso.model.adapters import freeze_below
from sayso.model.packing.model_parts import ModelParts, blocks_of

__all__ = ["PreTrainedModelWrapper", "make_head"]

HEAD_PREFIXES = ("v_head.", "ilql_heads.", "value_branch.")


def make_head(n_embd: int, out: int, dtype: torch.dtype = torch.float32) -> nn.Sequential:
    return nn.Sequential(nn.Linear(n_embd, 2 * n_embd), nn.ReLU(), nn.Linear(2 * n_embd, out)).to(dtype)


class PreTrainedModelWrapper(HeadedModel):
    """A transformers or PEFT model, `base_model`. Subclasses add heads."""

    BODY = "base_model"
    _auto_model_parent_class: Any = transformers.AutoModelForCausalLM
    _supported_args: tuple[str, ...] = ()  # those of `from_pretrained` that go to the constructor

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        revision: str | None = None,
        peft_config: Any = None,
        **options: Any,
    ) -> Self:
        """Load a name or a folder, with its heads if it has them, or wrap a model."""
        own = {name: options.pop(name) for name in cls._supported_args if name in options}
        options |= {"revision": revision} if revision else {}
        config = ModelConfig(
            pretrained_model_name_or_path, peft_config=peft_config, model_extra_configs=options
        )
        return cls._build(config, cls._auto_model_parent_class, own)

    @classmethod
    def from_config(cls, config: Any, peft_config: Any = None, **options: Any) -> Self:
        """Random weights, from a transformers config."""
        return cls.from_pretrained(config, peft_config=peft_config, **options)

    @classmethod
    def for_training(cls, config: ModelConfig, **head_options: Any) -> Self:
        seq2seq = config.model_arch_type == "seq2seq"
        auto_class = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        return cls._build(config, auto_class, head_options)

    @classmethod
    def _build(cls, config: ModelConfig, auto_class: Any, head_options: dict[str, Any]) -> Self:
        source, options = config.model_path, config.model_extra_configs
        if isinstance(source, nn.Module):
            refuse_unknown(
                without_loading_options(options), cls._supported_args, "A model that is loaded already"
            )
        body = (
            source
            if isinstance(source, nn.Module)
            else load_model(source, auto_class, options, is_trainable=True)
        )
        body = with_adapter(body, config.peft_config)
        if not hasattr(body, "peft_config"):
            freeze(body, config.num_layers_unfrozen)
        model = cls(body, **head_options)
        refuse_overrides(model)
        if isinstance(source, str | os.PathLike):
            stored = stored_weights(source, HEAD_PREFIXES, options)
            # TRL's value head has another shape, so a folder of TRL's gives only its model.
            model.restore_heads({k: x for k, x in stored.items() if not k.startswith("v_head.summary.")})
        return model

    def heads(self) -> dict[str, nn.Module]:
        """The heads to give to the LanguageModel, by name."""
        return {}

    def restore_heads(self, weights: dict[str, Tensor]) -> None:
        for name, module in self.named_children():
            if name == "value_branch":  # only its own blocks are stored
                module.load_state_dict(under(f"{name}.", weights), strict=False)
            elif name != self.BODY:
                restore_head(module, f"{name}.", weights)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        return self.run_body(input_ids, attention_mask, **inputs)[0]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder that plain transformers or PEFT loads. The heads are in a file of their own."""
        model = self.saved_by_this_process()
        if model is None:
            return
        model.save_body(save_directory, **options)
        heads = {
            name: x.detach().cpu() for name, x in model.named_parameters() if name.startswith(HEAD_PREFIXES)
        }
        path = Path(save_directory, HEADS_FILE)
        path.unlink(missing_ok=True)
        if heads:
            save_file(heads, path)


def freeze(body: Any, unfrozen: int) -> None:
    """Freeze all below the top `unfrozen` blocks, and a tied output layer. -1 freezes nothing."""
    if unfrozen == -1:
        return
    if not isinstance(unfrozen, int) or unfrozen < 0:
        raise UsageError(f"model.num_layers_unfrozen is {unfrozen!r}. It must be -1 or a number of blocks.")
    model_parts = ModelParts(body)
    blocks = blocks_of(model_parts.decoder)
    freeze_below(model_parts, min(max(unfrozen, 1), len(blocks)))
    output = body.get_output_embeddings()
    if not unfrozen:
        blocks[-1].requires_grad_(False)  # which leaves the final norm
    elif output.weight is not body.get_input_embeddings().weight:
        output.requires_grad_(True)
