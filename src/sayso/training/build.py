"""From a Config to the agent, sources and learners that it describes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sayso.algorithms.base import BUILT_IN, find_algorithm
from sayso.algorithms.ilql import GuidedAgent, IlqlLearner, QHeads
from sayso.algorithms.learner import Learner, PolicyLearner
from sayso.algorithms.self_imitation import ReplayLearner, Successes
from sayso.baselines import MOST_ACTIONS, DrrnNetwork, SymbolicNetwork
from sayso.baselines.drrn import DrrnLearner, Transitions
from sayso.baselines.simple import ActionHeadAgent, Bot, Idle, RandomAgent, embeddings_only
from sayso.baselines.small_agents import DrrnAgent, SymbolicAgent
from sayso.config.schema import LANGUAGE_KINDS, Config, template_of
from sayso.distributed.group import Group
from sayso.distributed.parallel import load_parallel
from sayso.model import LanguageModel, ValueHead
from sayso.policies.base import Policy
from sayso.policies.language import LanguagePolicy
from sayso.rollouts.datasets import Data
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Groups, Segments, Source
from sayso.rollouts.transcripts import read_transcripts
from sayso.seeds import derive_seed
from sayso.training.optimizer import ScheduledOptimizer


@dataclass(frozen=True)
class Stage:
    """A way of learning, used from the update numbered `start` until the next stage's."""

    start: int
    source: Source
    learner: Learner


def build_agent(config: Config, group: Group, *, reference: bool, **model_objects: Any) -> Policy:
    """The agent as training starts. `model_objects` replace what `model.name` would load."""
    if config.policy.kind not in LANGUAGE_KINDS:
        return _baseline(config)
    settings = config.model.model_dump()
    settings |= {"model": settings.pop("name"), "device": group.devices(config.model.device), **model_objects}
    with seeded(config):
        if config.model.pretrained == "embeddings":
            settings |= embeddings_only(config.model)
        lm, frozen = load_parallel(
            group,
            shard=config.distributed.shard,
            offload=config.distributed.offload,
            reference=reference,
            heads=lambda lm: _heads(config, lm) | _action_head(config, lm),
            **settings,
        )
    if config.policy.kind == "action_head":
        return ActionHeadAgent(lm, frozen, config)
    return (GuidedAgent if config.algorithm.name == "ilql" else LanguagePolicy)(lm, frozen, config)


def build_stages(
    config: Config, agent: Policy, envs: Environments, optimiser: ScheduledOptimizer
) -> list[Stage]:
    algorithm, cloning = find_algorithm(config.algorithm.name), config.algorithm.clone_updates
    if isinstance(agent, RandomAgent | Bot):
        return [Stage(0, _source("segments", config, agent, envs), Idle(config, optimiser))]
    if isinstance(agent, DrrnAgent):
        main = Stage(
            cloning, Transitions(RolloutRunner(agent, envs), config), DrrnLearner(config, optimiser, agent)
        )
    elif algorithm is None:
        assert isinstance(agent, GuidedAgent)
        main = Stage(cloning, _source("data", config, agent, envs), IlqlLearner(config, optimiser, agent))
    elif algorithm.source == "successes":
        successes = Successes(RolloutRunner(agent, envs), config)
        main = Stage(cloning, successes, ReplayLearner(config, optimiser, agent, algorithm))
    else:
        source = _source(algorithm.source, config, agent, envs, bootstrap=algorithm.critic)
        main = Stage(cloning, source, PolicyLearner(config, optimiser, agent, algorithm))
    if not cloning:
        return [main]
    # A penalty to the untrained reference would work against the demonstrations.
    plain = config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"kl": 0.0})})
    imitation = PolicyLearner(plain, optimiser, agent, BUILT_IN["sft"])
    return [Stage(0, _source("demonstrations", config, agent, envs), imitation), main]


def environment_count(config: Config) -> int:
    """`env.count`, raised to a whole group where it is less."""
    algorithm = find_algorithm(config.algorithm.name)
    grouped = algorithm is not None and algorithm.source == "groups"
    return max(config.env.count, config.algorithm.group_size if grouped else 1)


@contextmanager
def seeded(config: Config) -> Iterator[None]:
    """New weights depend on the run's seed alone, and the caller's random state stays as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(config.seed, "weights"))
        yield


def glam_head(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 1024), nn.Sigmoid(), nn.Linear(1024, 1024), nn.Sigmoid(), nn.Linear(1024, outputs)
    )


def _heads(config: Config, lm: LanguageModel) -> dict[str, nn.Module]:
    algorithm = find_algorithm(config.algorithm.name)
    with seeded(config):
        if algorithm is None:
            return {"q": QHeads(lm.hidden_size, lm.model.get_output_embeddings().out_features)}
        if not algorithm.critic:
            return {}
        if config.policy.value_head == "glam":
            return {"value": glam_head(lm.hidden_size, 1).append(nn.Flatten(-2))}
        return {"value": ValueHead(lm.hidden_size)}


def _action_head(config: Config, lm: LanguageModel) -> dict[str, nn.Module]:
    if config.policy.kind != "action_head":
        return {}
    if config.policy.value_head == "glam":
        return {"action": glam_head(lm.hidden_size, MOST_ACTIONS)}
    layers = nn.LayerNorm(lm.hidden_size), nn.Linear(lm.hidden_size, 256), nn.Tanh()
    return {"action": nn.Sequential(*layers, nn.Linear(256, MOST_ACTIONS))}


def _baseline(config: Config) -> Policy:
    with seeded(config):
        if config.policy.kind == "drrn":
            return DrrnAgent(DrrnNetwork(), config)
        if config.policy.kind == "symbolic":
            return SymbolicAgent(SymbolicNetwork(), config)
    return Bot() if config.policy.kind == "bot" else RandomAgent()


def _source(kind: str, config: Config, agent: Policy, envs: Environments, bootstrap: bool = False) -> Source:
    if kind == "groups":
        return Groups(RolloutRunner(agent, envs), config, bootstrap=bootstrap)
    if kind == "segments" or not config.data.path:
        return Segments(
            RolloutRunner(agent, envs, expert=kind == "demonstrations"), config, bootstrap=bootstrap
        )
    adjoining = agent.continues_text and template_of(config) == "raw"
    return Data(
        read_transcripts(config.data, needs_rewards=kind == "data", adjoining=adjoining), agent, config
    )
