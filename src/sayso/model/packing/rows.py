"""The fallback layout, which works for any model: a padded row for each sequence."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from sayso.model.packing.hf_forward import Runner
from sayso.model.packing.kernels import take
from sayso.model.packing.kv_cache import KVCache, Progress
from sayso.model.packing.model_parts import takes_positions
from sayso.model.packing.tree import Line, Tree
from sayso.model.types import Ids, Stepwise


class Rows:
    """Rows are padded on the right, or to sample on the left. One that another continues is left out."""

    name = "rows"

    def __init__(self, runner: Runner, stepwise: Stepwise) -> None:
        """`stepwise` says which rows the model's own cache can carry from token to token."""
        self.runner = runner
        self.stepwise = stepwise

    def hidden(self, tree: Tree, cache: KVCache | None, recompute: bool) -> Tensor:
        """The hidden states of the tree's read nodes."""
        lines = [tree.lines[index] for index in tree.leaves()]
        longest, pads = max(len(line.tokens) for line in lines), self.stepwise == Stepwise.ANY_LENGTHS
        only_ends = all(line.first + 1 == (len(line.tokens) if pads else longest) for line in tree.lines)
        with self.runner.running(nullcontext, recompute, cache):
            if self.stepwise and cache and only_ends:
                return self._step(sorted(set(tree.lines)), cache)
            states = self.runner.decode(**self._inputs(lines))[0]
        places = np.empty_like(tree.tokens)
        for row, index in enumerate(tree.leaves()):
            places[tree.paths[index]] = row * longest + np.arange(len(tree.paths[index]))
        # Prompt tuning puts its own positions in front.
        return take(states[:, -longest:].flatten(0, 1), places[tree.read])

    def _inputs(self, lines: Sequence[Line]) -> dict[str, Any]:
        inputs = self._padded([line.tokens for line in lines])
        if self.runner.model_parts.encoder is None:
            return inputs
        sources = self._padded([line.source for line in lines])
        return sources | {f"decoder_{name}": value for name, value in inputs.items()}

    def _padded(self, rows: Sequence[Ids], left: bool = False) -> dict[str, Any]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": self.runner.tensor(ids), "attention_mask": self.runner.tensor(mask).long()}

    def _step(self, lines: Sequence[Line], cache: KVCache) -> Tensor:
        """Each row's last hidden state. If all rows extend those of the last step, only that is computed."""
        before, cache.progress = cache.progress, None
        parents = [(line.source, line.tokens[:-1]) for line in lines]
        if before is not None and all(parent in before.rows for parent in parents) and self._has_room(before):
            rows = [before.rows[parent] for parent in parents]
            index, last = self.runner.tensor(np.array([rows, [line.tokens[-1] for line in lines]]))
            if rows != list(range(len(before.rows))):
                before.state.reorder_cache(index)
            inputs = {"input_ids": last[:, None], before.argument: before.state}
            mask = (
                None if before.mask is None else torch.nn.functional.pad(before.mask[index], (0, 1), value=1)
            )
        else:
            inputs = self._padded([line.tokens for line in lines], left=True)
            mask = inputs.pop("attention_mask")
            mask = mask if len({len(line.tokens) for line in lines}) > 1 else None
        if mask is not None:
            inputs["attention_mask"] = mask
            if takes_positions(self.runner.model_parts.decoder):
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -inputs["input_ids"].shape[1] :]
        output = self.runner.decode(**inputs, use_cache=True)
        for argument, state in output.items():
            if isinstance(state, transformers.Cache):
                rows_by_line = {line[:2]: row for row, line in enumerate(lines)}
                # A model without attention has no use for the mask of earlier tokens.
                kept = mask if hasattr(self.runner.model_parts.config, "num_attention_heads") else None
                cache.progress = Progress(rows_by_line, kept, argument, state)
        return output[0][:, -1]

    def _has_room(self, progress: Progress) -> bool:
        """Whether padded rows can grow. Their padding counts towards the model's window."""
        return progress.mask is None or progress.mask.shape[1] != self.runner.model_parts.window
