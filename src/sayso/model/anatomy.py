"""Finding the parts of a transformers model, whatever its family calls them."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

_WINDOW_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class Anatomy:
    """The parts of a causal or encoder-decoder model, which PEFT may wrap."""

    def __init__(self, model: Any) -> None:
        self.base = model.get_base_model() if hasattr(model, "peft_config") else model
        self.config = self.base.config.get_text_config(decoder=True)
        self.encoder = self.base.get_encoder() if self.base.config.is_encoder_decoder else None
        self.decoder = _decoder(self.base)
        self.stacks = [self.decoder] if self.encoder is None else [self.encoder, self.decoder]
        self.blocks = [block for stack in self.stacks for block in blocks_of(stack)]
        configs = (getattr(module, "config", None) for module in self.base.modules())
        self.configs = list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())
        self.vocabulary_size: int = self.decoder.get_input_embeddings().weight.shape[0]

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
        rope = getattr(self.config, "rope_parameters", None) or {}
        if size and rope.get("rope_type") == "yarn":
            original = rope.get("original_max_position_embeddings") or size
            return max(size, int(original * (rope.get("factor") or 1)))
        return size


def _decoder(base: Any) -> Any:
    """The stack whose last hidden state the vocabulary head reads."""
    found = base.get_decoder()
    return found if found is not base and hasattr(found, "get_input_embeddings") else base.base_model


def blocks_of(stack: nn.Module) -> list[nn.Module]:
    """The layers of an encoder or decoder, from the bottom up."""
    lists = [module for module in stack.modules() if isinstance(module, nn.ModuleList) and len(module)]
    marked = [layers for layers in lists if isinstance(layers[0], GradientCheckpointingLayer)]
    return list(next(iter(marked or lists), []))
