"""Log-probabilities, heads and reductions for a batch of contexts and candidates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sayso.model.packing.kernels import take
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network, per_row
from sayso.model.packing.tiling import positions
from sayso.model.packing.tree import Line, Tree
from sayso.model.sampling import log_softmax_with_temperature
from sayso.model.types import Encoded, Ids, Output

CHUNK_LOGITS = 2**25
_CHUNKS_KEPT = 2  # for the backward pass, which computes any others again

Columns = dict[tuple[str, str], Tensor]  # by kind and name
_LOGPROBS = ("logprobs", "")


@dataclass(frozen=True)
class Request:
    """What to read from the model."""

    temperature: float = 1.0
    heads: tuple[str, ...] = ()
    token_heads: tuple[str, ...] = ()
    reduce: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    kl_to: Network | None = None


def chunk_rows(network: Network) -> int:
    """For how many tokens logits are held at once. A GPU needs more to be kept busy."""
    logits = CHUNK_LOGITS * (4 if network.runner.device.type == "cuda" else 1)
    return max(logits // network.model_parts.vocabulary_size, 1)


def score_batch(
    network: Network,
    batch: Sequence[Encoded],
    request: Request,
    budget: int,
    cache: KVCache | None = None,
    bounded: bool = False,
) -> Output:
    """Score a batch in packs of `budget` tokens. If `bounded`, several packs recompute their activations."""
    if not batch:
        reduced = [*request.reduce, *(["kl"] if request.kl_to else [])]
        heads: dict[str, Any] = {name: [] for name in request.token_heads}
        heads |= dict.fromkeys(request.heads, torch.zeros(0))
        return Output([], [], heads, {name: [] for name in reduced})
    # A context without candidates is still run, for its heads.
    pairs = [(context, candidate) for context, candidates in batch for candidate in candidates or [()]]
    fed = [(pair[0], network.fed(*pair, whole=bool(request.token_heads))) for pair in pairs]
    packs = network.passes(fed, budget)
    results = []
    for members in packs:
        pack = Pack(
            network, [network.line(*fed[i]) for i in members], [pairs[i][1] for i in members], request
        )
        results.append(network(pack.tree, pack.read, cache, bounded and len(packs) > 1))
        if cache is not None:
            cache.trim()
    columns = {key: torch.cat([result[key] for result in results]) for key in results[0]}
    order = np.concatenate(packs)
    return _assemble(columns, batch, order, np.array([len(candidate) for _, candidate in pairs])[order])


def score_with_reuse(
    network: Network, batch: Sequence[Encoded], request: Request, budget: int, cache: KVCache
) -> Output:
    """Like `score_batch`, but take from the cache the results that it holds."""
    if request.reduce or request.kl_to or not batch:
        return score_batch(network, batch, request, budget, cache)
    options = (request.temperature, request.heads, request.token_heads)
    found: dict[Encoded, Any] = {item: cache.result((item, options)) for item in batch}
    missing = [item for item, result in found.items() if result is None]
    computed = score_batch(network, missing, request, budget, cache)
    for index, item in enumerate(missing):
        found[item] = computed.select(index)
        cache.keep_result((item, options), found[item])
    return Output.join([found[item] for item in batch])


class Pack:
    """The candidates that one pass scores, each with the line that is fed for it."""

    def __init__(
        self, network: Network, lines: Sequence[Line], candidates: Sequence[Ids], request: Request
    ) -> None:
        self.network = network
        self.request = request
        self.tree = Tree(lines)
        counts = np.array([len(line.tokens) - line.first for line in lines])
        offsets = positions(counts)
        self.first_rows = self.tree.rows[offsets == 0]
        predicts = offsets < np.repeat([len(candidate) for candidate in candidates], counts)
        self.predicting, self.token_rows = np.unique(self.tree.rows[predicts], return_inverse=True)
        self.targets = np.array([token for candidate in candidates for token in candidate], np.int64)
        self.other_hidden: Tensor | None = None  # [predicting, hidden size], from the model of `kl_to`
        if request.kl_to is not None:
            with torch.no_grad():
                self.other_hidden = request.kl_to(self.tree, lambda hidden: take(hidden, self.predicting))

    def read(self, hidden: Tensor) -> Columns:
        columns = self._vocabulary(take(hidden, self.predicting))
        if self.request.heads:
            distinct, rows = np.unique(self.first_rows, return_inverse=True)
            states = take(hidden, distinct)
            columns |= {
                ("head", name): take(self.network.head(name, states), rows) for name in self.request.heads
            }
        for name in self.request.token_heads:
            columns["token_head", name] = take(self.network.head(name, hidden), self.tree.rows)
        return columns

    def _vocabulary(self, hidden: Tensor) -> Columns:
        """Compute everything that needs logits, a chunk of rows at a time."""
        if not len(hidden) and not self.request.reduce and self.other_hidden is None:
            return {_LOGPROBS: hidden.sum(-1)}
        size = chunk_rows(self.network)
        chunks = hidden.split(size)
        chunk_of_token = self.token_rows // size
        results = []
        for number, chunk in enumerate(chunks):
            compute = partial(self._chunk, start=number * size, tokens=chunk_of_token == number)
            if torch.is_grad_enabled() and number < len(chunks) - _CHUNKS_KEPT:
                compute = partial(checkpoint, compute, use_reentrant=False, preserve_rng_state=False)
            results.append(compute(chunk))
        if len(results) == 1:
            return results[0]
        back = np.argsort(np.argsort(chunk_of_token, kind="stable"))
        return {key: take(torch.cat([result[key] for result in results]), back) for key in results[0]}

    def _chunk(self, hidden: Tensor, start: int, tokens: np.ndarray) -> Columns:
        logprobs = log_softmax_with_temperature(self.network.runner.logits(hidden), self.request.temperature)
        rows = self.token_rows[tokens] - start
        columns = {_LOGPROBS: take(logprobs.flatten(), rows * logprobs.shape[1] + self.targets[tokens])}
        for name, reduce in self.request.reduce.items():
            columns["reduced", name] = take(per_row(reduce(logprobs), len(hidden), f"reduce[{name!r}]"), rows)
        if self.request.kl_to is not None and self.other_hidden is not None:
            # A sharded model's vocabulary head stays whole from its pass to the end of the session.
            with torch.no_grad():
                logits = self.request.kl_to.runner.logits(self.other_hidden[start : start + len(hidden)])
                other = log_softmax_with_temperature(logits, self.request.temperature).to(logprobs.device)
            gaps = torch.where(logprobs.isneginf(), 0.0, logprobs - other)
            columns["reduced", "kl"] = take((logprobs.exp() * gaps).sum(-1), rows)
        return columns


def _assemble(columns: Columns, batch: Sequence[Encoded], order: np.ndarray, lengths: np.ndarray) -> Output:
    """Split flat columns by context and candidate. They hold the pairs in `order`, with these `lengths`."""
    places = np.argsort(order)
    starts = [0, *accumulate(len(candidates) or 1 for _, candidates in batch)]
    members = [places[a:b][: len(item[1])] for (a, b), item in zip(pairwise(starts), batch, strict=True)]

    def nested(column: Tensor, sizes: np.ndarray) -> list[list[Tensor]]:
        parts = column.split(sizes.tolist())
        return [[parts[place] for place in group.tolist()] for group in members]

    logprobs = columns[_LOGPROBS]
    owners = torch.from_numpy(np.repeat(np.arange(len(order)), lengths)).to(logprobs.device)
    # Long candidates would lose digits in a running float32 sum. MPS has no float64.
    exact = logprobs if logprobs.is_mps else logprobs.double()
    sums = exact.new_zeros(len(order)).index_add(0, owners, exact).float()
    scores = take(sums, np.concatenate(members)).split([len(group) for group in members])
    output = Output(list(scores), nested(logprobs, lengths), {}, {})
    for (kind, name), column in columns.items():
        if kind == "head":
            output.heads[name] = take(column, places[starts[:-1]])
        elif kind == "token_head":
            output.heads[name] = nested(column, lengths + 1)
        elif kind == "reduced":
            output.reduced[name] = nested(column, lengths)
    return output
