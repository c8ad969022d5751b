"""The arguments and results of a LanguageModel's calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

import torch
from torch import Tensor

Ids = tuple[int, ...]
Text = str | Sequence[int]
Candidates = Sequence[str] | Sequence[Sequence[Text]]
Encoded = tuple[Ids, tuple[Ids, ...]]  # a context and its candidates
Reason = Literal["end", "stop", "length", "window"]


@dataclass(frozen=True)
class Output:
    """The result of `forward`. i counts contexts, j a context's C candidates, and T a candidate's tokens."""

    scores: list[Tensor]  # [i] is [C]
    token_logprobs: list[list[Tensor]]  # [i][j] is [T]
    heads: dict[str, Any]  # a context head is [contexts, ...]; a token head's [i][j] is [T + 1, ...]
    reduced: dict[str, list[list[Tensor]]]  # [name][i][j] is [T, ...]

    def select(self, index: int) -> "Output":
        """The output of one context, as a batch of one."""
        one = slice(index, index + 1)
        heads = {name: values[one] for name, values in self.heads.items()}
        reduced = {name: values[one] for name, values in self.reduced.items()}
        return Output(self.scores[one], self.token_logprobs[one], heads, reduced)

    @staticmethod
    def join(parts: Sequence["Output"]) -> "Output":
        """One output for all the parts' contexts, in order. It shares no tensor with them."""

        def chain(columns: list[Any]) -> Any:
            if isinstance(columns[0], Tensor):
                return torch.cat(columns)
            return [[tensor.clone() for tensor in row] for column in columns for row in column]

        return Output(
            [scores.clone() for part in parts for scores in part.scores],
            chain([part.token_logprobs for part in parts]),
            {name: chain([part.heads[name] for part in parts]) for name in parts[0].heads},
            {name: chain([part.reduced[name] for part in parts]) for name in parts[0].reduced},
        )


@dataclass(frozen=True)
class Generation:
    """One sampled continuation."""

    text: str  # without the end token or the stop string; empty where there is no tokenizer
    tokens: list[int]  # all that were sampled, the end token included
    logprobs: Tensor  # [T], under the distribution that was sampled
    reason: Reason
    context: Ids = field(default=(), repr=False)  # the ids that were continued, after any truncation
    heads: dict[str, Tensor] = field(default_factory=dict)  # [T, ...], where each token was predicted

    @property
    def finished(self) -> bool:
        """Whether the model ended the text itself, rather than a limit cutting it."""
        return self.reason in ("end", "stop")


@dataclass(frozen=True)
class Loss:
    """A microbatch's loss as a sum and a count, because a mean of means is not the batch's mean."""

    total: Tensor
    count: float | Tensor
    stats: Mapping[str, tuple[float | Tensor, float | Tensor]] = field(default_factory=dict)  # (sum, count)


LossFunction = Callable[[Output, list[int]], Loss | tuple[Any, ...]]


class Stepwise(IntEnum):
    """Which samples a layout can carry together from token to token, without computing them again."""

    NONE = 0
    EQUAL_LENGTHS = 1
    ANY_LENGTHS = 2
