"""Finding a user's mistakes before a model loads. The quickest checks come first."""

import logging
import os

from sayso.baselines.checks import check_baseline, check_baseline_view
from sayso.config.objects import env_arguments
from sayso.config.schema import LANGUAGE_KINDS, Config, template_of
from sayso.envs.batch import EnvBatch
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError
from sayso.report.trackers import check_trackers
from sayso.rollouts.transcripts import read_transcripts
from sayso.runs.folder import starting_run
from sayso.runs.identity import Digests, environment_digests


def check_playing(config: Config) -> View:
    """Check the prompt, the environment and the model's name, and give a first view."""
    with _one_environment(config) as envs:
        return _check_playing(config, envs, expert=False)


def has_demonstrations(config: Config) -> bool:
    if config.data.path:
        return True
    with _one_environment(config) as envs:
        return envs.has_expert()


def check_training(config: Config) -> Digests:
    """Check all that training needs, and give the digests of the environment's own rows."""
    check_trackers(config.log.trackers)
    settings = config.algorithm
    imitates = settings.name == "sft" or settings.clone_updates > 0

    from sayso.algorithms.base import find_algorithm

    algorithm = find_algorithm(settings.name)
    check_baseline(config)
    if settings.name == "ilql" and not config.data.path:
        raise UsageError("ilql learns from data with rewards. Set data.path to a file or to a run folder.")
    if config.data.path and not imitates and algorithm is not None and algorithm.source != "demonstrations":
        raise UsageError(
            f"{settings.name} does not read data.path. Use sft, ilql or algorithm.clone_updates."
        )
    if algorithm is None and (settings.entropy or settings.kl):
        logging.getLogger("sayso").warning("%s ignores algorithm.entropy and algorithm.kl", settings.name)
    if config.data.path:
        read_transcripts(config.data, needs_rewards=settings.name == "ilql")
    with _one_environment(config) as envs:
        needs_expert = imitates and not config.data.path
        if needs_expert and not envs.has_expert():
            raise UsageError(
                f"{config.env.id} has no expert: give it a method expert_action(). "
                "Or give demonstrations in a file, as data.path."
            )
        _check_playing(config, envs, expert=needs_expert)
        return environment_digests(envs)


def _one_environment(config: Config) -> EnvBatch:
    return EnvBatch(config.env.id, env_arguments(config.env), [0], timeout=config.distributed.timeout)


def _check_playing(config: Config, envs: EnvBatch, *, expert: bool) -> View:
    get_prompt(template_of(config))
    check_baseline(config)
    view = envs.reset({0: 0})[0]
    if expert or config.policy.kind == "bot":
        envs.expert([0])
    check_baseline_view(config, view)
    if config.policy.kind not in LANGUAGE_KINDS:
        return view
    if starting_run(config) is None:
        from sayso.model import check_source

        check_source(config.model.name, trust_remote_code=config.model.trust_remote_code)
    if config.model.adapter and not os.path.isdir(config.model.adapter):
        raise UsageError(f"model.adapter: there is no folder {config.model.adapter}")
    return view
