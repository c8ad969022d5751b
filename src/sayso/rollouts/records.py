"""Episodes and decisions as JSON, for episodes.jsonl and for checkpoints. docs/runs.md gives the formats."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from sayso.envs.contract import View, brief, mend
from sayso.model.packing.tree import common_length
from sayso.types import Decision, Episode, Step

Json = dict[str, Any]


def episode_line(episode: Episode, update: int) -> Json:
    """An episode as a line of episodes.jsonl."""
    first, last = episode.steps[0].view, episode.final_view or View("")
    line = {
        "update": update,
        "seed": episode.seed,
        "group": episode.group,
        "goal": first.goal,
        "return": episode.total_reward,
        "success": episode.succeeded,
        "stop": episode.stop,
        "steps": [_step_line(step, first) for step in episode.steps],
    }
    if not episode.has_success:
        line["has_success"] = False
    if last.observation or (episode.final_view and episode.stop == "time_limit"):
        line["final_observation"] = last.observation  # offline learning bootstraps from it
    if episode.final_snapshot is not None:
        line["final_snapshot"] = episode.final_snapshot
    given = [view.info["columns"] for view in (first, last) if isinstance(view.info.get("columns"), dict)]
    columns = {mend(str(name)): brief(cell) for each in given for name, cell in each.items()}
    return line | _filled(final_messages=last.messages, tools=first.tools, columns=columns)


def _step_line(step: Step, first: View) -> Json:
    decision, view = step.decision, step.view
    line: Json = {
        "observation": view.observation,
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
        line["candidates"] = view.actions
        line["probabilities"] = [round(math.exp(logprob), 5) for logprob in decision.distribution]
    if view.goal != first.goal:
        line["goal"] = view.goal
    if view.tools != first.tools:
        line["tools"] = view.tools
    if view.messages is not None:
        line["messages"] = view.messages
    if step.snapshot is not None:
        line["snapshot"] = step.snapshot
    if decision.version is not None:
        line["policy_version"] = decision.version
    return line | _filled(
        continues=decision.continues,
        pieces=step.pieces,
        message=decision.message,
        broken_calls=decision.broken_calls,
        rewards=_named(step, "reward/"),
        metrics=_named(step, "env/"),
    )


def _filled(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _named(step: Step, prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): each for name, each in step.metrics.items() if name.startswith(prefix)}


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
