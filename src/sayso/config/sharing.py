"""The settings that may appear in what is made for sharing: reports, exports and trackers."""

import re
from pathlib import PureWindowsPath
from typing import Any

from sayso.config.objects import IMPORTABLE, OBJECT, WITHHELD, is_secret, object_name
from sayso.config.schema import known_keys
from sayso.envs.factory import built_in_factory

# The schema's free text. Its other keys hold numbers, fixed choices, or words that the model reads anyway.
_NAMES = ("env.id", "algorithm.name")
_PATHS = ("output", "model.name", "model.adapter", "data.path")
# An id, a hub name, module:callable or a few words. No URL or absolute path has this form.
_NAME = re.compile(r"\w[\w.-]*([ /:][\w.-]+)*")


def shareable(tree: dict[str, Any]) -> dict[str, Any]:
    """Recorded settings, with "<withheld>" for each value that is not known to be harmless."""
    env = tree.get("env")
    factory = built_in_factory(str(env.get("id"))) if isinstance(env, dict) else None
    options = set(factory.options) if factory else set()
    for private in ("path_kwargs", "output_kwargs"):
        options -= set(getattr(factory and factory.creator, private, ()))
    checked = {*_NAMES, *(f"env.kwargs.{name}" for name in options)}
    keys = set(known_keys())

    def share(key: str, value: Any) -> Any:
        if key in _PATHS and isinstance(value, str):
            return _path(value, is_hub_name=key == "model.name")
        if key in checked:
            return _option(value)
        is_section = key.endswith(".kwargs") or any(known.startswith(f"{key}.") for known in keys)
        if isinstance(value, dict) and is_section:
            return {name: share(f"{key}.{name}", each) for name, each in value.items()}
        return value if key in keys and not isinstance(value, dict) else _unknown(value)

    return {key: share(key, value) for key, value in tree.items()}


def _path(text: str, is_hub_name: bool) -> str:
    if "://" in text:
        return WITHHELD
    return text if is_hub_name and _NAME.fullmatch(text) else PureWindowsPath(text).name


def _option(value: Any) -> Any:
    """A value that sayso itself has checked: a number, or the name of a choice, a model or a function."""
    if isinstance(value, dict) and not is_secret(value):
        return {name: _option(each) for name, each in value.items()}
    if isinstance(value, list):
        return _whole([_option(each) for each in value])
    is_name = isinstance(value, str) and _NAME.fullmatch(value)
    return value if is_name or isinstance(value, int | float) else _unknown(value)


def _unknown(value: Any) -> Any:
    """A value of the user's own. It is harmless if it is only a name, or too short to be a secret."""
    if isinstance(value, list):
        return _whole([_unknown(each) for each in value])
    if isinstance(value, str) and (marked := OBJECT.fullmatch(value)):
        return value if IMPORTABLE.fullmatch(marked[1]) else f"<python {object_name(marked[1])}(...)>"
    is_short = isinstance(value, int | float) and float(f"{value:.3g}") == value
    return value if value is None or is_short or is_secret(value) or value == {} else WITHHELD


def _whole(values: list[Any]) -> Any:
    return WITHHELD if WITHHELD in values else values
