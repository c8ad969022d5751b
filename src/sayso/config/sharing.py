"""The settings that may appear in what is made for sharing: reports, exports and trackers."""

import re
from pathlib import PureWindowsPath
from typing import Any

from sayso.config.loading import PATHS
from sayso.config.objects import IMPORTABLE, OBJECT, WITHHELD, is_secret, object_name
from sayso.config.schema import known_keys
from sayso.envs.factory import built_in_factory

# The schema's free text. Its other keys hold numbers, fixed choices, or words that the model reads anyway.
_NAMES = ("env.id", "algorithm.name", "data.columns")
# An id, a hub name, module:callable or a few words. No URL or absolute path has this form.
_NAME = re.compile(r"\w[\w.-]*([ /:][\w.-]+)*")
# A word in a key's name which says that its number is private.
_PRIVATE = re.compile(r"(?i)(key|token|secret|pass(word)?|code|pin|otp|auth|id|account|user|phone)(_|$)")


def shareable(tree: dict[str, Any]) -> dict[str, Any]:
    """Recorded settings, with "<withheld>" for each value that is not known to be harmless."""
    env = tree.get("env")
    factory = built_in_factory(str(env.get("id"))) if isinstance(env, dict) else None
    options = set(factory.options) if factory else set()
    files = set(getattr(factory and factory.creator, "path_kwargs", ()))
    options -= {*files, *getattr(factory and factory.creator, "output_kwargs", ())}
    checked = {*_NAMES, *(f"env.kwargs.{name}" for name in options)}
    paths = {"output", *PATHS, *(f"env.kwargs.{name}" for name in files)}
    keys = set(known_keys())

    def share(key: str, value: Any) -> Any:
        if key in paths and isinstance(value, str):
            return _path(value, may_be_name=key != "output")
        if key == "prompt.chat_kwargs":
            return value
        if key in checked:
            return _option(key, value)
        is_section = key.endswith(".kwargs") or any(known.startswith(f"{key}.") for known in keys)
        if isinstance(value, dict) and is_section:
            return {name: share(f"{key}.{name}", each) for name, each in value.items()}
        return value if key in keys and not isinstance(value, dict) else _unknown(key, value)

    return {key: share(key, value) for key, value in tree.items()}


def _path(text: str, may_be_name: bool) -> str:
    """The name of a model or a data set, or else the last part of a path. A local one is stored in full."""
    if "://" in text:
        return WITHHELD
    return text if may_be_name and _NAME.fullmatch(text.replace("@", ":")) else PureWindowsPath(text).name


def _option(key: str, value: Any) -> Any:
    """A value that sayso itself has checked: a number, or the name of a choice, a model or a function."""
    if isinstance(value, dict) and not is_secret(value):
        return {name: _option(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return _whole([_option(key, each) for each in value])
    is_name = isinstance(value, str) and _NAME.fullmatch(value)
    return value if is_name or isinstance(value, int | float) else _unknown(key, value)


def _unknown(key: str, value: Any) -> Any:
    """A value of the user's own. It is harmless if it is only a name, or a number such as a size."""
    if isinstance(value, list):
        return _whole([_unknown(key, each) for each in value])
    if isinstance(value, str) and (marked := OBJECT.fullmatch(value)):
        return value if IMPORTABLE.fullmatch(marked[1]) else f"<python {object_name(marked[1])}(...)>"
    if isinstance(value, int | float):
        is_round = float(f"{value:.3g}") == value or (type(value) is int and value.bit_count() == 1)
        return value if is_round or (abs(value) < 100_000 and not _PRIVATE.search(key)) else WITHHELD
    return value if value is None or is_secret(value) or value == {} else WITHHELD


def _whole(values: list[Any]) -> Any:
    return WITHHELD if WITHHELD in values else values
