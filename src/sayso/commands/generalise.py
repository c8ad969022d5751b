"""GLAM's generalisation tests: one agent, on levels, words and prompts that it was not trained on."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sayso.commands import on_workers
from sayso.commands.checks import check_playing
from sayso.commands.evaluate import MOST_EPISODES, Request, measure_policy
from sayso.config.loading import Override, replaced, with_env_defaults
from sayso.config.schema import Config, template_of
from sayso.envs.factory import built_in_factory
from sayso.errors import UsageError, one_of, whole_number
from sayso.runs.source import ModelSource, find_source

_PLAIN = ": {goal}\n{history}Observation: {observation}\nAction: "
_REWORDED = {
    "glam": {"would-like": "glam-would-like", "have-to": "glam-have-to", "french": "glam-fr"},
    "plain": {
        "would-like": "I would like the agent to" + _PLAIN,
        "have-to": "You have to" + _PLAIN,
        "french": "But" + _PLAIN,
    },
}
# The other options of a run's environment belong to its own level.
_KEPT_OPTIONS = ("wording", "actions")


@dataclass(frozen=True)
class Change:
    """How one test differs from training."""

    level: str = "MixedTrainLocal"
    options: dict[str, str] = field(default_factory=dict)
    reworded: bool = False
    paper: float | None = None  # the success of GLAM's Flan-T5 large, read from the paper's figure


TESTS = {
    "no-change": Change(paper=0.89),
    "unseen-combinations": Change("MixedTestLocal"),
    "unseen-nouns": Change(options={"words": "unseen-nouns"}, paper=0.87),
    "unseen-adjectives": Change(options={"words": "unseen-adjectives"}),
    "invented-nouns": Change(options={"words": "invented-nouns"}),
    "invented-adjectives": Change(options={"words": "invented-adjectives"}),
    "invented-words": Change(options={"words": "invented"}, paper=0.77),
    "would-like": Change(reworded=True),
    "have-to": Change(reworded=True),
    "composition": Change("PickUpSeqPickUpLocal", paper=0.12),
    "synonyms": Change(options={"actions": "synonyms"}, paper=0.12),
    "second-synonyms": Change(options={"actions": "second-synonyms"}),
    "english": Change("GoToLocal"),
    "french": Change("GoToFrench", reworded=True, paper=0.01),
}


def measure(
    source: str,
    overrides: Sequence[Override],
    names: Sequence[str],
    episodes: int,
    greedy: bool,
    checkpoint: str,
) -> dict[str, Any]:
    """For each test, what `sayso.evaluate` gives. The model is loaded once."""
    whole_number("episodes", episodes, least=1, most=MOST_EPISODES)
    found = find_source(source, overrides, checkpoint, plays=True)
    tests = plan(found.config, names)
    job = functools.partial(_play_as_worker, source=found, tests=tests, episodes=episodes, greedy=greedy)
    return on_workers(job, found.config)


def plan(config: Config, names: Sequence[str]) -> dict[str, Config]:
    """The checked settings of each named test, or of all that the run's prompt allows."""
    rewordings = _rewordings(template_of(config))
    needs = f"prompt.template={' or '.join(_REWORDED)}, or a template that starts with {{goal}}"
    planned = {}
    for name in names or TESTS:
        change = TESTS[one_of("--test", name, tuple(TESTS))]
        if not change.reworded or rewordings:
            planned[name] = _changed(config, change, rewordings.get(name, template_of(config)))
            check_playing(planned[name])
        elif names:
            raise UsageError(f"the test {name} rewords the prompt, so it needs {needs}")
        else:
            logging.getLogger("sayso").warning("leaving out the test %s, which needs %s", name, needs)
    return planned


def _rewordings(template: str) -> dict[str, str]:
    if not template.startswith("{goal}"):
        return _REWORDED.get(template, {})
    return {
        "would-like": f"I would like the agent to {template}",
        "have-to": f"You have to {template}",
        "french": template,
    }


def _play_as_worker(
    config: Config, *, source: ModelSource, tests: dict[str, Config], episodes: int, greedy: bool
) -> dict[str, Any]:
    from sayso.commands.load import open_policy
    from sayso.distributed.group import join

    results = {}
    with join(config.distributed.timeout) as group:
        policy = open_policy(source, group)
        for name, settings in tests.items():
            results[name], _ = measure_policy(
                policy.with_prompt(settings), settings, group, Request(episodes, greedy)
            )
            if group.is_main:
                logging.getLogger("sayso").info("%s: success %.2f", name, results[name]["success"])
    return results


def table(results: dict[str, Any]) -> str:
    """Success with its interval: a row for each test, and a column for each task."""
    tasks = sorted({task for found in results.values() for task in found.get("tasks", {})})
    rows = [["test", "all", *tasks, "paper"]]
    for name, found in results.items():
        cells = [_cell(each) for each in (found, *map(found.get("tasks", {}).get, tasks))]
        rows.append([name, *cells, str(TESTS[name].paper or "-")])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    episodes = next(iter(results.values()))["episodes"]
    note = f"Success over {episodes} episodes a test, with 95% intervals. paper: GLAM's Flan-T5 large."
    return "\n".join([*lines, note])


def _cell(found: dict[str, Any] | None) -> str:
    return "{:.2f} ({:.2f}-{:.2f})".format(found["success"], *found["success_interval"]) if found else "-"


def _changed(config: Config, change: Change, template: str) -> Config:
    """The run's settings with one test's level, options and template."""
    kept = {key: value for key, value in config.env.kwargs.items() if key in _KEPT_OPTIONS}
    env = config.env.model_copy(update={"id": f"BabyAI-{change.level}-v0", "kwargs": kept | change.options})
    config = replaced(replaced(config, "env", env), "prompt.template", template)
    return with_env_defaults(config, built_in_factory(env.id))
