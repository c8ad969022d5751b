"""The names of algorithms and policies. What a name stands for is imported when it is asked for."""

import importlib
import inspect
import pkgutil
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from sayso.config.objects import revived
from sayso.config.schema import AlgorithmConfig
from sayso.errors import UsageError, blame, suggest
from sayso.importing import find_callable

if TYPE_CHECKING:
    from sayso.algorithms.base import Algorithm
    from sayso.policies.base import Policy

# Each is the function NAME in algorithms/NAME.py.
ALGORITHMS = (
    *("ppo", "grpo", "rloo", "gigpo", "gspo", "dapo", "dr_grpo", "cispo"),
    *("rft", "sft", "ilql", "dpo", "reward_model", "self_imitation", "graph_imitation", "drrn"),
)
POLICIES = {
    "language": "sayso.policies.language:LanguagePolicy",
    "action_head": "sayso.policies.baselines:ActionHeadPolicy",
    "random": "sayso.policies.baselines:RandomPolicy",
    "bot": "sayso.policies.baselines:Bot",
    "symbolic": "sayso.policies.symbolic:SymbolicPolicy",
    "drrn": "sayso.algorithms.drrn:DrrnPolicy",
}


def find_algorithm(settings: AlgorithmConfig) -> "Algorithm":
    """Call the built-in or the user's factory that `algorithm.name` names, with `algorithm.kwargs`."""
    name = settings.name
    if name in ALGORITHMS:
        factory = getattr(importlib.import_module(f"sayso.algorithms.{name}"), name)
    elif ":" in name:
        factory = find_callable(name, "algorithm.name")
    else:
        raise UsageError(
            f"algorithm.name: unknown algorithm {name!r}.{suggest(name, ALGORITHMS)} "
            f"Choose {', '.join(ALGORITHMS)} or module:callable."
        )
    kwargs = revived(settings.kwargs, "algorithm.kwargs")
    _check_kwargs(name, inspect.signature(factory), kwargs)
    with blame(f"algorithm.name: {name}"):
        algorithm = factory(**kwargs)

    from sayso.algorithms.base import Algorithm

    if not isinstance(algorithm, Algorithm):
        raise UsageError(
            f"algorithm.name: {name} must return a sayso.Algorithm, not {type(algorithm).__name__}"
        )
    return algorithm


def stored_algorithm(settings: AlgorithmConfig, tensor_names: Collection[str]) -> "Algorithm":
    """An algorithm that builds a stored run's policy. It imports no code that the run names."""
    if settings.name in ALGORITHMS:
        numbers = {key: value for key, value in settings.kwargs.items() if isinstance(value, int | float)}
        return find_algorithm(AlgorithmConfig(name=settings.name, kwargs=numbers))
    critic = any(name.startswith("heads.value.") for name in tensor_names)
    return replace(find_algorithm(AlgorithmConfig()), critic=critic)


def find_policy(kind: str, algorithm: "Algorithm | None" = None) -> "type[Policy]":
    """The class of a `policy.kind`. An algorithm may bring its own for a language model."""
    if algorithm is not None and algorithm.policy is not None and kind == "language":
        return algorithm.policy
    return pkgutil.resolve_name(POLICIES[kind])


def _check_kwargs(name: str, signature: inspect.Signature, kwargs: dict[str, Any]) -> None:
    parameters = signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for key, value in kwargs.items():
        if key not in parameters and not takes_any:
            hint = suggest(key, parameters) or f" It takes: {', '.join(parameters) or 'none'}."
            raise UsageError(f"algorithm.kwargs has {key!r}, which {name} does not take.{hint}")
        if name in ALGORITHMS and parameters[key].annotation is not signature.empty:
            try:
                rules = ConfigDict(strict=True, allow_inf_nan=False)
                TypeAdapter(parameters[key].annotation, config=rules).validate_python(value)
            except ValidationError as error:
                raise UsageError(f"algorithm.kwargs.{key}={value!r}: {error.errors()[0]['msg']}") from None
