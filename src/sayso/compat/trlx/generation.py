"""trlx's generation arguments, and its padded batches."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sayso.compat.classic.sampling import Ids, padded
from sayso.errors import UsageError

_TAKE_LISTS = ("_id", "_ids", "suppress_tokens", "sequence_bias", "stop_strings", "logit_mask")


def sweep(options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of each evaluation, by the suffix of its statistics. A list of values gives several."""
    swept = [
        name for name, value in options.items() if type(value) is list and not name.endswith(_TAKE_LISTS)
    ]
    if not swept:
        return {"": dict(options)}
    name = swept[0]
    if len(swept) > 1 or not options[name]:
        raise UsageError(
            f"method.gen_kwargs can sweep one list of values, but has lists for {', '.join(swept)}."
        )
    return {f"@{name}={value}": {**options, name: value} for value in options[name]}


def unpadded(input_ids: Any, attention_mask: Any) -> list[Ids]:
    ids = torch.as_tensor(input_ids).cpu()
    if ids.ndim != 2:
        raise UsageError(f"input_ids must have the shape [batch, length], not {list(ids.shape)}.")
    mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask).cpu()
    return [row[kept.bool()].tolist() for row, kept in zip(ids, mask, strict=True)]


def joined(input_ids: Any, written: list[Ids], decoder_start: int | None, pad: int) -> Tensor:
    """Pad the new tokens, and put them after the prompts or the decoder's start, as transformers does."""
    before = torch.as_tensor(input_ids)
    if decoder_start is not None:
        before = torch.full_like(before[:, :1], decoder_start)
    return torch.cat([before, padded(written, pad).to(before.device)], dim=1)
