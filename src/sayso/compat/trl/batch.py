"""The arguments of `PPOTrainer.step`: their checks, and their layout as TRL's padded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sayso.compat.classic.sampling import Ids
from sayso.errors import UsageError


def token_rows(name: str, tensors: Sequence[Any]) -> list[Ids]:
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim != 1:
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
            raise UsageError(f"{name}[{index}] {found}. It must be a tensor with one dimension.")
        if not len(tensor):
            raise UsageError(f"{name}[{index}] is empty. It needs at least one token.")
    return [tensor.tolist() for tensor in tensors]


def check_batch(size: int, **given: Any) -> None:
    for name, rows in given.items():
        if rows is None and name == "response_masks":
            continue
        if not isinstance(rows, list):
            raise UsageError(f"{name} must be a list of tensors, not a {type(rows).__name__}.")
        if len(rows) != size:
            raise UsageError(f"{name} holds {len(rows)} tensors, but batch_size is {size}.")
        if name != "scores":
            token_rows(name, rows)
    for index, (mask, response) in enumerate(
        zip(given["response_masks"] or (), given["responses"], strict=False)
    ):
        if len(mask) != len(response):
            raise UsageError(f"response_masks[{index}] has {len(mask)} values for {len(response)} tokens.")
    for index, score in enumerate(given["scores"]):
        if not isinstance(score, Tensor) or score.shape not in ((), (1,)):
            raise UsageError(f"scores[{index}] must be a tensor of shape [] or [1], not {score!r:.60}.")


class Lines:
    """The sequences that a decoder reads: a query and its response, or a start token and a response."""

    def __init__(self, queries: Sequence[Tensor], responses: Sequence[Tensor], start: int | None) -> None:
        """`start` is None for a causal model. Responses may begin with it."""
        self.queries = [query.tolist() for query in queries]
        self.generated = [ids[ids[:1] == [start] :] for ids in (response.tolist() for response in responses)]
        if [] in self.generated:
            raise UsageError(
                f"responses[{self.generated.index([])}] is empty but for the decoder's start token."
            )
        self.fronts = self.queries if start is None else [[start]] * len(queries)
        self.whole = [front + tokens for front, tokens in zip(self.fronts, self.generated, strict=True)]

    def starts(self, padding: Sequence[int]) -> list[int]:
        """The column that predicts each response's first token, after so much padding on the left."""
        return [gap + len(front) - 1 for gap, front in zip(padding, self.fronts, strict=True)]

    def mask(self, padding: Sequence[int], width: int, response_masks: Sequence[Tensor] | None) -> Tensor:
        """[B, width], 1 at the columns that predict a trained token."""
        mask = torch.zeros(len(self.whole), width, dtype=torch.long)
        for row, (start, tokens) in enumerate(zip(self.starts(padding), self.generated, strict=True)):
            mask[row, start : start + len(tokens)] = (
                response_masks[row][-len(tokens) :] != 0 if response_masks else 1
            )
        return mask
