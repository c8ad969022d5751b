"""A whole batch as JSON, for those that were played ahead of a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any

from sayso.envs.contract import View
from sayso.rollouts.records import Json, decision_to_json, decisions_from_json
from sayso.types import Batch, Decision, Episode, Step


def batch_to_json(batch: Batch) -> Json:
    """Each step stands once. In a view's `info`, arrays become lists and other objects null."""
    steps = {id(step): step for part in vars(batch).values() for episode in part for step in episode.steps}
    numbers = {key: number for number, key in enumerate(steps)}
    decisions = [step.decision for step in steps.values()]

    def stored(episode: Episode) -> Json:
        final_view = episode.final_view and _view_fields(episode.final_view)
        return vars(episode) | {
            "steps": [numbers[id(step)] for step in episode.steps],
            "final_view": final_view,
        }

    content = {
        "parts": {name: list(map(stored, part)) for name, part in vars(batch).items()},
        "steps": [
            vars(step) | {"view": _view_fields(step.view), "decision": None} for step in steps.values()
        ],
        "decisions": list(map(decision_to_json, decisions, [None, *decisions])),
    }
    return json.loads(json.dumps(content, default=_plain, skipkeys=True))


def batch_from_json(content: Json) -> Batch:
    """Read back what `batch_to_json` gave."""

    def step(stored: Json, decision: Decision) -> Step:
        fields: Json = {name: tuple(stored[name]) for name in ("token_rewards", "pieces")}
        fields |= {"view": _view(stored["view"]), "decision": decision}
        return Step(**stored | fields)

    steps = list(map(step, content["steps"], decisions_from_json(content["decisions"])))

    def episode(stored: Json) -> Episode:
        fields: Json = {"steps": tuple(steps[n] for n in stored["steps"])}
        fields["final_view"] = stored["final_view"] and _view(stored["final_view"])
        return Episode(**stored | fields)

    return Batch(**{name: list(map(episode, part)) for name, part in content["parts"].items()})


def _view_fields(view: View) -> Json:
    return vars(view) | {"info": {key: _storable(value) for key, value in view.info.items()}}


def _storable(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=_plain, skipkeys=True))
    except (TypeError, ValueError, RecursionError):  # it holds itself, for example
        return None


def _view(fields: Json) -> View:
    tupled: Json = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return View(**tupled)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else None
