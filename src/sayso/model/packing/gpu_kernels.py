"""Kernels that only a GPU has. Each is compared with plain operations when it is first used."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger("sayso")
_TOLERANCE = 2e-2  # of a result's norm: above 16-bit rounding, and far below a fault


class Checked:
    """Calls `fast` on each kind of input for which it has given the numbers of `plain`, and else `plain`."""

    def __init__(self, name: str, fast: Callable[..., Any], plain: Callable[..., Any]) -> None:
        self.name, self.fast, self.plain = name, fast, plain
        self._passed: dict[tuple[torch.device, torch.dtype], bool] = {}

    def __call__(self, *inputs: Any) -> Any:
        kind = (inputs[0].device, inputs[0].dtype)
        if kind not in self._passed:
            if obstacle := self._obstacle(inputs):
                log.warning("Running without %s, which is slower: %s.", self.name, obstacle)
            self._passed[kind] = not obstacle
        return (self.fast if self._passed[kind] else self.plain)(*inputs)

    def _obstacle(self, inputs: tuple[Any, ...]) -> str | None:
        widened = (each.float() if isinstance(each, Tensor) else each for each in inputs)
        try:
            with torch.autocast(inputs[0].device.type, enabled=False):
                results = self.fast(*inputs), self.plain(*widened)
            pairs = [results] if isinstance(results[0], Tensor) else zip(*results, strict=True)
            agree = all(are_close(found, expected) for found, expected in pairs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            return first_line(error)
        return None if agree else "it gave other numbers"


def are_close(found: Tensor, expected: Tensor) -> bool:
    error = (found.float() - expected).norm()
    return found.shape == expected.shape and bool(error <= _TOLERANCE * expected.float().norm())


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


wide_product = Checked(
    "16-bit products in the vocabulary head",
    lambda a, b: torch.mm(a, b, out_dtype=torch.float32),
    lambda a, b: a.float() @ b.float(),
)


class HeadProduct(torch.autograd.Function):
    """`inputs @ weight.T` on tensor cores, with sums and results in float32.

    Logits need float16's digits, which are as many as TF32 has. Gradients need bfloat16's range.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, halved: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight)
        return wide_product(inputs.half(), halved.t())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, _ = context.needs_input_grad
        gradient = gradient.bfloat16()
        of_inputs = wide_product(gradient, weight.bfloat16()) if for_inputs else None
        return of_inputs, wide_product(gradient.t(), inputs.bfloat16()) if for_weight else None, None


def plain_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of each query's scores."""
    scores = (query @ keys.mT).float() * scale
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    scores += mask
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def _efficient_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The number of keys and the head sizes must be multiples of 8."""
    bias = mask.expand(*query.shape[:3], -1)
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    output, totals, *_ = fused(query.contiguous(), keys, values, bias, True, scale=scale)
    return output, totals[..., : query.shape[2]]  # the kernel pads them


fused_attention = Checked("fused attention in decoding", _efficient_attention, plain_attention)
