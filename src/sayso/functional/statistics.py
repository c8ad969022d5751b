"""Means and variances that stay finite for one element, or none."""

from dataclasses import dataclass

import torch
from torch import Tensor


def as_float(values: Tensor) -> Tensor:
    """Booleans, integers and half precision become float32. Float64 stays."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """The mean where `mask` is set, whatever lies elsewhere. The mean of nothing is 0."""
    kept = mask.bool()
    return as_float(values).where(kept, 0).sum(dim) / kept.sum(dim).clamp(min=1)


def masked_variance(values: Tensor, mask: Tensor, unbiased: bool = True) -> Tensor:
    """The variance where `mask` is set. It is 0 for fewer than two elements."""
    kept = mask.bool()
    squares = (values - masked_mean(values, kept)).where(kept, 0).square().sum()
    return squares / (kept.sum() - int(unbiased)).clamp(min=1)


@dataclass(frozen=True)
class Moments:
    """A summary of some numbers. Summaries add up, over batches or over workers."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the summed squared distances from the mean

    @classmethod
    def of(cls, values: Tensor) -> "Moments":
        if not values.numel():
            return cls()
        variance, mean = torch.var_mean(values.detach().cpu().double(), correction=0)
        return cls(values.numel(), mean.item(), variance.item() * values.numel())

    def __add__(self, other: "Moments") -> "Moments":
        if not other.count:
            return self
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, squares)

    @property
    def variance(self) -> float:
        """The sample variance, and 0 for fewer than two numbers."""
        return self.squares / max(self.count - 1, 1)

    @property
    def deviation(self) -> float:
        return self.variance**0.5
