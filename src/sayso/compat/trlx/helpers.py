"""The helpers of `trlx.utils` that scripts use beside `train`."""

import math
import os
from numbers import Real
from typing import Any

import transformers
from accelerate.utils import is_peft_available
from torch import Tensor

__all__ = ["is_peft_available", "logprobs_of_labels", "print_rank_0", "set_seed", "significant"]


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def set_seed(seed: int) -> None:
    """Seed `random`, NumPy and torch, differently in each process."""
    transformers.set_seed(seed + _rank())


def print_rank_0(*message: Any) -> None:
    if not _rank():
        print(*message)


def significant(x: Any, ndigits: int = 2) -> Any:
    """Keep a number's first digit and `ndigits` more."""
    x = x.item() if isinstance(x, Tensor) else x
    return type(x)(float(f"{x:.{ndigits}e}")) if isinstance(x, Real) and math.isfinite(x) else x  # type: ignore[call-arg]


def logprobs_of_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """[B, T, V] and [B, T] to [B, T]."""
    return logits.log_softmax(-1).take_along_dim(labels[..., None], -1)[..., 0]
