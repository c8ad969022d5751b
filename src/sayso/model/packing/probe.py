"""Choosing a model's layout: a fast one is used only if a probe gives the numbers of plain rows."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.packing.decoding import Capacity, DecodeBatch, Row
from sayso.model.packing.kv_cache import Footprint, KVCache
from sayso.model.packing.network import Network
from sayso.model.packing.paged_attention import PAGE
from sayso.model.packing.tree import Line, Tree
from sayso.model.types import Ids, Stepwise

log = logging.getLogger("sayso")

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_MIXER_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding", "mlp", "moe"}
# These act on the place in the row, but only in rows longer than the probe.
_ROW_SETTINGS = ("expert_capacity", "moe_eval_capacity_token_fraction", "index_topk")
_BRANCHES = [
    ((1, 2, 3, 4, 5), (6, 7)),
    ((1, 2, 3, 4, 5), (8, 9, 10)),
    ((1, 2, 11), (12,)),
    ((13, 14, 16, 17, 18, 19, 20), (15, 2)),
]
_STEPS: list[list[Ids]] = [
    [(1, 2, 3), (4, 5, 6)],
    [(1, 2, 3, 7), (4, 5, 6, 8), (4, 5, 6, 9)],
    [(4, 5, 6, 9, 10)],
]
_UNEVEN_STEPS: list[list[Ids]] = [
    [(1,), (4, 5, 6, 7, 8, 9), (4, 5)],
    [(1, 2), (4, 5, 6, 7, 8, 9, 10), (4, 5, 3)],
    [(1, 2, 3), (4, 5, 3, 11)],
]
Mismatch = Callable[[Callable[[], Iterable[tuple[Tensor, Tensor]]]], str | None]


class Choice(NamedTuple):
    layout: str
    stepwise: Stepwise
    footprint: Footprint
    hidden_size: int


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Switch TF32 off, since its rounding would look like a fault of the layout."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


@contextmanager
def _in_float32(network: Network) -> Iterator[None]:
    """Widen 16-bit weights, those of a block only while it runs."""
    blocks = network.model_parts.blocks
    inside = {id(weight) for block in blocks for weight in block.parameters()}

    def widen(weights: Iterable[Tensor], undo: ExitStack) -> None:
        for weight in weights:
            if weight.dtype in (torch.bfloat16, torch.float16):
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()

    with ExitStack() as whole, ExitStack() as running:
        widen((weight for weight in network.model.parameters() if id(weight) not in inside), whole)
        for block in blocks:
            whole.enter_context(block.register_forward_pre_hook(lambda b, _: widen(b.parameters(), running)))
            whole.enter_context(block.register_forward_hook(lambda *_: running.close()))
        yield


@torch.no_grad()
@_without_tf32()
def choose_layout(model: Any, precision: str, wanted: str | None) -> Choice:
    # In float32 a fault cannot hide among rounding errors, and rounding sends no token to another expert.
    exact = all(
        weight.dtype == torch.float32 or (weight.dtype.itemsize == 2 and not weight.is_meta)
        for weight in model.parameters()
        if weight.is_floating_point()
    ) and (precision == "float32" or not getattr(model, "is_quantized", False))
    precision = "float32" if exact else precision
    rows, fast = (
        Network(model, precision, layout, False, Stepwise.ANY_LENGTHS) for layout in ("rows", "tree")
    )
    if wanted not in (None, "rows", fast.layout.name):
        raise UsageError(f"This model's layout can be {fast.layout.name!r} or 'rows', not {wanted!r}.")
    routed = not exact and any("experts" in name for name, _ in model.named_modules())
    mismatch = partial(_mismatch, tolerance=2e-4 if exact else 5e-2, share=0.5 if routed else 1.0)
    with _in_float32(rows) if exact else nullcontext():
        return _choose(rows, fast, wanted, mismatch)


def _choose(rows: Network, fast: Network, wanted: str | None, mismatch: Mismatch) -> Choice:
    name, expected = type(rows.model).__name__, _branches(rows, None)
    hidden_size = expected.shape[-1]
    _check_usable(rows, mismatch)
    if wanted != "rows":
        cache = KVCache(2**30)  # the second probe reads stored keys and values
        obstacle = _known_obstacle(fast) or mismatch(
            lambda: [(_branches(fast, cache), expected) for _ in range(2)]
        )
        if not obstacle:
            if obstacle := mismatch(lambda: _decoded(fast, expected, cache)):
                log.warning("%s samples by a tree for each token, which is slower: %s.", name, obstacle)
            stepwise = Stepwise.NONE if obstacle else Stepwise.ANY_LENGTHS
            return Choice(fast.layout.name, stepwise, cache.footprint(), hidden_size)
        if wanted:
            raise UsageError(f"This model cannot use the layout {wanted!r}: {obstacle}.")
        log.warning("%s runs a row for each candidate, which is slower: %s.", name, obstacle)
    footprint = Footprint(2 * hidden_size * len(rows.model_parts.blocks))
    return Choice("rows", _steps_in_rows(rows, fast, mismatch), footprint, hidden_size)


def _steps_in_rows(rows: Network, fast: Any, mismatch: Mismatch) -> Stepwise:
    if rows.model_parts.encoder is not None or mismatch(lambda: _steps(rows, _STEPS)):
        return Stepwise.NONE
    # Padding would move these along the row, in ways that only long rows show.
    by_place = _known_obstacle(fast) or fast.layout.tuned_modules or rows.model_parts.short_length < math.inf
    pads = not by_place and not mismatch(lambda: _steps(rows, _UNEVEN_STEPS))
    return Stepwise.ANY_LENGTHS if pads else Stepwise.EQUAL_LENGTHS


def _check_usable(network: Network, mismatch: Mismatch) -> None:
    """Refuse a model whose logits rows cannot reproduce, or in which a token sees later ones."""
    name = type(network.model_parts.base).__name__
    first, second = (_line(network, (1, 2), (3, token, token)) for token in (4, 5))

    def logits(line: Line) -> Tensor:
        return network(Tree([line]), network.runner.logits)

    def own() -> Tensor:
        ids = [torch.tensor([part], device=network.runner.device) for part in first[:2] if part]
        inputs = dict(zip(("input_ids", "decoder_input_ids"), ids, strict=False))
        with network.runner.running(nullcontext, False, None):
            output = network.model(
                **inputs, attention_mask=torch.ones_like(ids[0]), use_cache=False, return_dict=True
            )
        return output.logits[0, first.first - len(first.tokens) :]

    if mismatch(lambda: [(logits(first), own())]):
        raise UsageError(f"{name} is not supported: its logits do not follow from its last hidden states.")
    if mismatch(lambda: [(logits(first)[:2], logits(second)[:2])]):
        raise UsageError(f"{name} is not a causal model as configured: each token sees the later ones.")


def _known_obstacle(fast: Any) -> str | None:
    model_parts = fast.model_parts
    mixers = fast.layout.mixers if model_parts.encoder is None else []
    known = _ATTENTION_LAYERS | (_MIXER_LAYERS if mixers else set())
    if others := set(getattr(model_parts.config, "layer_types", None) or ()) - known:
        return f"it has {min(others)} layers"
    mixed = {module for mixer in mixers for module in mixer.modules()}
    if any(isinstance(m, nn.Conv1d) and m not in mixed for s in model_parts.stacks for m in s.modules()):
        return "it has convolution or state-space layers"
    return next(
        (f"it uses {name}" for name in _ROW_SETTINGS if getattr(model_parts.config, name, None)), None
    )


def _mismatch(
    probe: Callable[[], Iterable[tuple[Tensor, Tensor]]], tolerance: float, share: float
) -> str | None:
    """Why the probe's pairs of results do not agree in this share of their rows, if they do not."""
    try:
        pairs = [[result.nan_to_num(0, 0, 0) for result in pair] for pair in probe()]
        errors = [(a - b).norm(dim=-1) / b.norm(dim=-1).clamp_min(1e-6) for a, b in pairs]
    except NotImplementedError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.debug("The probe failed.", exc_info=True)
        return f"it cannot run packed sequences ({type(error).__name__})"
    agree = all((error <= tolerance).sum() >= share * error.numel() for error in errors)
    return None if agree else "packed sequences change its results"


def _line(network: Network, context: Ids, candidate: Ids) -> Line:
    """A probe sequence, with its ids spread over the vocabulary and cut to fit the window."""
    size, window = network.model_parts.vocabulary_size, network.model_parts.window or 16
    context, candidate = (tuple((7 * token + 3) % size for token in part) for part in (context, candidate))
    return network.line(context[: max(window - 3, 1)], candidate)


def _hidden(network: Network, lines: list[Line], read: int, cache: KVCache | None) -> Tensor:
    tree = Tree([line._replace(first=len(line.tokens) - read) for line in lines])
    return network(tree, lambda hidden: hidden, cache)


def _branches(network: Network, cache: KVCache | None) -> Tensor:
    return _hidden(network, [_line(network, *pair) for pair in _BRANCHES], 2, cache)


def _decoded(network: Any, expected: Tensor, cache: KVCache) -> Iterator[tuple[Tensor, Tensor]]:
    """Decode the last two tokens of each branch, beside what one pass over the branches gave."""
    lines = [_line(network, *pair) for pair in _BRANCHES]
    whole = Tree([line._replace(first=len(line.tokens) - 2) for line in lines])
    chosen = [1, 1, 3]  # two rows share a prompt
    tree = Tree([Line(line.source, line.tokens[:-2], len(line.tokens) - 3) for line in (lines[1], lines[3])])
    network(tree, len, cache)
    sources = 0 if network.start is None else 16
    batch = DecodeBatch(network.layout, Capacity(4, 2, 2, 16, sources, PAGE))
    first, second = batch.add_prompts(tree, [0, 1], cache)
    rows = [Row(prompt, []) for prompt in (first, first, second)]
    batch.add_rows(rows)
    for step in range(2):
        for row, index in zip(rows, chosen, strict=True):
            row.tokens.append(lines[index].tokens[step - 2])
        yield network(batch, lambda hidden: hidden), expected[whole.rows[2 * np.array(chosen) + step]]


def _steps(network: Network, steps: list[list[Ids]]) -> Iterator[tuple[Tensor, Tensor]]:
    cache, padding = KVCache(2**30), network.model_parts.setting("pad_token_id")
    # RoBERTa gives the padding token no position, but its cache counts it.
    start = (padding,) if padding in range(network.model_parts.vocabulary_size) else ()
    for step in steps:
        lines = [network.line(start + _line(network, tokens, ()).tokens, ()) for tokens in step]
        yield _hidden(network, lines, 1, cache), _hidden(network, lines, 1, None)
        if cache.progress is None:
            raise NotImplementedError("it returns no cache")
