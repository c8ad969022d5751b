"""Finding the parts of a transformers model, whatever its family calls them."""

import inspect
import math
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from sayso.errors import UsageError

_WINDOW_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_target_positions",
    "max_encoder_position_embeddings",
)


class ModelParts:
    """The parts of a causal or encoder-decoder model, which PEFT may wrap."""

    def __init__(self, model: Any) -> None:
        self.base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.config = self.base.config.get_text_config(decoder=True)
        self.encoder = self.base.get_encoder() if self.base.config.is_encoder_decoder else None
        self.decoder = _decoder(self.base)
        self.stacks = [self.decoder] if self.encoder is None else [self.encoder, self.decoder]
        self.blocks = [block for stack in self.stacks for block in blocks_of(stack)]
        configs = (getattr(module, "config", None) for module in self.base.modules())
        self.configs = list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())
        self.embedding = _embedding(self.decoder)
        self._rope = getattr(self.config, "rope_parameters", None) or {}
        long_rope = self._rope.get("rope_type") == "longrope"
        self.short_length = self._rope["original_max_position_embeddings"] if long_rope else math.inf

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.weight.shape[0]

    def setting(self, name: str) -> Any:
        """A special token or the like, from the model's config or else its generation config."""
        homes = (self.base.config, self.config, getattr(self.base, "generation_config", None))
        return next((value for home in homes if (value := getattr(home, name, None)) is not None), None)

    @property
    def wants_checkpointing(self) -> bool:
        """Whether the user switched on transformers' gradient checkpointing, which needs train mode."""
        return any(getattr(block, "gradient_checkpointing", False) for block in self.blocks)

    @property
    def window(self) -> int | None:
        """The longest sequence that the model takes. Relative positions and recurrences set no limit."""
        sizes = (getattr(self.config, name, None) for name in _WINDOW_NAMES)
        size = next((size for size in sizes if isinstance(size, int) and size > 0), None)
        if size and self._rope.get("rope_type") == "yarn":
            original = self._rope.get("original_max_position_embeddings") or size
            return max(size, int(original * (self._rope.get("factor") or 1)))
        return size


def _decoder(base: Any) -> Any:
    """The stack whose last hidden state the vocabulary head reads."""
    found = base.get_decoder()
    if not isinstance(found, nn.Module) or found is base.get_output_embeddings():
        found = base
    while hasattr(found, "generate"):  # a whole language model, which has the stack inside it
        inner = [child for child in found.children() if isinstance(child, PreTrainedModel)]
        if not inner:
            raise UsageError(f"{type(base).__name__} is not supported: its decoder cannot be found.")
        found = inner[0]
    return found


def _embedding(stack: Any) -> Any:
    return stack.get_input_embeddings() if isinstance(stack, PreTrainedModel) else stack.embed_tokens


def takes_positions(stack: nn.Module) -> bool:
    return "position_ids" in inspect.signature(stack.forward).parameters


def blocks_of(stack: nn.Module) -> list[nn.Module]:
    """The layers of an encoder or decoder, from the bottom up."""
    lists = [module for module in stack.modules() if isinstance(module, nn.ModuleList) and len(module)]
    marked = [layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)]
    return list(next(iter(marked or lists), []))
