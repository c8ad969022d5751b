"""Choosing a model's layout: a fast one is used only if a probe gives the numbers of plain rows."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.model_parts import ModelParts
from sayso.model.packing.network import Network
from sayso.model.packing.tree import Line, Tree
from sayso.model.types import Ids

log = logging.getLogger("sayso")

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# These act on the place in the row, but only in rows longer than the probe.
_ROW_SETTINGS = (
    "attn_temperature_tuning",
    "expert_capacity",
    "moe_eval_capacity_token_fraction",
    "index_topk",
)
_BRANCHES = [
    ((1, 2, 3, 4, 5), (6, 7)),
    ((1, 2, 3, 4, 5), (8, 9, 10)),
    ((1, 2, 11), (12,)),
    ((13, 14, 16, 17, 18, 19, 20), (15, 2)),
]
_STEPS: list[list[tuple[int, ...]]] = [
    [(1, 2, 3), (4, 5, 6)],
    [(1, 2, 3, 7), (4, 5, 6, 8), (4, 5, 6, 9)],
    [(4, 5, 6, 9, 10)],
]


class Choice(NamedTuple):
    layout: str
    stepwise: bool  # whether rows can be sampled with the model's own cache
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


@torch.no_grad()
@_without_tf32()
def choose_layout(model: Any, precision: str, wanted: str | None) -> Choice:
    # float32 weights are probed in float32, where a fault cannot hide among rounding errors.
    exact = all(p.dtype == torch.float32 for p in model.parameters() if p.is_floating_point())
    precision, tolerance = ("float32", 2e-4) if exact else (precision, 5e-2)
    rows, fast = Network(model, precision, "rows", False, True), Network(model, precision, "tree", False)
    if wanted not in (None, "rows", fast.layout.name):
        raise UsageError(f"This model's layout can be {fast.layout.name!r} or 'rows', not {wanted!r}.")
    expected = _branches(rows, None)
    _check_usable(rows, tolerance)
    if wanted != "rows":
        cache = KVCache(2**30)  # the second probe reads stored keys and values
        obstacle = _known_obstacle(rows.model_parts) or _mismatch(
            lambda: [(_branches(fast, cache), expected) for _ in range(2)], tolerance
        )
        if not obstacle:
            return Choice(fast.layout.name, False, expected.shape[-1])
        if wanted:
            raise UsageError(f"This model cannot use the layout {wanted!r}: {obstacle}.")
        log.warning("%s runs a row for each candidate, which is slower: %s.", type(model).__name__, obstacle)
    stepwise = rows.model_parts.encoder is None and not _mismatch(lambda: _steps(rows), tolerance)
    return Choice("rows", stepwise, expected.shape[-1])


def _check_usable(network: Network, tolerance: float) -> None:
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

    if _mismatch(lambda: [(logits(first), own())], tolerance):
        raise UsageError(f"{name} is not supported: its logits do not follow from its last hidden states.")
    if _mismatch(lambda: [(logits(first)[:2], logits(second)[:2])], tolerance):
        raise UsageError(f"{name} is not a causal model as configured: each token sees the later ones.")


def _known_obstacle(model_parts: ModelParts) -> str | None:
    others = set(getattr(model_parts.config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if others:
        return f"it has {min(others)} layers"
    if any(isinstance(module, nn.Conv1d) for stack in model_parts.stacks for module in stack.modules()):
        return "it has convolution or state-space layers"
    return next(
        (f"it uses {name}" for name in _ROW_SETTINGS if getattr(model_parts.config, name, None)), None
    )


def _mismatch(probe: Callable[[], Iterable[tuple[Tensor, Tensor]]], tolerance: float) -> str | None:
    """Why the probe's pairs of results do not agree, if they do not."""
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
    return "packed sequences change its results" if any(error.max() > tolerance for error in errors) else None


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


def _steps(network: Network) -> Iterator[tuple[Tensor, Tensor]]:
    cache, padding = KVCache(2**30), network.model_parts.setting("pad_token_id")
    # RoBERTa gives the padding token no position, but its cache counts it.
    start = (padding,) if padding in range(network.model_parts.vocabulary_size) else ()
    for step in _STEPS:
        lines = [network.line(start + _line(network, tokens, ()).tokens, ()) for tokens in step]
        yield _hidden(network, lines, 1, cache), _hidden(network, lines, 1, None)
        if cache.progress is None:
            raise NotImplementedError("it returns no cache")
