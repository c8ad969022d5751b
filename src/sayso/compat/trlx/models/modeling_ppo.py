"""PPO's model: a policy with a value head."""

import copy
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from sayso.compat.classic.loading import with_adapter
from sayso.compat.trlx.data.method_configs import PPOConfig
from sayso.compat.trlx.models.base import PreTrainedModelWrapper, make_head
from sayso.errors import UsageError
from sayso.model.adapters import freeze_below
from sayso.model.packing.model_parts import ModelParts, blocks_of

__all__ = [
    "AutoModelForCausalLMWithHydraValueHead",
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithHydraValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "PPOConfig",
]


class OutputWithValue(NamedTuple):
    logits: Tensor
    past_key_values: Any
    hidden_states: Any
    value: Tensor


class AutoModelForCausalLMWithValueHead(PreTrainedModelWrapper):
    _supported_args: tuple[str, ...] = ("num_value_layers_unfrozen",)

    def __init__(self, base_model: Any, peft_config: Any = None, num_value_layers_unfrozen: int = 0) -> None:
        super().__init__(with_adapter(base_model, peft_config))
        self.v_head = make_head(self.hidden_size, 1).to(base_model.device)
        self.value_branch = (
            _branch(self.body, num_value_layers_unfrozen) if num_value_layers_unfrozen else None
        )

    def heads(self) -> dict[str, nn.Module]:
        return {"value": self.v_head}

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        """A tuple, or with `return_dict` transformers' output. Either ends in `value`, [B, T]."""
        output, hidden = self.run_body(input_ids, attention_mask, **inputs)
        if self.value_branch is not None:
            hidden = PreTrainedModelWrapper(self.value_branch).run_body(input_ids, attention_mask, **inputs)[
                1
            ]
        value = self.v_head(hidden).squeeze(-1)
        if inputs.get("return_dict"):
            output["value"] = value
            return output
        states = output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states
        return OutputWithValue(output.logits, output.get("past_key_values"), states, value)


class AutoModelForCausalLMWithHydraValueHead(AutoModelForCausalLMWithValueHead):
    """It has no frozen branch, since the trainer's reference shares the frozen weights."""

    _supported_args = ("num_layers_unfrozen", "num_value_layers_unfrozen")

    def __init__(self, base_model: Any, *, num_layers_unfrozen: int = -1, **options: Any) -> None:
        super().__init__(base_model, **options)
        self.num_layers_unfrozen = num_layers_unfrozen


class AutoModelForSeq2SeqLMWithValueHead(AutoModelForCausalLMWithValueHead):
    _auto_model_parent_class = transformers.AutoModelForSeq2SeqLM


class AutoModelForSeq2SeqLMWithHydraValueHead(AutoModelForCausalLMWithHydraValueHead):
    _auto_model_parent_class = transformers.AutoModelForSeq2SeqLM


def _branch(body: Any, count: int) -> Any:
    """A second model for the value, with its own top blocks and final norm. It shares the other weights."""
    blocks = len(blocks_of(ModelParts(body).decoder))
    if not 0 < count <= blocks:
        raise UsageError(f"method.num_value_layers_unfrozen is {count}, but the model has {blocks} blocks.")
    if hasattr(body, "peft_config"):
        raise UsageError("method.num_value_layers_unfrozen is not supported with peft_config.")
    branch = copy.deepcopy(body).requires_grad_(True)
    freeze_below(ModelParts(branch), count)
    for name, weight in list(branch.named_parameters(remove_duplicate=False)):
        if not weight.requires_grad:
            owner, _, attribute = name.rpartition(".")
            setattr(branch.get_submodule(owner), attribute, body.get_parameter(name))
    return branch
