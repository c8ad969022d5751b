"""Episodes and decisions as JSON, for episodes.jsonl and for checkpoints. docs/runs.md gives the formats."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from sayso.model.packing.tree import common_length
from sayso.types import Decision, Episode, Step

Json = dict[str, Any]


def episode_line(episode: Episode, update: int) -> Json:
    """An episode as a line of episodes.jsonl."""
    goal = episode.steps[0].view.goal
    line = {
        "update": update,
        "seed": episode.seed,
        "group": episode.group,
        "goal": goal,
        "return": episode.total_reward,
        "success": episode.succeeded,
        "stop": episode.stop,
        "steps": [_step_line(step, goal) for step in episode.steps],
    }
    if not episode.has_success:
        line["has_success"] = False
    if episode.stop == "time_limit" and episode.final_view is not None:
        line["final_observation"] = episode.final_view.observation  # offline learning bootstraps from it
    return line


def _step_line(step: Step, goal: str | None) -> Json:
    decision = step.decision
    line: Json = {
        "observation": step.view.observation,
        "prompt": decision.prompt,
        "action": decision.action,
        "reward": step.reward,
        "value": round(decision.values[0], 5) if decision.values else None,
    }
    if decision.choice is None:
        line["tokens"] = decision.tokens
        line["logprobs"] = [round(logprob, 5) for logprob in decision.logprobs]
        line["finished"] = decision.finished
    else:
        line["candidates"] = step.view.actions
        line["probabilities"] = [round(math.exp(logprob), 5) for logprob in decision.distribution]
    if step.view.goal != goal:
        line["goal"] = step.view.goal
    if decision.continues:
        line["continues"] = True
    if decision.version is not None:
        line["policy_version"] = decision.version
    if step.snapshot is not None:
        line["snapshot"] = step.snapshot
    return line


def decision_to_json(decision: Decision, previous: Decision | None = None) -> Json:
    """A decision's fields. Its prompt and context leave out the start that they share with `previous`.

    Otherwise a history that only grows would be stored again for each of its steps.
    """
    fields = dict(vars(decision))
    if previous is not None:
        fields["shared"] = {}
        for name in ("prompt", "context"):
            length = common_length(fields[name], getattr(previous, name))
            fields["shared"][name], fields[name] = length, fields[name][length:]
    return fields


def decisions_from_json(stored: Iterable[Json]) -> Iterator[Decision]:
    """Read back consecutive results of `decision_to_json`."""
    previous = None
    for each in stored:
        fields = {name: _as_tuples(value) for name, value in each.items()}
        for name, length in fields.pop("shared", {}).items():
            fields[name] = getattr(previous, name)[:length] + fields[name]
        yield (previous := Decision(**fields))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
