"""A transformers model with heads, as scripts hold it."""

import inspect
from typing import Any

import peft
from torch import Tensor, nn

from sayso.compat.classic.sampling import mixed_precision
from sayso.distributed.tensors import is_sharded
from sayso.errors import UsageError


class HeadedModel(nn.Module):
    """The base of TRL's and trlx's models. The transformers model is the attribute that `BODY` names."""

    BODY: str

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.add_module(self.BODY, body)
        self.config = body.config
        self.is_peft_model = isinstance(body, peft.PeftModel)
        self.is_encoder_decoder = bool(body.config.is_encoder_decoder)
        # While the weights are sharded, the main process keeps a whole copy here, so that it can save alone.
        self.whole_copy: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return object.__getattribute__(self, name)  # which keeps the message of what sayso lacks

    @property
    def body(self) -> Any:
        return self._modules[self.BODY]

    @property
    def hidden_size(self) -> int:
        return self.body.get_output_embeddings().weight.shape[-1]

    @property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.parameters()))

    def saved_by_this_process(self) -> Any:
        """This model with whole weights, or None in a process that holds only shards."""
        return next(iter(self.whole_copy), None) if self.is_sharded else self

    def save_pretrained(self, save_directory: Any, **options: Any) -> None:
        raise NotImplementedError

    def save_body(self, save_directory: Any, **options: Any) -> None:
        """The body's `save_pretrained`, from whole weights."""
        if (model := self.saved_by_this_process()) is not None:
            model.move_generation_settings()
            model.body.save_pretrained(save_directory, **options)

    def move_generation_settings(self) -> None:
        """Move defaults such as `config.max_length` to the generation config, as saving now requires."""
        for name, value in self.config._get_generation_parameters().items():
            setattr(self.body.generation_config, name, value)
            delattr(self.config, name)

    def require_whole(self, call: str) -> None:
        if self.is_sharded:
            raise UsageError(
                f"{call} needs whole weights, and the trainer has sharded these. Call it earlier."
            )

    def run_body(self, input_ids: Tensor | None, attention_mask: Tensor | None, **inputs: Any) -> Any:
        """The body's output, and its last hidden states [B, T, H] in float32."""
        self.require_whole("A direct call of the model")
        base = self.body.get_base_model() if self.is_peft_model else self.body
        takes_positions = "position_ids" in inspect.signature(base.forward).parameters
        if takes_positions and attention_mask is not None and input_ids is not None:
            positions = (attention_mask.long().cumsum(-1) - 1).clamp(min=0)
            inputs.setdefault("position_ids", positions[:, -input_ids.shape[1] :])
        inputs |= {"output_hidden_states": True, "return_dict": True}
        with mixed_precision(self.body):
            output = self.body(input_ids=input_ids, attention_mask=attention_mask, **inputs)
        states = output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states
        return output, states[-1].float()

    def generate(self, *args: Any, **options: Any) -> Any:
        """transformers' own `generate`."""
        self.require_whole("model.generate, unlike the trainer's,")
        self.move_generation_settings()
        if isinstance(options.get("top_k"), float):
            options["top_k"] = int(options["top_k"])
        if args:  # PEFT's encoder-decoder wrapper takes keywords only
            options["input_ids"], *others = args
            args = tuple(others)
        with mixed_precision(self.body):
            return self.body.generate(*args, **options)

    def gradient_checkpointing_enable(self, *args: Any, **options: Any) -> None:
        self.body.gradient_checkpointing_enable(*args, **options)

    def gradient_checkpointing_disable(self) -> None:
        self.body.gradient_checkpointing_disable()
