"""The helpers of `trl.core`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import set_seed

from sayso import functional
from sayso.compat.removed_apis import top_k_top_p_filtering
from sayso.files import flatten
from sayso.functional import statistics

__all__ = [
    "WANDB_PADDING",
    "LengthSampler",
    "PPODecorators",
    "clip_by_value",
    "convert_to_scalar",
    "entropy_from_logits",
    "flatten_dict",
    "logprobs_from_logits",
    "masked_mean",
    "masked_var",
    "masked_whiten",
    "respond_to_batch",
    "set_seed",
    "stack_dicts",
    "stats_to_np",
    "top_k_top_p_filtering",
    "whiten",
]

_NEEDED_TO_GENERATE = {"bos_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"}
WANDB_PADDING = -1


class LengthSampler:
    """Draws a length from `min_value` to `max_value` - 1, with NumPy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        return int(np.random.choice(self.values))


class PPODecorators:
    optimize_device_cache = False

    @classmethod
    @contextmanager
    def empty_device_cache(cls) -> Iterator[None]:
        """Subclasses decorate their methods with this."""
        yield
        if cls.optimize_device_cache:
            torch.cuda.empty_cache()


def logprobs_from_logits(logits: Tensor, labels: Tensor | None, gather: bool = True) -> Tensor:
    """The log-probabilities [B, T] of `labels`, or without `gather` those of every token, [B, T, V]."""
    logprobs = logits.log_softmax(-1)
    return logprobs.gather(-1, labels[..., None])[..., 0] if gather and labels is not None else logprobs


def entropy_from_logits(logits: Tensor) -> Tensor:
    return functional.token_entropy(logits.log_softmax(-1))


def clip_by_value(x: Tensor, tensor_min: Tensor, tensor_max: Tensor) -> Tensor:
    return x.minimum(tensor_max).maximum(tensor_min)


def masked_mean(values: Tensor, mask: Tensor, axis: int | None = None) -> Tensor:
    return statistics.masked_mean(values, mask, axis)


def masked_var(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    return statistics.masked_variance(values, mask, unbiased)


def masked_whiten(values: Tensor, mask: Tensor, shift_mean: bool = True) -> Tensor:
    """Whiten every position by the mean and variance of those where `mask` is 1."""
    mean = masked_mean(values, mask)
    return (values - mean) / (masked_var(values, mask) + 1e-8).sqrt() + (0 if shift_mean else mean)


def whiten(values: Tensor, shift_mean: bool = True) -> Tensor:
    return masked_whiten(values, torch.ones_like(values), shift_mean)


def flatten_dict(nested: Mapping[str, Any], sep: str = "/") -> dict[str, Any]:
    return {key: value for key, value in flatten(nested, sep) if not isinstance(value, Mapping)}


def stack_dicts(stats_dicts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """For each key, [dicts, elements]. Short rows are padded."""
    columns = {key: [each[key].flatten() for each in stats_dicts] for key in stats_dicts[0]}
    return {key: pad_sequence(column, True, WANDB_PADDING) for key, column in columns.items()}


def stats_to_np(stats_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors become NumPy arrays, and plain numbers floats."""

    def converted(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to("cpu", torch.float32 if value.dtype == torch.bfloat16 else None).numpy()
        return float(value) if isinstance(value, int | float | np.number) else value

    return {key: converted(value) for key, value in stats_dict.items()}


def convert_to_scalar(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors and arrays of shape [] or [1] become numbers."""
    return {key: x.item() if getattr(x, "shape", None) in ((), (1,)) else x for key, x in stats.items()}


def respond_to_batch(
    model: Any, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0
) -> Tensor:
    """Sample exactly `txt_len` tokens after each row of `queries`: [B, L] to [B, txt_len].

    As in TRL, nothing in the model's generation config applies, such as a repetition penalty.
    """
    config = getattr(model, "body", model).generation_config
    neutral = dict.fromkeys(config.to_diff_dict().keys() - _NEEDED_TO_GENERATE)
    neutral |= config._get_default_generation_params() | {"max_length": None, "eos_token_id": None}
    options = neutral | {"max_new_tokens": txt_len, "do_sample": True, "top_k": int(top_k), "top_p": top_p}
    written = model.generate(input_ids=queries, attention_mask=torch.ones_like(queries), **options)
    return written[:, -txt_len:]
