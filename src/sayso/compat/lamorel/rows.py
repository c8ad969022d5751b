"""The layout that heads expect: a padded row for each pair of context and candidate, in minibatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sayso.compat.lamorel.calls import Options
from sayso.errors import UsageError
from sayso.model.sampling import log_softmax_with_temperature
from sayso.model.types import Encoded, Ids


class Padded(NamedTuple):
    """Token ids, and 1 where they are real."""

    ids: Ids
    mask: Ids

    @classmethod
    def of(cls, ids: Ids) -> "Padded":
        return cls(ids, (1,) * len(ids))

    def widened(self, width: int, pad: int, left: bool = False) -> "Padded":
        ids, mask = (pad,) * (width - len(self.ids)), (0,) * (width - len(self.ids))
        return Padded(ids + self.ids, mask + self.mask) if left else Padded(self.ids + ids, self.mask + mask)

    def as_dict(self) -> dict[str, list[int]]:
        return {"input_ids": list(self.ids), "attention_mask": list(self.mask)}

    def then(self, ids: Ids) -> "Padded":
        return Padded(self.ids + ids, self.mask + (1,) * len(ids))


def tensors(rows: Sequence[Padded], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and mask, [rows, width]."""
    ids, masks = zip(*rows, strict=True)
    return torch.tensor(ids, device=device).long(), torch.tensor(masks, device=device).long()


@dataclass(frozen=True)
class Minibatch:
    """Rows that a head sees together. Each list has an entry for each row."""

    numbers: range  # of its rows, within this process's share of the call
    owners: list[int]  # the index of the row's context
    contexts: list[Padded]  # as heads see them: a causal one lacks its last token
    lines: list[Padded]  # whole causal rows, or the decoder's
    pairs: list[tuple[Ids, Ids]]  # the context and the candidate, without padding
    firsts: list[int]  # the position in each line that predicts its candidate's first token

    def scores(self, logits: Tensor) -> Tensor:
        """The built-in score, from the logits of the lines' last positions. It masks by length."""
        skipped, candidates = len(self.lines[0].ids) - logits.shape[1], [pair[1] for pair in self.pairs]
        targets = [
            (row, first - skipped + step, token)
            for row, (first, candidate) in enumerate(zip(self.firsts, candidates, strict=True))
            for step, token in enumerate(candidate)
        ]
        rows, positions, tokens = torch.tensor(targets, dtype=torch.long, device=logits.device).view(-1, 3).T
        logprobs = (
            log_softmax_with_temperature(logits[rows, positions].float(), 1)
            .gather(1, tokens[:, None])[:, 0]
            .cpu()
        )
        return torch.stack([own.sum() for own in logprobs.split([len(each) for each in candidates])])


class Rows:
    """One process's share of a call, as padded rows."""

    def __init__(
        self, batch: Sequence[Encoded], options: Options, pad: int, causal: bool, pre_encoded: bool
    ) -> None:
        self.batch = batch
        self.pad = pad
        self.causal = causal
        self.pre_encoded = pre_encoded
        self.forced_width = options.forced_sequence_len
        if self.forced_width and not causal:
            raise UsageError("forced_sequence_len is for causal models. Use forced_context_len.")
        width = _width(
            max(len(context) for context, _ in batch), options.forced_context_len, "forced_context_len"
        )
        if causal and not (options.pad_contexts or pre_encoded or options.forced_context_len):
            width = 0
        self.whole = [Padded.of(context).widened(width, pad, left=causal) for context, _ in batch]
        self.contexts = [Padded(ids[:-1], mask[:-1]) for ids, mask in self.whole] if causal else self.whole
        self.pairs = [(owner, candidate) for owner, (_, own) in enumerate(batch) for candidate in own]

    def skipped(self, minibatch: Minibatch) -> int:
        """The positions in front that heads are not shown: those of a pre-encoded causal context."""
        return minibatch.firsts[0] if self.pre_encoded else 0

    def minibatches(self, size: int, by_context: bool = False) -> Iterator[Minibatch]:
        """With `by_context`, no minibatch holds rows of two contexts."""
        edges = [0, *accumulate(len(own) for _, own in self.batch)] if by_context else [0, len(self.pairs)]
        starts = [start for first, last in pairwise(edges) for start in range(first, last, size)]
        for start, stop in pairwise([*starts, len(self.pairs)]):
            pairs = self.pairs[start:stop]
            owners, candidates = [owner for owner, _ in pairs], [candidate for _, candidate in pairs]
            fronts = [self.whole[owner] if self.causal else Padded.of((self.pad,)) for owner in owners]
            lines = [front.then(candidate) for front, candidate in zip(fronts, candidates, strict=True)]
            width = _width(max(len(line.ids) for line in lines), self.forced_width, "forced_sequence_len")
            yield Minibatch(
                range(start, stop),
                owners,
                [self.contexts[owner] for owner in owners],
                [line.widened(width, self.pad) for line in lines],
                [(self.batch[owner][0], candidate) for owner, candidate in pairs],
                [len(front.ids) - 1 for front in fronts],
            )


def _width(needed: int, forced: int | None, name: str) -> int:
    if forced is not None and forced < needed:
        raise UsageError(f"{name} is {forced}, but there are {needed} tokens to hold.")
    return forced or needed
