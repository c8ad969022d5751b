"""The one module that every pass goes through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.cache import Cache
from sayso.model.layouts import Packed, Rows
from sayso.model.patches import patched
from sayso.model.records import Ids
from sayso.model.runner import Runner
from sayso.model.tree import Line, Tree


class Network(nn.Module):
    """A model and its heads. Sharding and pass counting attach here.

    A call runs each block at most once, and an encoder's blocks only where a source is not cached.
    """

    def __init__(self, model: Any, precision: str, layout: str, recompute: bool) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict()
        self.runner = Runner(model, precision)
        self.anatomy = self.runner.anatomy
        self.layout = Rows(self.runner) if layout == "rows" else Packed(self.runner)
        self.recompute = recompute
        self.start = None if self.anatomy.encoder is None else _decoder_start(self.anatomy.setting)

    def line(self, context: Ids, continuation: Ids) -> Line:
        """The sequence to feed, read from the position that predicts the continuation's first token."""
        if self.start is None:
            return Line((), context + continuation, len(context) - 1)
        return Line(context, (self.start, *continuation), 0)

    def forward(
        self,
        tree: Tree,
        read: Callable[[Tensor], Any],
        cache: Cache | None = None,
        recompute: bool = False,
    ) -> Any:
        """Give `read` the float32 hidden states of the tree's read nodes, and return its tensors."""
        asked = recompute or self.recompute or self.anatomy.wants_checkpointing
        hidden = self.layout.hidden(tree, cache, asked and torch.is_grad_enabled())
        with patched((module, "training", False) for module in self.heads.modules()):
            return read(hidden.to(self.runner.device, torch.float32))


def _decoder_start(setting: Callable[[str], Any]) -> int:
    for name in ("decoder_start_token_id", "bos_token_id"):
        if setting(name) is not None:
            return setting(name)
    raise UsageError("The model's config names no decoder_start_token_id.")
