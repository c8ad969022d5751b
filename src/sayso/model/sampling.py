"""From logits to a distribution, and from a distribution to tokens."""

import hashlib
import math
import operator
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.errors import UsageError
from sayso.model.types import Ids

Seed = int | Sequence[int] | None


def check_temperature(temperature: float) -> None:
    if temperature is None or not 0 <= temperature < math.inf:
        raise UsageError(f"temperature must be 0 or more, not {temperature}.")


def check_whole(**numbers: object) -> None:
    for name, number in numbers.items():
        if not hasattr(number, "__index__"):
            raise UsageError(f"{name} must be a whole number, not {number!r}.")


def log_softmax_with_temperature(logits: Tensor, temperature: float) -> Tensor:
    """[N, V] log-probabilities. At temperature 0, the likeliest token has all the mass."""
    if temperature == 0:
        best = logits.argmax(-1, keepdim=True)
        certain = torch.where(logits.gather(-1, best) > -torch.inf, 0.0, torch.nan)  # broken logits must show
        return torch.full_like(logits, -torch.inf).scatter(-1, best, certain.to(logits.dtype))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def penalise(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Apply transformers' repetition penalty where `seen` is true. Both are [N, V]."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def top_k_top_p(logprobs: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Keep the k likeliest tokens, and of those the fewest that hold `top_p` of the mass."""
    size = logprobs.shape[-1]
    top_k = min(top_k or size, size)
    if top_k == size and top_p in (None, 1):
        return logprobs
    best, tokens = logprobs.topk(top_k)
    if top_p is not None and top_p < 1:
        shares = best.softmax(-1)
        best = best.masked_fill(shares.cumsum(-1) - shares >= top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter(-1, tokens, best.log_softmax(-1))


def race_times(stream: np.random.Generator, vocabulary_size: int) -> np.ndarray:
    """The random numbers with which `draw` picks one token."""
    return stream.standard_exponential((2, math.isqrt(vocabulary_size - 1) + 1))


def draw(logprobs: Tensor, rows: Tensor, times: Sequence[np.ndarray]) -> Tensor:
    """A token for each of `rows`, which index [N, V] log-probabilities, by its `race_times`.

    An exponential race picks a block of tokens, and another a token in it. Unlike inverting the
    cumulative sum, rounding errors hardly ever change the winner, and it takes only 2 √V random numbers.
    """
    noise = torch.from_numpy(np.array(times, np.float32)).to(logprobs.device).clamp_min(1e-30)
    side = noise.shape[-1]
    blocks = pad(logprobs.exp(), (0, side * side - logprobs.shape[-1])).view(-1, side, side)
    block = (blocks.sum(-1)[rows] / noise[:, 0]).argmax(-1)
    return block * side + (blocks[rows, block] / noise[:, 1]).argmax(-1)


def context_seeds(contexts: Sequence[Ids], seed: Seed) -> list[int]:
    """A seed for each context.

    One seed is mixed with each context's tokens, and with how often that context came before. So other
    contexts change nothing, and repeats get samples of their own. None draws from torch's generator.
    """
    if seed is None:
        seed = int(torch.randint(2**62, ()))
    if np.ndim(seed):
        seeds = [operator.index(value) % 2**64 for value in seed]  # type: ignore[union-attr]
        if len(seeds) != len(contexts):
            raise UsageError(f"There are {len(contexts)} contexts but {len(seeds)} seeds.")
        return seeds
    seen: Counter[Ids] = Counter()
    seeds = []
    for context in contexts:
        name = repr((operator.index(seed), seen[context], context))  # type: ignore[arg-type]
        seeds.append(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()))
        seen[context] += 1
    return seeds
