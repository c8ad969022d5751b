"""Taking the fast layout only where it gives the same hidden states as rows."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model.anatomy import Anatomy
from sayso.model.cache import Cache
from sayso.model.network import Network
from sayso.model.tree import Line, Tree

log = logging.getLogger("sayso")

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
# These act on the place in the row, but only in rows longer than the probe.
_ROW_SETTINGS = (
    "attn_temperature_tuning",
    "expert_capacity",
    "moe_eval_capacity_token_fraction",
    "index_topk",
)
_PROBE = [
    ((1, 2, 3, 4, 5), (6, 7)),
    ((1, 2, 3, 4, 5), (8, 9, 10)),
    ((1, 2, 11), (12,)),
    ((13, 14, 16, 17, 18, 19, 20), (15, 2)),
]


@torch.no_grad()
def choose_layout(model: Any, precision: str, wanted: str | None) -> tuple[str, int]:
    """The layout, and the size of the hidden states that the probe saw."""
    # float32 weights are probed in float32, where a fault cannot hide among rounding errors.
    exact = all(p.dtype == torch.float32 for p in model.parameters() if p.is_floating_point())
    rows, fast = (Network(model, "float32" if exact else precision, name, False) for name in ("rows", "tree"))
    if wanted not in (None, "rows", fast.layout.name):
        raise UsageError(f"This model's layout can be {fast.layout.name!r} or 'rows', not {wanted!r}.")
    expected = _probe(rows, None)
    if wanted == "rows":
        return "rows", expected.shape[-1]
    obstacle = _known_obstacle(rows.anatomy) or _mismatch(fast, expected, 2e-4 if exact else 5e-2)
    if obstacle and wanted:
        raise UsageError(f"This model cannot use the layout {wanted!r}: {obstacle}.")
    if obstacle:
        log.warning("%s runs a row for each candidate, which is slower: %s.", type(model).__name__, obstacle)
    return "rows" if obstacle else fast.layout.name, expected.shape[-1]


def _known_obstacle(anatomy: Anatomy) -> str | None:
    others = set(getattr(anatomy.config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if others:
        return f"it has {min(others)} layers"
    if any(isinstance(module, nn.Conv1d) for stack in anatomy.stacks for module in stack.modules()):
        return "it has convolution or state-space layers"
    return next((f"it uses {name}" for name in _ROW_SETTINGS if getattr(anatomy.config, name, None)), None)


def _mismatch(network: Network, expected: Tensor, tolerance: float) -> str | None:
    cache = Cache(2**30)
    try:
        results = [_probe(network, cache) for _ in range(2)]  # the second time from stored keys and values
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        return f"it cannot run packed sequences ({type(error).__name__})"
    errors = ((result - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-6) for result in results)
    return (
        None if all(error.max() <= tolerance for error in errors) else "packed sequences change its results"
    )


def _probe(network: Network, cache: Cache | None) -> Tensor:
    size = network.anatomy.vocabulary_size
    window = network.anatomy.window or 16
    lines = []
    for pair in _PROBE:
        context, candidate = (
            tuple((7 * token + 3) % size for token in part[: window // 2 - 1]) for part in pair
        )
        line = network.line(context, candidate)
        lines.append(Line(line.source, line.tokens, len(line.tokens) - 2))
    return network(Tree(lines), lambda hidden: hidden, cache)
