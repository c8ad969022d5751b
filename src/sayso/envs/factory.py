"""From an `env.id` and its `env.kwargs` to an environment."""

import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from sayso.envs.babyai.guards import check_sizes
from sayso.envs.babyai.text import TEXT_OPTIONS, BabyAIText, needs_text
from sayso.envs.contract import TextEnv, show
from sayso.errors import UsageError, blame, suggest
from sayso.importing import find_callable


def make(id: str, kwargs: Mapping[str, Any] | None = None) -> gym.Env:
    """Build the text environment that a Gymnasium id, `module:Id-v0` or `module:callable` names."""
    env = find_factory(id, kwargs).build()
    return env if isinstance(env, gym.Env) else _Adapter(env)


@dataclass(frozen=True)
class Factory:
    """Builds environments, also in a process where their id was never registered."""

    id: str
    source: EnvSpec | Callable[..., Any]
    kwargs: Mapping[str, Any]

    def build(self) -> Any:
        wording = {key: value for key, value in self.kwargs.items() if self._is_level and key in TEXT_OPTIONS}
        rest = {key: value for key, value in self.kwargs.items() if key not in wording}
        with blame(self.id):
            if self._is_level:
                check_sizes(rest)
            env = self._construct(rest)
            require_methods(env)
            return BabyAIText(env, **wording) if needs_text(env) else env

    @property
    def _is_level(self) -> bool:
        return isinstance(self.source, EnvSpec) and self.source.id.startswith(("BabyAI-", "MiniGrid-"))

    def _construct(self, kwargs: dict[str, Any]) -> Any:
        try:
            if not isinstance(self.source, EnvSpec):
                return self.source(**kwargs)
            # Gymnasium's own checks ask for spaces, which a text environment can do without.
            spec = dataclasses.replace(self.source, order_enforce=False, disable_env_checker=True)
            return gym.make(spec, **kwargs)
        except TypeError as error:
            unknown = re.search(r"unexpected keyword argument '(.*?)'", str(error))
            if unknown and unknown[1] in kwargs:
                raise UsageError(self._no_such_option(unknown[1])) from error
            # Gymnasium raises the error again with all the kwargs, and those can hold a whole data set.
            raise (error.__cause__ or error) from None

    def _no_such_option(self, key: str) -> str:
        creator: Any = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        known = _keywords(load_env_creator(creator) if isinstance(creator, str) else creator)
        known = [*dict.fromkeys([*TEXT_OPTIONS, *known])] if self._is_level else known
        hint = suggest(key, known) or f" Its options: {', '.join(known) or 'none'}."
        return f"env.kwargs has {key!r}, which this environment does not take.{hint}"


def find_factory(id: str, kwargs: Mapping[str, Any] | None) -> Factory:
    module, _, name = id.rpartition(":")
    if module and all(part.isidentifier() for part in name.split(".")):
        return Factory(id, find_callable(id, "env.id"), dict(kwargs or {}))
    if module:
        _import_registrations(module)
    if name not in gym.registry:
        hint = suggest(name, gym.registry) or " Give a Gymnasium id, module:Id-v0 or module:callable."
        raise UsageError(f"env.id: there is no environment {name!r}.{hint}")
    return Factory(id, gym.registry[name], dict(kwargs or {}))


def require_methods(env: Any) -> None:
    if isinstance(env, type):
        raise UsageError(f"an environment is needed, not its class. Call it: {env.__name__}().")
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise UsageError(f"{show(env)} is no environment: it has no {method} method.")


def optional_method(env: Any, name: str) -> Callable[..., Any] | None:
    """A method of the environment, or of one that it wraps."""
    while not hasattr(env, name) and isinstance(env, gym.Wrapper | _Adapter):
        env = env.env
    method = getattr(env, name, None)
    return method if callable(method) else None


def _import_registrations(module: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with blame(f"env.id: importing {module!r}"):
        importlib.import_module(module)


def _keywords(creator: Any) -> list[str]:
    """The keywords that a function takes, or a class and the bases that it hands **kwargs to."""
    functions = [creator]
    if isinstance(creator, type):
        functions = [vars(base)["__init__"] for base in creator.__mro__[:-1] if "__init__" in vars(base)]
    names: list[str] = []
    for function in functions:
        found = inspect.getfullargspec(function)
        names += [name for name in found.args + found.kwonlyargs if name not in ("self", *names)]
        if not found.varkw:
            break
    return names


class _Adapter(TextEnv):
    """A Gymnasium environment around any object with `reset` and `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)

    def step(self, action: str) -> Any:
        return self.env.step(action)

    def close(self) -> None:
        if close := optional_method(self.env, "close"):
            close()
