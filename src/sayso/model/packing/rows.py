"""The fallback layout, which works for any model: a padded row for each sequence."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from sayso.model.packing.hf_forward import Runner
from sayso.model.packing.kernels import take
from sayso.model.packing.kv_cache import KVCache, Progress
from sayso.model.packing.tree import Line, Tree
from sayso.model.types import Ids


class Rows:
    """Rows are padded on the right, and a sequence that another continues needs no row of its own."""

    name = "rows"

    def __init__(self, runner: Runner, stepwise: bool) -> None:
        """`stepwise` says that the model's own cache can carry rows of one length from token to token."""
        self.runner = runner
        self.stepwise = stepwise

    def hidden(self, tree: Tree, cache: KVCache | None, recompute: bool) -> Tensor:
        """The hidden states of the tree's read nodes."""
        lines = [tree.lines[index] for index in tree.leaves()]
        with self.runner.running(nullcontext, recompute, cache):
            longest = max(len(line.tokens) for line in lines)
            if self.stepwise and cache and all(line.first == longest - 1 for line in tree.lines):
                return self._step(lines, cache)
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

    def _padded(self, rows: Sequence[Ids]) -> dict[str, Any]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": self.runner.tensor(ids), "attention_mask": self.runner.tensor(mask).long()}

    def _step(self, lines: Sequence[Line], cache: KVCache) -> Tensor:
        """Each row's last hidden state. If all rows extend those of the last step, only that is computed."""
        before, cache.progress = cache.progress, None
        parents = [(line.source, line.tokens[:-1]) for line in lines]
        inputs: dict[str, Any]
        if before is not None and all(parent in before.rows for parent in parents):
            rows = [before.rows[parent] for parent in parents]
            if rows != list(range(len(before.rows))):
                before.state.reorder_cache(self.runner.tensor(np.array(rows)))
            last = self.runner.tensor(np.array([line.tokens[-1:] for line in lines]))
            inputs = {"input_ids": last, before.argument: before.state}
        else:
            inputs = {"input_ids": self._inputs(lines)["input_ids"]}
        output = self.runner.decode(**inputs, use_cache=True)
        for argument, state in output.items():
            if isinstance(state, transformers.Cache):
                cache.progress = Progress({line[:2]: row for row, line in enumerate(lines)}, argument, state)
        return output[0][:, -1]
