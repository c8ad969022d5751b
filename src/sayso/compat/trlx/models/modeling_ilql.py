"""ILQL's model: a language model with value and Q heads, which guide its sampling."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from sayso.algorithms.ilql import QHeads
from sayso.compat.classic.loading import with_adapter
from sayso.compat.classic.sampling import Guide, Job, Settings, write
from sayso.compat.trlx.data.method_configs import ILQLConfig
from sayso.compat.trlx.generation import joined, unpadded
from sayso.compat.trlx.models.base import PreTrainedModelWrapper, make_head
from sayso.errors import UsageError
from sayso.model import load

__all__ = ["AutoModelForCausalLMWithILQLHeads", "AutoModelForSeq2SeqLMWithILQLHeads", "ILQLConfig"]

_SAMPLING = {"do_sample": True, "top_k": 20, "temperature": 1.0}


class _Heads(QHeads):
    names = ("v_head", "q_heads", "target_q_heads")  # as in trlx's checkpoints


class ILQLOutput(NamedTuple):
    logits: Tensor
    qs: tuple[Tensor, ...]  # each is [B, actions, V]
    target_qs: tuple[Tensor, ...]
    value: Tensor  # [B, states, 1]
    past_key_values: Any


class AutoModelForCausalLMWithILQLHeads(PreTrainedModelWrapper):
    _supported_args = ("two_qs", "alpha")

    def __init__(
        self, base_model: Any, *, two_qs: bool = True, alpha: float = 0.99, peft_config: Any = None
    ) -> None:
        super().__init__(with_adapter(base_model, peft_config))
        self.two_qs, self.alpha = two_qs, alpha
        vocabulary = len(self.body.get_output_embeddings().weight)
        self.ilql_heads = _Heads(self.hidden_size, vocabulary, make_head, 2 if two_qs else 1).to(
            self.body.device
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        actions_ixs: Tensor | None = None,
        states_ixs: Tensor | None = None,
        **inputs: Any,
    ) -> ILQLOutput:
        """The heads read the positions that the two indices list, or else all."""
        output, hidden = self.run_body(input_ids, attention_mask, **inputs)
        actions, states = (
            hidden if at is None else hidden.take_along_dim(at[..., None], 1)
            for at in (actions_ixs, states_ixs)
        )
        value, *groups = self.ilql_heads.parts
        qs, targets = (tuple(head(actions) for head in group) for group in groups)
        return ILQLOutput(output.logits, qs, targets, value(states), output.get("past_key_values"))

    def sync_target_q_heads(self) -> None:
        self.ilql_heads.move_targets(self.alpha)

    def heads(self) -> dict[str, nn.Module]:
        return {"ilql": self.ilql_heads}

    def sampling(self, lm: Any, options: Mapping[str, Any]) -> tuple[Settings, Guide]:
        """Translate generation arguments, with ILQL's own defaults in place of the generation config."""
        options = {**_SAMPLING, **({} if "max_length" in options else {"max_new_tokens": 32}), **options}
        adjust, mask = (
            partial(self.ilql_heads.guide, beta=options.pop("beta", 1)),
            options.pop("logit_mask", None),
        )
        guide = Guide(adjust, None if mask is None else torch.as_tensor(mask).bool())
        settings = Settings(lm, options, inherit=False)
        if settings.needs_transformers:
            raise UsageError(
                f"The generation argument {min(settings.needs_transformers)} is not supported with ILQL."
            )
        return settings, guide

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """Guided sampling: [B, L] to [B, L + new tokens]."""
        self.require_whole("model.generate, unlike the trainer's,")
        lm = load(self.body, device=self.body.device, precision="float32")
        settings, guide = self.sampling(lm, {"eos_token_id": lm.end_tokens, **options})
        prompts = unpadded(input_ids, attention_mask)
        jobs = [Job(prompt, settings.sampling(prompt), int(torch.randint(2**62, ()))) for prompt in prompts]
        pad = options.get("pad_token_id", next(iter(lm.end_tokens), 0))
        return joined(input_ids, write(lm, jobs, guide), lm.network.start, pad)


class AutoModelForSeq2SeqLMWithILQLHeads(AutoModelForCausalLMWithILQLHeads):
    _auto_model_parent_class = transformers.AutoModelForSeq2SeqLM
