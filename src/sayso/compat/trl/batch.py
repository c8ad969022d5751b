"""The arguments of `PPOTrainer.step`, checked and turned into plain lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sayso.compat.classic.sampling import Ids
from sayso.errors import UsageError
from sayso.functional.advantages import finite_rewards


@dataclass(frozen=True)
class Batch:
    queries: list[Ids]
    responses: list[Ids]  # as given, so an encoder-decoder's may begin with its start token
    generated: list[Ids]
    masks: list[Tensor]  # one value for each generated token
    scores: Tensor


def token_rows(name: str, tensors: Sequence[Any]) -> list[Ids]:
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim != 1:
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
            raise UsageError(f"{name}[{index}] {found}. It must be a tensor with one dimension.")
        if not len(tensor):
            raise UsageError(f"{name}[{index}] is empty. It needs at least one token.")
    return [tensor.tolist() for tensor in tensors]


def _score(index: int, score: Any) -> float:
    if not isinstance(score, Tensor) or score.shape not in ((), (1,)):
        raise UsageError(f"scores[{index}] must be a tensor of shape [] or [1], not {score!r:.60}.")
    return float(score.detach())


def check_batch(size: int, start: int | None, **given: Any) -> Batch:
    """`start` is the decoder's start token, or None for a causal model."""
    for name, rows in given.items():
        if rows is None and name == "response_masks":
            continue
        if not isinstance(rows, list):
            raise UsageError(f"{name} must be a list of tensors, not a {type(rows).__name__}.")
        if len(rows) != size:
            raise UsageError(f"{name} holds {len(rows)} tensors, but batch_size is {size}.")
    responses = token_rows("responses", given["responses"])
    masks = token_rows("response_masks", given["response_masks"] or []) or [[1] * len(r) for r in responses]
    generated = [response[response[0] == start :] for response in responses]
    for index, (mask, response) in enumerate(zip(masks, responses, strict=True)):
        if len(mask) != len(response):
            raise UsageError(f"response_masks[{index}] has {len(mask)} values for {len(response)} tokens.")
        if not generated[index]:
            raise UsageError(f"responses[{index}] is empty but for the decoder's start token.")
    return Batch(
        queries=token_rows("queries", given["queries"]),
        responses=responses,
        generated=generated,
        masks=[
            torch.tensor(mask[-len(tokens) :]).bool() for mask, tokens in zip(masks, generated, strict=True)
        ],
        scores=finite_rewards(torch.tensor([_score(*pair) for pair in enumerate(given["scores"])])),
    )
