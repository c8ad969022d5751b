"""ILQL's model: a language model with value and Q heads, which guide its sampling."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sayso.algorithms.ilql import QHeads
from sayso.compat.classic.sampling import Guide, Job, Settings, write
from sayso.compat.trlx.data.method_configs import ILQLConfig
from sayso.compat.trlx.generation import joined, unpadded
from sayso.compat.trlx.models.base import PlainModel, make_head
from sayso.errors import UsageError
from sayso.model import load

__all__ = ["ILQLConfig"]

_SAMPLING = {"do_sample": True, "top_k": 20, "temperature": 1.0}


class ILQLHeads(QHeads):
    names = ("v_head", "q_heads", "target_q_heads")  # as in trlx's checkpoints


class ILQLModel(PlainModel):
    def __init__(self, body: Any, two_qs: bool = True) -> None:
        super().__init__(body)
        vocabulary = len(body.get_output_embeddings().weight)
        self.ilql_heads = ILQLHeads(self.hidden_size, vocabulary, make_head, count=2 if two_qs else 1)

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
