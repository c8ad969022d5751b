"""ILQL's model: a language model with value and Q heads, which guide its sampling."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sayso.compat.classic.sampling import Guide, Job, Settings, write
from sayso.compat.trlx.data.method_configs import ILQLConfig
from sayso.compat.trlx.generation import joined, unpadded
from sayso.compat.trlx.models.base import PlainModel, make_head
from sayso.errors import UsageError
from sayso.functional import guided_logits
from sayso.model import load

__all__ = ["ILQLConfig"]

_SAMPLING = {"do_sample": True, "top_k": 20, "temperature": 1.0}


class ILQLHeads(nn.Module):
    """From [N, hidden size] to [N, 1 + 2 H V]: the value, H heads' Q-values, and their slow copies'."""

    def __init__(self, hidden_size: int, vocabulary: int, two_qs: bool) -> None:
        super().__init__()
        self.v_head = make_head(hidden_size, 1)
        self.q_heads = nn.ModuleList(make_head(hidden_size, vocabulary) for _ in range(1 + two_qs))
        self.target_q_heads = copy.deepcopy(self.q_heads).requires_grad_(False)
        self.width = 1 + 2 * len(self.q_heads) * vocabulary

    def forward(self, hidden: Tensor) -> Tensor:
        trained = [head(hidden) for head in (self.v_head, *self.q_heads)]
        return torch.cat([*trained, *(head(hidden.detach()) for head in self.target_q_heads)], dim=-1)

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The values [N], the Q-values [H, N, V] and the targets [H, N, V]."""
        qs, targets = outputs[:, 1:].unflatten(-1, (2, len(self.q_heads), -1)).permute(1, 2, 0, 3)
        return outputs[:, 0], qs, targets

    @torch.no_grad()
    def sync_target_q_heads(self, alpha: float) -> None:
        for target, weight in zip(self.target_q_heads.parameters(), self.q_heads.parameters(), strict=True):
            target.lerp_(weight, alpha)

    def guide(self, beta: float, logit_mask: Any) -> Guide:
        def adjust(logits: Tensor, hidden: Tensor) -> Tensor:
            targets = torch.stack([head(hidden) for head in self.target_q_heads])
            return guided_logits(logits, targets, self.v_head(hidden)[:, 0], beta)

        return Guide(adjust, None if logit_mask is None else torch.as_tensor(logit_mask).bool())


class ILQLModel(PlainModel):
    def __init__(self, body: Any, two_qs: bool = True) -> None:
        super().__init__(body)
        self.ilql_heads = ILQLHeads(self.hidden_size, len(body.get_output_embeddings().weight), two_qs)

    def heads(self) -> dict[str, nn.Module]:
        return {"ilql": self.ilql_heads}

    def sampling(self, lm: Any, options: Mapping[str, Any]) -> tuple[Settings, Guide]:
        """Translate generation arguments, with ILQL's own defaults in place of the generation config."""
        options = {**_SAMPLING, **({} if "max_length" in options else {"max_new_tokens": 32}), **options}
        guide = self.ilql_heads.guide(options.pop("beta", 1), options.pop("logit_mask", None))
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
