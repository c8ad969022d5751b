"""Opening what training stored, as an agent or as a model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sayso.model
from sayso.config.loading import Override
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import View, read_reset
from sayso.errors import UsageError
from sayso.model.merging import merged
from sayso.policies.base import Policy
from sayso.policies.language import LanguagePolicy
from sayso.runs.folder import RunFolder, starting_run
from sayso.runs.source import ModelSource, find_source, read_policy
from sayso.seeds import derive_seed
from sayso.training.build import build_agent
from sayso.training.checkpointing import restore_weights
from sayso.types import Decision, History, Step

# With these options alone, a run loads as it trained. Any other applies to its merged weights.
KEEP_THE_MODEL = {"precision", "device", "special_tokens", "truncate", "token_budget"}


def starting_agent(config: Config, group: Group, *, reference: bool) -> Policy:
    """The agent before a run's first update. `model.name` may be an earlier run or its export."""
    if (run := starting_run(config)) is None:
        agent = build_agent(config, group, reference=reference)
        agent.restore(read_policy(Path(config.model.name)).get("agent", {}))
        return agent
    earlier = language_agent(find_source(run.path, [{"model.device": "cpu"}]))
    agent = build_agent(
        config, group, reference=reference, model=merged(earlier.lm.model), tokenizer=earlier.lm.tokenizer
    )
    agent.restore(earlier.state())
    return agent


def open_agent(origin: ModelSource, group: Group, *, reference: bool = False) -> Policy:
    agent = starting_agent(origin.config, group, reference=reference)
    if checkpoint := group.broadcast(origin.catch_up()):
        restore_weights(agent, checkpoint, group)
    return agent


def language_agent(origin: ModelSource) -> LanguagePolicy:
    if origin.config.policy.kind != "language":
        raise UsageError(
            f"this run's agent is no language model: it has policy.kind={origin.config.policy.kind}"
        )
    agent = open_agent(origin, Group.alone())
    assert isinstance(agent, LanguagePolicy)
    return agent


def load(model: Any, tokenizer: Any = None, **options: Any) -> sayso.model.LanguageModel:
    """Load a model to score, sample or train: a hub name, a folder, a run folder or a transformers object.

    docs/scoring.md lists the options.
    """
    if not isinstance(model, str | os.PathLike) or not RunFolder(model).exists():
        return sayso.model.load(model, tokenizer, **options)
    origin = find_source(model, [{"model": {key: options[key] for key in KEEP_THE_MODEL & options.keys()}}])
    agent = language_agent(origin)
    if tokenizer is None and options.keys() <= KEEP_THE_MODEL:
        return agent.lm
    own: dict[str, Any] = {
        "special_tokens": origin.config.model.special_tokens,
        "heads": dict(agent.lm.heads),
    }
    return sayso.model.load(merged(agent.lm.model), tokenizer or agent.lm.tokenizer, **(own | options))


class TrainedAgent:
    """An agent to call from a program. It remembers the episode until `reset`."""

    def __init__(self, agent: Policy, seed: int = 0) -> None:
        self._agent = agent
        self._seed = seed
        self._draws = 0
        self._steps: list[Step] = []
        self.last: Decision | None = None

    def act(
        self,
        observation: str,
        actions: Sequence[str] | None = None,
        goal: str | None = None,
        *,
        greedy: bool = True,
    ) -> str:
        """The agent's choice among `actions`, or what it writes where there are none."""
        view: View = read_reset((observation, {"actions": actions, "goal": goal}))
        self._draws += 1
        (self.last,) = self._agent.decide(
            [History(tuple(self._steps), view, derive_seed(self._seed, self._draws))], greedy
        )
        self._steps.append(Step(view, self.last, 0.0))
        return self.last.action

    def reset(self) -> None:
        self._steps = []


def load_agent(
    source: str | os.PathLike[str], *overrides: Override, checkpoint: str | int = "last"
) -> TrainedAgent:
    """The agent of a run folder, an export or a bare model, with its prompt and policy."""
    origin = find_source(source, overrides, checkpoint)
    return TrainedAgent(open_agent(origin, Group.alone()), origin.config.seed)
