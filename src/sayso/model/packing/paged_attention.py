"""A CPU's attention over the keys that each row of a decoding batch has written.

Such a key serves only a few queries, for which a CPU's matrix products are far slower than its memory.
`embedding_bag` sums weighted vectors at nearly the memory's rate, and reads only those that it is given,
so a row's padding is never fetched. An output is such a sum of values. The scores of a page of tokens are
such a sum too, if the page's keys are stored transposed.
"""

from functools import partial

import torch
from torch import Tensor

from sayso.model.packing.attention import Scoring

PAGE = 32  # tokens


def is_paged(keys: Tensor) -> bool:
    """Whether these rows' keys are stored in transposed pages. Scores in 16 bits would be too rough."""
    return keys.is_cpu and keys.dtype == torch.float32


def read_paged(keys: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """What `keys[rows, :, tokens]` would be without pages."""
    pages = keys.view(*keys.shape[:2], -1, keys.shape[3], PAGE)
    return pages[rows, :, tokens // PAGE, :, tokens % PAGE]


class PagedAttention:
    """One step's attention in layers of one shape. Their arrays are [places, heads, room, head size]."""

    def __init__(self, query: Tensor, written: Tensor, length: int, room: int) -> None:
        """Each row attends to `length` tokens, of which it has `written` before this step's."""
        rows, heads, groups, size = query.shape
        numbers = partial(torch.arange, dtype=torch.int32)
        starts = (numbers(rows * heads) * room).view(rows, heads, 1, 1)
        last = written.int().view(rows, 1, 1, 1)
        # Past its end, a row reads its last page and value again, which are in the processor's cache.
        pages = (starts + numbers(0, length, PAGE).minimum(last)) // PAGE
        key_vectors = pages[..., None] * size + numbers(size)
        self._new_keys = (key_vectors[:, :, 0, -1].long() * PAGE + last[..., 0] % PAGE).flatten()
        self._keys = _Bags(key_vectors.expand(-1, -1, groups, -1, -1))
        self._values = _Bags((starts + numbers(length).minimum(last)).expand(-1, -1, groups, -1))

    def write(self, keys: Tensor, new: Tensor) -> None:
        """Store this step's keys, [rows, heads, size]."""
        keys.put_(self._new_keys, new)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp of each query's scores."""
        scores = self._keys.sum(keys.view(-1, PAGE), (query * scoring.scale).unsqueeze(3)).flatten(3)
        if scoring.cap is not None:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        weights = scores.add_(mask).softmax(-1)
        return self._values.sum(values.flatten(0, 2), weights), scores.amax(-1) - weights.amax(-1).log_()


class _Bags:
    """Lists of vectors to sum, as indices [..., vectors in a list]."""

    def __init__(self, indices: Tensor) -> None:
        self.shape = indices.shape
        self.indices = indices.flatten()
        self.offsets = torch.arange(0, indices.numel(), self.shape[-1], dtype=indices.dtype)

    def sum(self, vectors: Tensor, weights: Tensor) -> Tensor:
        weights = weights.expand(self.shape).flatten()
        sums, *_ = torch.embedding_bag(vectors, self.indices, self.offsets, per_sample_weights=weights)
        return sums.view(*self.shape[:-1], -1)
