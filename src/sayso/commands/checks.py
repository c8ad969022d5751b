"""Finding a user's mistakes before a model loads. The quickest checks come first."""

import os

from sayso.config.objects import env_arguments
from sayso.config.schema import LANGUAGE_KINDS, Config, template_of
from sayso.envs.batch import EnvBatch
from sayso.envs.contract import Problem, View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError, blame
from sayso.report.trackers import check_trackers
from sayso.runs.folder import RunFolder, starting_run
from sayso.runs.identity import Digests, environment_digests
from sayso.training.registry import find_algorithm, find_policy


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
    if config.model.checkpoint != "last" and not RunFolder(str(config.output)).start.exists():
        if not (earlier := RunFolder(config.model.name)).exists():
            raise UsageError(f"model.checkpoint is for a run as model.name, and {config.model.name} is none")
        if not earlier.checkpoint(config.model.checkpoint).state["update"]:
            raise UsageError(f"model.checkpoint: {earlier.path} has trained nothing by then. Give its model.")
    algorithm = find_algorithm(config.algorithm)

    from sayso.training.build import check_algorithm

    check_algorithm(config, algorithm)
    with _one_environment(config) as envs:
        needs_expert = (algorithm.imitates or config.algorithm.clone_updates > 0) and not config.data.path
        if needs_expert and not envs.has_expert():
            raise UsageError(
                f"{config.env.id} has no expert: give it a method expert_action(). "
                "Or give demonstrations in a file, as data.path."
            )
        view = _check_playing(config, envs, expert=needs_expert)
        if algorithm.check_view is not None and find_policy(config.policy.kind).learns:
            with blame(f"algorithm.name={config.algorithm.name}"):
                algorithm.check_view(view)
        return environment_digests(envs)


def _one_environment(config: Config) -> EnvBatch:
    return EnvBatch(config.env.id, env_arguments(config.env), [0], timeout=config.distributed.timeout)


def _check_playing(config: Config, envs: EnvBatch, *, expert: bool) -> View:
    get_prompt(template_of(config))
    view = envs.reset({0: 0})[0]
    policy, model = find_policy(config.policy.kind), config.model
    policy.check(config)
    if expert or policy.is_expert:
        envs.expert([0])
    policy.check_view(config, view)
    if config.policy.kind not in LANGUAGE_KINDS:
        return view
    if model.pretrained == "embeddings" and (model.quantize or RunFolder(model.name).exists()):
        raise UsageError("model.pretrained=embeddings takes neither model.quantize nor a run as model.name")
    from sayso.model import hub

    source = hub.at_revision(model.name, model.revision)
    if starting_run(config) is None:
        hub.check_source(source, trust_remote_code=config.model.trust_remote_code)
    if config.model.adapter and not os.path.isdir(config.model.adapter):
        raise UsageError(f"model.adapter: there is no folder {config.model.adapter}")

    from sayso.rollouts.checks import check_conversations

    problems = envs.problems() or [Problem(config.env.id, view.prompt, False)]
    check_conversations(config, problems=problems, tools=view.tools)
    return view
