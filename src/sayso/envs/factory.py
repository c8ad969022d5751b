"""From an `env.id` and its `env.kwargs` to an environment."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from minigrid.minigrid_env import MiniGridEnv

from sayso.envs.babyai.guards import check_sizes
from sayso.envs.babyai.text import TEXT_OPTIONS, BabyAIText, needs_text
from sayso.envs.contract import TextEnv
from sayso.envs.waiting import is_async, result_of
from sayso.errors import UsageError, blame, suggest
from sayso.importing import find_callable, import_module, is_user_code

_BUILT_IN = ("sayso.envs.", "minigrid.envs")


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

    @property
    def creator(self) -> Any:
        """The class or function that makes the environment. A family declares its defaults on it."""
        creator = self.source.entry_point if isinstance(self.source, EnvSpec) else self.source
        with blame(self.id):
            return load_env_creator(creator) if isinstance(creator, str) else creator

    @property
    def options(self) -> list[str]:
        """The keys of `env.kwargs` that the environment is known to take."""
        return [*dict.fromkeys([*self._text_options, *_keywords(self.creator)])]

    @property
    def success_means(self) -> str | None:
        """What a built-in environment counts as success, in the words of a report."""
        return getattr(BabyAIText if self._is_level else self.creator, "success_means", None)

    def build(self) -> Any:
        wording = {key: self.kwargs[key] for key in self._text_options if key in self.kwargs}
        rest = {key: value for key, value in self.kwargs.items() if key not in wording}
        is_level = self._is_level
        with blame(self.id):
            if is_level:
                check_sizes(rest)
            env = self._construct(rest)
            require_methods(env)
            _wait_below_wrappers(env)
            return BabyAIText(env, **wording) if needs_text(env) else env

    @property
    def _is_level(self) -> bool:
        return isinstance(self.creator, type) and issubclass(self.creator, MiniGridEnv)

    @property
    def _text_options(self) -> list[str]:
        """The options of the wrapper that turns a minigrid level into text, less those of a user's level."""
        if not self._is_level:
            return []
        taken = _keywords(self.creator) if is_user_code(self.creator) else []
        return [key for key in TEXT_OPTIONS if key not in taken]

    def _construct(self, kwargs: dict[str, Any]) -> Any:
        try:
            if not isinstance(self.source, EnvSpec):
                return self.source(**kwargs)
            # Gymnasium's own checks ask for spaces, which a text environment can do without.
            spec = dataclasses.replace(self.source, order_enforce=False, disable_env_checker=True)
            return gym.make(spec, **kwargs)
        except TypeError as error:
            # Only the call can tell, since a constructor may hand its **kwargs on to anything.
            for key in kwargs:
                if f"unexpected keyword argument {key!r}" in str(error):
                    hint = suggest(key, self.options) or f" Its options: {', '.join(self.options) or 'none'}."
                    raise UsageError(
                        f"env.kwargs has {key!r}, which this environment does not take.{hint}"
                    ) from None
            # Gymnasium raises the error again with all the kwargs, which may hold secrets or a data set.
            raise (error.__cause__ or error) from None


def find_factory(id: str, kwargs: Mapping[str, Any] | None = None) -> Factory:
    """Import what `id` names, and give the factory of its environments."""
    if names_callable(id):
        return Factory(id, find_callable(id, "env.id"), dict(kwargs or {}))
    module, _, name = id.rpartition(":")
    if module:
        import_module(module, "env.id")
    if name not in gym.registry:
        hint = suggest(name, gym.registry) or " Give a Gymnasium id, module:Id-v0 or module:callable."
        raise UsageError(f"env.id: there is no environment {name!r}.{hint}")
    return Factory(id, gym.registry[name], dict(kwargs or {}))


def built_in_factory(id: str) -> Factory | None:
    """The factory of an environment that comes with sayso, or None. This imports no code of the user's."""
    spec = gym.registry.get(id)
    return Factory(id, spec, {}) if spec and str(spec.entry_point).startswith(_BUILT_IN) else None


def names_callable(id: str) -> bool:
    """Whether `id` is `module:callable`, and not `Id-v0` or `module:Id-v0`."""
    module, _, name = id.rpartition(":")
    return bool(module) and all(part.isidentifier() for part in name.split("."))


def require_methods(env: Any) -> None:
    if isinstance(env, type):
        raise UsageError(f"an environment is needed, not its class. Call it: {env.__name__}().")
    for method in ("reset", "step"):
        if not callable(getattr(env, method, None)):
            raise UsageError(f"a {type(env).__name__} is no environment: it has no {method} method.")


def optional_method(env: Any, name: str) -> Callable[..., Any] | None:
    """A method of the environment, or of one that it wraps."""
    method = next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)
    return method if callable(method) else None


def has_async_step(env: Any) -> bool:
    """Whether the environment's `step` is async, or that of one which it wraps."""
    return any(is_async(inspect.unwrap(layer.step)) for layer in _layers(env))


def _layers(env: Any) -> list[Any]:
    """The environment and those that it wraps, from the outside in."""
    return [env, *_layers(env.env)] if isinstance(env, gym.Wrapper | _Adapter) else [env]


def _wait_below_wrappers(env: Any) -> None:
    """Give plain wrappers, such as Gymnasium's time limit, the results of the async methods below them."""

    def waited(method: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(method)(lambda *args, **kwargs: result_of(method(*args, **kwargs)))

    for name in ("reset", "step"):
        outermost = next((layer for layer in _layers(env) if is_async(getattr(layer, name))), env)
        if outermost is not env:
            setattr(outermost, name, waited(getattr(outermost, name)))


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
