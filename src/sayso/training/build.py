"""From a config to the policy, sources and learners that it describes."""

from dataclasses import dataclass
from typing import Any

import torch

from sayso.algorithms.base import Algorithm
from sayso.algorithms.learner import Learner, PolicyLearner
from sayso.algorithms.sft import sft
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.errors import UsageError, blame
from sayso.policies.base import Policy
from sayso.policies.server import check_server
from sayso.rollouts.checks import check_conversations
from sayso.rollouts.datasets import RewardedDataset
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Segments, Source
from sayso.rollouts.transcripts import read_transcripts
from sayso.training.registry import find_policy


@dataclass(frozen=True)
class Stage:
    """A source and its learner, used from update `start` on. A run has one, or two if it first imitates."""

    start: int
    source: Source
    learner: Learner | None  # None for a policy without weights, whose run only records play


def check_algorithm(config: Config, algorithm: Algorithm) -> None:
    """Refuse settings and data that the algorithm cannot work with, before a model loads."""
    name, kind = config.algorithm.name, config.policy.kind
    _check_rollouts(config, algorithm)
    if not find_policy(kind).learns:
        return
    if kind != "language" and algorithm.policy is not None:
        raise UsageError(f"{name} needs policy.kind=language, not {kind}")
    if algorithm.check is not None:
        with blame(f"algorithm.name={name}"):
            algorithm.check(config)
    if kind != "language" and needs_reference(config, algorithm):
        raise UsageError(f"policy.kind={kind} has no reference to stay near. Set algorithm.kl=0.")
    if algorithm.score is not None:
        return
    if config.data.eval_path or config.data.eval_share != Config().data.eval_share:
        raise UsageError(f"data.eval_path and data.eval_share hold out pairs, which {name} does not read")
    if not config.data.path:
        return
    # A source of the user's own may read data.path in its own way.
    if algorithm.offline or config.algorithm.clone_updates:
        rows = read_transcripts(config.data, needs_rewards=algorithm.source is RewardedDataset)
        check_conversations(config, rows)
    elif ":" not in name or isinstance(algorithm.source, str):
        raise UsageError(f"{name} does not read data.path. Use sft, ilql or algorithm.clone_updates.")


def _check_rollouts(config: Config, algorithm: Algorithm) -> None:
    name, kind, rollout = config.algorithm.name, config.policy.kind, config.rollout
    if algorithm.offline and (rollout.lag or rollout.server):
        raise UsageError(
            f"{name} does not learn from its own play. Leave out rollout.lag and rollout.server."
        )
    if rollout.server:
        if kind != "language" or algorithm.policy is not None:
            raise UsageError(f"{name} with policy.kind={kind} acts in a way that rollout.server cannot")
        check_server(config)


def needs_reference(config: Config, algorithm: Algorithm) -> bool:
    return algorithm.reference or config.algorithm.kl > 0


def build_policy(
    config: Config, algorithm: Algorithm, group: Group, *, reference: bool, **model: Any
) -> Policy:
    """The policy as training starts. `model` overrides arguments of `sayso.load`."""
    kind = find_policy(config.policy.kind, algorithm)
    return kind.build(config, group, critic=algorithm.critic, reference=reference, **model)


def build_stages(
    config: Config,
    algorithm: Algorithm,
    policy: Policy,
    runner: RolloutRunner,
    optimizer: torch.optim.Optimizer,
) -> list[Stage]:
    """The algorithm's stage, after one of imitation where `algorithm.clone_updates` asks for it."""
    if not policy.learns:
        return [Stage(0, Segments(runner, config), None)]

    def stage(start: int, algorithm: Algorithm, config: Config) -> Stage:
        learner = (algorithm.learner or PolicyLearner)(policy, optimizer, algorithm, config)
        if not isinstance(source := algorithm.make_source(runner, config), Source):
            raise UsageError(f"the source of {config.algorithm.name} must be a sayso.algorithms.Source")
        return Stage(start, source, learner)

    if not (cloning := config.algorithm.clone_updates):
        return [stage(0, algorithm, config)]
    # A penalty to the untrained reference would work against the demonstrations.
    without_kl = config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"kl": 0.0})})
    return [stage(0, sft(), without_kl), stage(cloning, algorithm, config)]


def environment_count(config: Config, algorithm: Algorithm) -> int:
    """`env.count`, raised to one group where the algorithm may play groups."""
    grouped = not algorithm.imitates and getattr(algorithm.source_class, "needs_whole_group", True)
    return max(config.env.count, config.algorithm.group_size if grouped else 1)
