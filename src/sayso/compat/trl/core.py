"""The helpers of `trl.core`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import set_seed

from sayso.compat.removed_apis import top_k_top_p_filtering
from sayso.functional import whiten
from sayso.functional.statistics import Moments
from sayso.functional.statistics import masked_mean as mean_where
from sayso.functional.statistics import masked_variance as masked_var

__all__ = [
    "LengthSampler",
    "logprobs_from_logits",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "respond_to_batch",
    "set_seed",
    "top_k_top_p_filtering",
]


class LengthSampler:
    """Draws a length from `min_value` to `max_value` - 1, with NumPy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        return int(np.random.choice(self.values))


def logprobs_from_logits(logits: Tensor, labels: Tensor | None, gather: bool = True) -> Tensor:
    """The log-probabilities [B, T] of `labels`, or without `gather` those of every token, [B, T, V]."""
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, labels[..., None])[..., 0] if gather and labels is not None else logprobs


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    return mean_where(values, mask, axis)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Whiten every position by the mean and variance of those where `mask` is 1."""
    return whiten(values, keep_mean=not shift_mean, moments=Moments.of(values[mask.bool()]))


def respond_to_batch(
    model: Any, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0
) -> Tensor:
    """Sample exactly `txt_len` tokens after each row of `queries`: [B, L] to [B, txt_len]."""
    written = model.generate(
        input_ids=queries,
        attention_mask=torch.ones_like(queries),
        max_new_tokens=txt_len,
        do_sample=True,
        temperature=1.0,
        top_k=int(top_k),
        top_p=top_p,
        eos_token_id=None,
    )
    return written[:, -txt_len:]
