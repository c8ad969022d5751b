"""`sayso eval`: measure an agent on held-out levels."""

import functools
import logging
import os
from contextlib import closing
from typing import TYPE_CHECKING, Any

from sayso.commands import on_workers
from sayso.commands.checks import check_playing
from sayso.config.loading import Override, listed
from sayso.config.schema import Config
from sayso.envs.contract import EVALUATION_SEEDS
from sayso.errors import whole_number
from sayso.runs.source import ModelSource, find_source

if TYPE_CHECKING:
    from sayso.distributed.group import Group
    from sayso.policies.base import Policy

MOST_EPISODES = 1_000_000


def evaluate(
    source: str | os.PathLike[str],
    *overrides: Override | list[str],
    episodes: int = 200,
    greedy: bool = False,
    checkpoint: str | int = "last",
    **settings: Any,
) -> dict[str, Any]:
    """Play held-out levels with a run's agent, an export or a bare model, as `sayso eval` does."""
    whole_number("episodes", episodes, least=1, most=MOST_EPISODES)
    found = find_source(source, listed(overrides, settings), checkpoint, plays=True)
    view = check_playing(found.config)
    trained_on = found.checkpoint and found.checkpoint.state.get("prompts")
    if trained_on and view.info.get("digest", trained_on) != trained_on:
        logging.getLogger("sayso").warning("These are not the run's prompts, so it may have trained on them.")
    # A greedy agent is not the policy whose KL training held down.
    with_kl = bool(found.checkpoint and not greedy and (view.actions is None or found.config.algorithm.kl))
    job = functools.partial(
        _evaluate_as_worker, source=found, episodes=episodes, greedy=greedy, with_kl=with_kl
    )
    return on_workers(job, found.config)


def measure_policy(
    policy: "Policy", config: Config, group: "Group", episodes: int, greedy: bool, with_kl: bool = False
) -> dict[str, Any]:
    """Play the first held-out levels of the settings' environment, and summarise the episodes."""
    from sayso.rollouts.environments import Environments
    from sayso.rollouts.runner import RolloutRunner
    from sayso.training import evaluation

    count = min(episodes, config.env.count)
    with closing(Environments(config.env, count, group, config.distributed.timeout)) as envs:
        runner = RolloutRunner(policy, envs, greedy=greedy)
        played = evaluation.play(runner, EVALUATION_SEEDS, episodes, config.seed)
    return evaluation.summarise(played) | (evaluation.kl_summary(runner, played) if with_kl else {})


def _evaluate_as_worker(
    config: Config, *, source: ModelSource, episodes: int, greedy: bool, with_kl: bool
) -> dict[str, Any]:
    from sayso.commands.load import open_policy
    from sayso.distributed.group import join

    with join(config.distributed.timeout) as group:
        return measure_policy(
            open_policy(source, group, reference=with_kl), config, group, episodes, greedy, with_kl
        )
