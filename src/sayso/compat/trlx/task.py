"""What a script gives `train`, apart from the config."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sayso.errors import UsageError


@dataclass(frozen=True)
class Task:
    """The data and callbacks of a run. None stands for an argument that was left out."""

    reward_fn: Callable[..., Any] | None
    metric_fn: Callable[..., Any] | None
    samples: Any
    rewards: Any
    prompts: Any
    eval_prompts: Any
    stop_sequences: list[str]


def as_list(name: str, given: Any) -> list[Any] | None:
    if given is None:
        return None
    if isinstance(given, str | dict) or not isinstance(given, Iterable):
        raise UsageError(f"{name} must be a list, not a {type(given).__name__}.")
    if not (items := list(given)):
        raise UsageError(f"{name} is empty.")
    return items


def checked_rewards(source: str, rewards: Any, per_token: bool = False) -> list[Any]:
    """Each reward as a float or, if `per_token` allows, a list of floats."""
    checked = []
    for index, given in enumerate(rewards):
        reward = given.tolist() if hasattr(given, "tolist") else given
        is_list = isinstance(reward, list | tuple)
        try:
            numbers = [float(each) for each in (reward if is_list else [reward])]
        except (TypeError, ValueError):
            numbers = [math.nan]
        if not all(map(math.isfinite, numbers)) or (len(numbers) != 1 and not per_token):
            raise UsageError(
                f"{source}: the reward of sample {index} is {reward!r:.60}, not a finite number."
            )
        checked.append(numbers if is_list and per_token else numbers[0])
    # A reward model's logits, [B, 1], are one score for each sample and not for its first token.
    if all(len(reward) == 1 for reward in checked if isinstance(reward, list)):
        return [reward[0] if isinstance(reward, list) else reward for reward in checked]
    return checked
