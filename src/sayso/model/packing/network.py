"""The one module that every pass goes through."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.packing.batching import cut, cut_padded
from sayso.model.packing.decoding import DecodeBatch
from sayso.model.packing.hf_forward import Runner
from sayso.model.packing.kv_cache import Footprint, KVCache
from sayso.model.packing.packed import Packed
from sayso.model.packing.patching import patched
from sayso.model.packing.rows import Rows
from sayso.model.packing.tree import Line, Tree
from sayso.model.types import Ids, Stepwise

_LONG = (-1,)  # stands in for a source, to keep long lines apart in trees and caches


class Network(nn.Module):
    """A model and its heads. Sharding and pass counting attach here.

    A call runs each block at most once, and an encoder's blocks only where a source is not cached.
    """

    def __init__(
        self,
        model: Any,
        precision: str,
        layout: str,
        recompute: bool,
        stepwise: Stepwise = Stepwise.NONE,
        footprint: Footprint | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict()
        self.runner = Runner(model, precision)
        self.model_parts = self.runner.model_parts
        self.layout = Rows(self.runner, stepwise) if layout == "rows" else Packed(self.runner, stepwise)
        self.footprint = footprint or Footprint()
        self.largest_pass = 0  # in tokens, of those since this was reset that had several sequences
        self.recompute = recompute
        self.start = None if self.model_parts.encoder is None else _decoder_start(self.model_parts.setting)

    def with_model(self, model: Any) -> "Network":
        """A network without heads that runs another copy of the model in the same way."""
        layout = self.layout
        return Network(model, self.runner.precision, layout.name, False, layout.stepwise, self.footprint)

    def line(self, context: Ids, continuation: Ids) -> Line:
        """The sequence to feed, read from the position that predicts the continuation's first token."""
        if self.start is None:
            kind = _LONG if self.is_long(context, continuation) else ()
            return Line(kind, context + continuation, len(context) - 1)
        return Line(context, (self.start, *continuation), 0)

    def is_long(self, context: Ids, continuation: Ids) -> bool:
        """Whether LongRoPE rescales this sequence's positions, so that it shares nothing with short ones."""
        return len(context) + len(continuation) > self.model_parts.short_length

    def fed(self, context: Ids, candidate: Ids, whole: bool) -> Ids:
        """The candidate's tokens to feed. The last is left out, unless it is read or its length matters."""
        return candidate if whole or self.is_long(context, candidate) else candidate[:-1]

    def passes(self, pairs: Sequence[tuple[Ids, Ids]], budget: int) -> list[list[int]]:
        """Cut pairs of context and continuation into passes, as lists of indices."""
        kinds: dict[bool, list[int]] = {}
        for index, pair in enumerate(pairs):
            kinds.setdefault(self.is_long(*pair), []).append(index)
        parts = [
            [members[index] for index in part]
            for members in kinds.values()
            for part in cut([(pairs[i][0], (pairs[i][1],)) for i in members], self.layout.name, budget)
        ]
        if self.layout.name != "rows":
            return parts
        return [piece for part in parts for piece in cut_padded(pairs, part, 2 * budget)]

    def head(self, name: str, hidden: Tensor) -> Tensor:
        return per_row(self.heads[name](hidden), len(hidden), f"The head {name!r}")

    def forward(
        self,
        tree: Tree | DecodeBatch,
        read: Callable[[Tensor], Any],
        cache: KVCache | None = None,
        recompute: bool = False,
    ) -> Any:
        """`read` of the float32 hidden states of a tree's read nodes, or of a batch's rows."""
        if isinstance(tree, DecodeBatch):
            hidden = tree.hidden(cache)
        else:
            if len(tree.lines) > 1:
                self.largest_pass = max(self.largest_pass, len(tree.tokens))
            asked = recompute or self.recompute or self.model_parts.wants_checkpointing
            hidden = self.layout.hidden(tree, cache, asked and torch.is_grad_enabled())
        with patched((module, "training", False) for module in self.heads.modules()):
            return read(hidden.to(self.runner.device, torch.float32))


def per_row(result: Any, rows: int, maker: str) -> Tensor:
    if not isinstance(result, Tensor) or result.shape[:1] != (rows,):
        got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise UsageError(f"{maker} must return a tensor with a row for each of {rows} inputs, not {got}.")
    return result


def _decoder_start(setting: Callable[[str], Any]) -> int:
    for name in ("decoder_start_token_id", "bos_token_id"):
        if setting(name) is not None:
            return setting(name)
    raise UsageError("The model's config names no decoder_start_token_id.")
