"""Heads' inputs from the prefix tree, which computes each distinct token once.

Heads are shown lazy tensors in the shape of padded rows. A cell is one position of one row, and the cells
that a head picks decide what runs. The few that are no node of a tree come from `PaddedPass`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sayso.compat.hf_generate import has_virtual_tokens
from sayso.compat.lamorel.calls import Options
from sayso.compat.lamorel.lazy import LazyDict, LazyTensor
from sayso.compat.lamorel.padded_forward import PaddedPass
from sayso.compat.lamorel.rows import Minibatch, Rows
from sayso.model import LanguageModel
from sayso.model.packing.kernels import take
from sayso.model.packing.patching import patched
from sayso.model.packing.tree import Line, Tree
from sayso.model.scoring import CHUNK_LOGITS
from sayso.model.types import Ids

log = logging.getLogger("sayso")

# What a pass computes besides the last layer at the positions that predict a candidate's tokens.
CONTEXT, ENDING, LAYERS = "the context's positions", "the candidate's last token and padding", "all layers"
ENCODER = "the encoder's states"  # they come from padded rows, and the tree goes on from those
_BUDGETS_TOGETHER = 8  # contexts share prefixes across minibatches, up to this many passes' worth of tokens


@dataclass
class Sharing:
    """What the tree can give the heads of one model, and what they have been seen to read."""

    like: list[Tensor]  # the features, type and device of each layer's states, and lastly of the logits
    pads_exactly: bool  # recurrent layers, for one, cannot hide padding from itself
    needs: dict[tuple[str, ...], set[str]] = field(default_factory=dict)  # by the keys of a call


class PaddedTree(Tree):
    """In a line, the token -k is the kth of its padding. As under a mask, no node attends to padding."""

    def __init__(self, lines: Sequence[Line], pad: int) -> None:
        super().__init__(lines)
        self.padding = -self.tokens.clip(max=0)
        self.tokens = np.where(self.padding, pad, self.tokens)

    def last_runs(self) -> np.ndarray:
        return np.where(self.padding, -1, super().last_runs())

    def hold_positions(self, _: Any, args: Any, inputs: dict[str, Any]) -> None:
        """A hook that gives padding the position of the last token before it, as padded rows do."""
        if (positions := inputs.get("position_ids")) is not None:
            inputs["position_ids"] = positions - torch.from_numpy(self.padding).to(positions.device)


class SharedPass:
    """Consecutive minibatches, which run together when a head first reads one of them."""

    def __init__(
        self, lm: LanguageModel, rows: Rows, minibatches: list[Minibatch], sharing: Sharing, needs: set[str]
    ) -> None:
        self.lm, self.rows, self.minibatches, self.sharing, self.needs = lm, rows, minibatches, sharing, needs
        self.trains = torch.is_grad_enabled()
        self._has: set[str] | None = None  # the needs that the last run met
        self._layers: Sequence[Tensor] = ()  # each is [nodes, features]
        self._nodes: list[np.ndarray] = []  # each minibatch's [rows, positions]; -1 where none was computed
        self._logits: dict[int, Tensor] = {}  # by node

    def outputs(self, number: int, padded: PaddedPass) -> LazyDict:
        """What heads see of a minibatch in place of transformers' output."""
        cells = torch.arange(padded.ids.numel()).view(padded.ids.shape)[:, padded.skipped :]
        *layers, logits = (
            LazyTensor.of(cells, like, partial(self._read, number, padded, index))
            for index, like in enumerate(self.sharing.like)
        )
        outputs = LazyDict({"logits": logits, _states_key(self.rows): tuple(layers)})
        if self.rows.causal and self.rows.pre_encoded:
            outputs["past_key_values"] = lambda: padded.outputs.get("past_key_values")
        if not self.rows.causal:
            outputs["encoder_last_hidden_state"] = lambda: padded.encoding["last_hidden_state"]
            if not self.rows.pre_encoded:
                outputs["encoder_hidden_states"] = lambda: padded.encoding["hidden_states"]
        return outputs

    def _read(self, number: int, padded: PaddedPass, index: int, cells: Tensor) -> Tensor:
        """The values at some cells, of the tensor that `sharing.like[index]` describes."""
        minibatch, like = self.minibatches[number], self.sharing.like[index]
        rows, positions = np.divmod(cells.flatten().numpy(), padded.ids.shape[1])
        offsets = positions - np.array(minibatch.firsts)[rows]
        lengths = np.array([len(candidate) for _, candidate in minibatch.pairs])[rows]
        is_padding = np.array([line.mask for line in minibatch.lines])[rows, positions] == 0
        has_no_node = is_padding & (offsets < 0) if self.sharing.pads_exactly else is_padding
        needs = {
            CONTEXT: (offsets < 0).any(),
            ENDING: (offsets >= lengths.clip(min=1)).any(),
            LAYERS: index < len(self.sharing.like) - 2,
        }
        with torch.set_grad_enabled(self.trains):
            if not len(rows):
                return like.new_zeros(*cells.shape, like.shape[-1])
            if has_no_node.any() or "outputs" in vars(padded):
                values = _tensors(padded.outputs, self.rows)[index]
                values = take(values.flatten(0, 1), rows * values.shape[1] + positions - padded.skipped)
                return values.to(like).view(*cells.shape, -1)
            wanted = {need for need, is_wanted in needs.items() if is_wanted}
            if self._has is None or not wanted <= self._has:
                self.needs |= wanted
                self._run(padded)
            nodes = self._nodes[number][rows, positions]
            if index == len(self.sharing.like) - 1:
                values = self._logits_at(nodes, np.unique(offsets))
            else:
                values = take(self._layers[index if needs[LAYERS] else -1], nodes)
            return values.to(like).view(*cells.shape, -1)

    def _logits_at(self, nodes: np.ndarray, offsets: np.ndarray) -> Tensor:
        """The vocabulary's head is large, so it runs once, at these offsets in all minibatches' rows."""
        logits = self.lm.network.runner.logits
        if offsets[0] < 0:  # a context's logits are too many to keep
            distinct, places = np.unique(nodes, return_inverse=True)
            return take(logits(take(self._layers[-1], distinct)), places)
        if not self._logits.keys() >= set(nodes.tolist()):
            wanted = {
                node
                for minibatch, grid in zip(self.minibatches, self._nodes, strict=True)
                for first, row in zip(minibatch.firsts, grid, strict=True)
                for node in row[first + offsets[offsets < len(row) - first]].tolist()
            }
            new = sorted(wanted - self._logits.keys() - {-1})
            self._logits.update(zip(new, logits(take(self._layers[-1], np.array(new))).unbind(), strict=True))
        return torch.stack([self._logits[node] for node in nodes.tolist()])

    def _run(self, padded: PaddedPass) -> None:
        network, whole, self._has = self.lm.network, ENDING in self.needs, set(self.needs)
        self._nodes = [np.full((len(each.lines), len(each.lines[0].ids)), -1) for each in self.minibatches]
        pairs, lines, cells = [], [], []
        for minibatch, grid in zip(self.minibatches, self._nodes, strict=True):
            for (context, candidate), first, row in zip(minibatch.pairs, minibatch.firsts, grid, strict=True):
                pairs.append((context, network.fed(context, candidate, whole)))
                line = network.line(*pairs[-1])
                padding = len(row) - first - 1 - len(candidate) if whole and self.sharing.pads_exactly else 0
                start = 0 if CONTEXT in self.needs else line.first
                lines.append(Line(line.source, (*line.tokens, *range(-1, -padding - 1, -1)), start))
                cells.append(row[first - line.first + start :][: len(lines[-1].tokens) - start])
        states: list[Tensor] = []
        is_read = ENCODER in self.needs and len(self.minibatches) == 1
        encoder = (
            [(network.layout, "_encode", partial(_end_to_end, padded, padded.encoding))] if is_read else []
        )
        for members in network.passes(pairs, self.lm.token_budget):
            tree = PaddedTree([lines[index] for index in members], self.rows.pad)
            edges = np.cumsum([len(cells[index]) for index in members])
            for index, nodes in zip(members, np.split(tree.rows, edges[:-1]), strict=True):
                cells[index][:] = nodes + sum(map(len, states))
            with patched(encoder):
                states.append(self._states(tree))
        sizes = [like.shape[-1] for like in self.sharing.like[0 if LAYERS in self.needs else -2 : -1]]
        self._layers, self._logits = torch.cat(states).split(sizes, dim=1), {}

    def _states(self, tree: PaddedTree) -> Tensor:
        """The read nodes' last hidden states, or those of all layers side by side."""
        decoder = self.lm.network.model_parts.decoder
        with ExitStack() as hooks:
            hooks.enter_context(
                self.lm.model.register_forward_pre_hook(tree.hold_positions, with_kwargs=True)
            )
            if LAYERS in self.needs:
                hooks.enter_context(decoder.register_forward_pre_hook(_ask_for_layers, with_kwargs=True))
                hooks.enter_context(decoder.register_forward_hook(_join_layers))
            return self.lm.network(tree, lambda states: states)


def _end_to_end(padded: PaddedPass, encoding: Any, sources: Sequence[Ids], *_: Any) -> Any:
    """The encoder's output for the tree's one row, cut from that for padded rows."""
    rows = {context: row for row, (context, _) in enumerate(padded.minibatch.pairs)}
    states = [encoding["last_hidden_state"][rows[source], : len(source)] for source in sources]
    return type(encoding)(last_hidden_state=torch.cat(states)[None])


def _ask_for_layers(_: Any, args: Any, inputs: dict[str, Any]) -> None:
    inputs["output_hidden_states"] = True


def _join_layers(_: Any, args: Any, output: Any) -> None:
    layers = [layer.to(output[0].device, torch.float32) for layer in output["hidden_states"]]
    output["last_hidden_state"] = torch.cat(layers, -1)


def _states_key(rows: Rows) -> str:
    return "hidden_states" if rows.causal else "decoder_hidden_states"


def _tensors(outputs: Any, rows: Rows) -> list[Tensor]:
    return [*outputs[_states_key(rows)], outputs["logits"]]


def forward_passes(
    lm: LanguageModel,
    rows: Rows,
    minibatches: Iterable[Minibatch],
    sharing: Sharing | None,
    keys: Sequence[str],
) -> Iterator[tuple[Minibatch, Any, LazyDict]]:
    """Each minibatch, with the outputs and the inputs that its heads see."""
    needs = sharing.needs.setdefault(tuple(keys), set()) if sharing else set()
    for run in _runs(lm, minibatches, needs):
        shared = sharing and SharedPass(lm, rows, run, sharing, needs)
        for number, minibatch in enumerate(run):
            padded = PaddedPass(lm, rows, minibatch)
            yield (
                minibatch,
                shared.outputs(number, padded) if shared else padded.outputs,
                padded.head_inputs(),
            )
            if "encoding" in vars(padded):
                needs.add(ENCODER)


def _runs(lm: LanguageModel, minibatches: Iterable[Minibatch], needs: set[str]) -> Iterator[list[Minibatch]]:
    """Cut the minibatches into runs whose hidden states and logits are few enough to keep."""
    run: list[Minibatch] = []
    tokens = logits = 0
    for minibatch in minibatches:
        tokens += sum(len(context) for context in {context for context, _ in minibatch.pairs})
        logits += len(minibatch.lines) * (len(minibatch.lines[0].ids) - min(minibatch.firsts))
        run.append(minibatch)
        if (
            ENCODER in needs
            or tokens > _BUDGETS_TOGETHER * lm.token_budget
            or logits * lm.token_rules.vocabulary_size > CHUNK_LOGITS
        ):
            yield run
            run, tokens, logits = [], 0, 0
    yield run


@torch.no_grad()
def probe_sharing(lm: LanguageModel) -> Sharing | None:
    """Compare the tree with padded rows. With None, heads see those rows."""
    if lm.layout == "rows" or has_virtual_tokens(lm.model):
        return None
    rows = Rows([((1, 2, 3), ((2,), (1, 3, 2)))], Options(), 0, not lm.is_encoder_decoder, False)
    (minibatch,) = rows.minibatches(2)
    padded, tolerance = PaddedPass(lm, rows, minibatch), 1e-3 if lm.precision == "float32" else 5e-2
    for pads_exactly in (True, False):
        try:
            *layers, logits = expected = _tensors(padded.outputs, rows)
            sharing = Sharing(
                [each.new_empty(0, each.shape[-1]) for each in (*layers, logits.float())], pads_exactly
            )
            shared = SharedPass(lm, rows, [minibatch], sharing, {CONTEXT, ENDING, LAYERS})
            found = _tensors(shared.outputs(0, PaddedPass(lm, rows, minibatch)), rows)
            cells = padded.mask.bool() | pads_exactly
            pairs = [(a[cells].float(), b[cells].float()) for a, b in zip(found, expected, strict=True)]
            if all(((a - b).norm(dim=-1) <= tolerance * b.norm(dim=-1)).all() for a, b in pairs):
                return sharing
        except (RuntimeError, LookupError, TypeError, ValueError):
            log.debug("The probe failed.", exc_info=True)
    log.warning("The heads of a %s see padded rows, which is slower.", type(lm.model).__name__)
    return None
