"""GLAM imports this class, and never builds it."""

from typing import Any

from sayso.errors import UsageError


class ExtraInfoCollector:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError("sayso's stand-in for babyai has no auxiliary losses. Install babyai to use them.")
