"""`sayso eval`: measure an agent on held-out levels."""

import functools
import os
from collections.abc import Collection
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from sayso.commands import on_workers
from sayso.commands.checks import check_playing
from sayso.config.loading import Override, listed
from sayso.config.schema import Config
from sayso.envs.contract import EVALUATION_SEEDS, View
from sayso.errors import UsageError, whole_number
from sayso.rollouts.transcripts import read_transcripts
from sayso.runs.folder import RunFolder
from sayso.runs.identity import user_code
from sayso.runs.source import ModelSource, find_source
from sayso.training import trained_rows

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
    with user_code(found.config, ["env"]).running():
        view = check_playing(found.config)
        # A greedy agent is not the policy whose KL training held down.
        with_kl = bool(
            found.checkpoint and not greedy and (view.actions is None or found.config.algorithm.kl)
        )
        job = functools.partial(
            _evaluate_as_worker, source=found, episodes=episodes, greedy=greedy, with_kl=with_kl
        )
        result = on_workers(job, found.config)
    if found.checkpoint and result["held_out"]:
        is_legacy, prompts = RunFolder(source).is_legacy, found.checkpoint.state.get("prompts")
        if is_legacy and prompts not in (None, view.info.get("digest")):
            result |= {
                "held_out": None,
                "note": "These are not the run's prompts, so it may have trained on them.",
            }
        elif checkpoint == "best" and found.checkpoint.validated_on_test_rows:
            result |= {
                "held_out": False,
                "note": "This checkpoint was chosen as the best on these very rows.",
            }
    return result


def measure_policy(
    policy: "Policy",
    config: Config,
    group: "Group",
    episodes: int,
    greedy: bool,
    with_kl: bool = False,
    trained: Collection[str] = (),
) -> dict[str, Any]:
    """Play the first held-out levels, and summarise the episodes whose rows are not among the `trained`."""
    from sayso.rollouts.environments import Environments
    from sayso.rollouts.runner import RolloutRunner
    from sayso.training import evaluation

    count = min(episodes, config.env.count)
    with closing(Environments(config.env, count, group, config.distributed.timeout)) as envs:
        runner = RolloutRunner(policy, envs, greedy=greedy)
        played = evaluation.play(runner, EVALUATION_SEEDS, episodes, config.seed)
    unseen = [episode for episode in played if not _is_trained_on(episode.steps[0].view, trained)]
    result = evaluation.summarise(unseen or played)
    if not unseen:
        result |= {
            "held_out": False,
            "note": "This result is on training rows: the model was trained or chosen on all.",
        }
    elif len(unseen) < len(played):
        result["note"] = (
            f"Episodes left out, since the model was trained or chosen on them: {len(played) - len(unseen)}."
        )
    return result | (evaluation.kl_summary(runner, unseen or played) if with_kl else {})


def _is_trained_on(view: View, trained: Collection[str]) -> bool:
    """Whether a row that the environment holds out now was trained on under earlier settings."""
    forms = map(trained_rows.row_digest, (view.prompt, view.observation))  # with and without a system message
    return view.info.get("held_out") is True and any(form in trained for form in forms)


def _trained_rows(source: ModelSource) -> set[str]:
    config = source.config
    run = RunFolder(config.output) if config.output else None
    if run is None or not run.exists():
        return trained_rows.of_model(config.model)
    rows = trained_rows.read(run.path, best=source.is_best)
    if run.is_legacy and config.data.path:  # version 0.1 kept no list, and trained on every row of its data
        with suppress(UsageError):
            rows.update(trained_rows.data_digests(read_transcripts(config.data, needs_rewards=False)))
    return rows


def _evaluate_as_worker(
    config: Config, *, source: ModelSource, episodes: int, greedy: bool, with_kl: bool
) -> dict[str, Any]:
    from sayso.commands.load import open_policy
    from sayso.distributed.group import join

    with join(config.distributed.timeout) as group:
        policy = open_policy(source, group, reference=with_kl)
        trained = group.broadcast(_trained_rows(source) if group.is_main else set())
        return measure_policy(policy, config, group, episodes, greedy, with_kl, trained)
