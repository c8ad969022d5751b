"""Stands in for gym, in scripts that Lamorel's launcher runs. It makes BabyAI's levels and nothing else."""

from typing import Any

import gymnasium

from sayso.errors import UsageError


def __getattr__(name: str) -> Any:
    """`Env`, `spaces` and the like, for code that takes gym where it finds one and else Gymnasium."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(gymnasium, name)


def make(id: str, **kwargs: Any) -> Any:
    """`babyai_text` replaces this with a function that knows its levels."""
    raise UsageError(
        f"Cannot make {id!r}. For a BabyAI level, import babyai_text first; for others, install gym."
    )
