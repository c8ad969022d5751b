"""PPO's model: a policy with a value head."""

import copy
from typing import Any, NamedTuple

from torch import Tensor, nn

from sayso.compat.trlx.data.method_configs import PPOConfig
from sayso.compat.trlx.models.base import PlainModel, make_head
from sayso.errors import UsageError
from sayso.model.adapters import freeze_below
from sayso.model.packing.model_parts import ModelParts, blocks_of

__all__ = ["PPOConfig"]


class OutputWithValue(NamedTuple):
    logits: Tensor
    value: Tensor


class ValueModel(PlainModel):
    def __init__(self, body: Any, value_blocks: int = 0) -> None:
        super().__init__(body)
        self.v_head = make_head(self.hidden_size, 1)
        self.value_branch = _branch(body, value_blocks) if value_blocks else None

    def heads(self) -> dict[str, nn.Module]:
        return {"value": self.v_head}

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any) -> Any:
        output, hidden = self.run_body(input_ids, attention_mask, **inputs)
        if self.value_branch is not None:
            hidden = PlainModel(self.value_branch).run_body(input_ids, attention_mask, **inputs)[1]
        return OutputWithValue(output.logits, self.v_head(hidden).squeeze(-1))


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
