"""Opening what training stored, as an agent or as a model."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import sayso.model
from sayso.algorithms.base import Algorithm
from sayso.chat.messages import SYSTEM_ROLES, Schema, TextOrMessages, as_messages
from sayso.config.loading import Override, listed
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import View, read_number, read_reset
from sayso.errors import UsageError
from sayso.model.adapters import merged
from sayso.policies.base import Policy
from sayso.policies.language import LanguagePolicy
from sayso.runs.folder import RunFolder, starting_run
from sayso.runs.source import ModelSource, find_source, read_policy
from sayso.seeds import derive_seed
from sayso.training.build import build_policy
from sayso.training.checkpointing import restore_weights
from sayso.training.registry import stored_algorithm
from sayso.types import Decision, History, Step

# With these options alone, a run loads as it trained. Any other applies to its merged weights.
_RUN_OPTIONS = {"precision", "device", "special_tokens", "truncate", "token_budget", "trust_remote_code"}


def starting_policy(
    config: Config, algorithm: Algorithm, group: Group, *, reference: bool, is_new: bool = False
) -> Policy:
    """The policy before a run's first update. `model.name` may be an earlier run or its export."""
    # A stored run opens even if one of its LoRA targets never trained.
    build = functools.partial(
        build_policy, config, algorithm, group, reference=reference, check_targets=is_new
    )
    if (run := starting_run(config)) is None:
        policy = build()
        policy.restore(read_policy(Path(config.model.name)).get("agent", {}))
        return policy
    # This run's own digests cover the model below the earlier one.
    settings = {"model.device": "cpu", "model.trust_remote_code": config.model.trust_remote_code}
    is_copy = run.path != RunFolder(config.model.name).path  # which holds the one checkpoint
    which = "last" if is_copy else config.model.checkpoint
    earlier = language_policy(find_source(run.path, [settings, {"accept_changes": True}], which))
    policy = build(model=merged(earlier.lm.model), tokenizer=earlier.lm.tokenizer)
    policy.restore(earlier.state())
    return policy


def open_policy(source: ModelSource, group: Group, *, reference: bool = False) -> Policy:
    """The trained policy of a run, an export or a bare model."""
    algorithm = stored_algorithm(source.config.algorithm, group.broadcast(source.tensor_names()))
    policy = starting_policy(source.config, algorithm, group, reference=reference)
    if checkpoint := group.broadcast(source.current_checkpoint()):
        restore_weights(policy, checkpoint, group)
    return policy


def language_policy(source: ModelSource) -> LanguagePolicy:
    """As `open_policy`, in one process, for callers that need the language model."""
    if (kind := source.config.policy.kind) != "language":
        raise UsageError(f"this run's agent is no language model: it has policy.kind={kind}")
    policy = open_policy(source, Group.alone())
    assert isinstance(policy, LanguagePolicy)
    return policy


def load(model: Any, tokenizer: Any = None, **options: Any) -> sayso.model.LanguageModel:
    """Load a model to score, sample or train: a hub name, a folder, a run folder or a transformers object.

    docs/scoring.md lists the options.
    """
    if not isinstance(model, str | os.PathLike) or not RunFolder(model).exists():
        return sayso.model.load(model, tokenizer, **options)
    accepted = {"accept_changes": options.pop("accept_changes", False)}
    source = find_source(
        model, [accepted, {"model": {key: options[key] for key in _RUN_OPTIONS & options.keys()}}]
    )
    lm = language_policy(source).lm
    if tokenizer is None and options.keys() <= _RUN_OPTIONS:
        return lm
    own: dict[str, Any] = {"special_tokens": source.config.model.special_tokens, "heads": dict(lm.heads)}
    return sayso.model.load(merged(lm.model), tokenizer or lm.tokenizer, **(own | options))


class TrainedAgent:
    """An agent to call from a program. It remembers the episode until `reset`."""

    def __init__(self, policy: Policy, seed: int = 0, tools: Sequence[Schema] = ()) -> None:
        self._policy = policy
        self._seed = seed
        self._tools = tools
        self._draws = 0
        self._steps: list[Step] = []
        self.last: Decision | None = None

    def act(
        self,
        observation: TextOrMessages,
        actions: Sequence[str] | None = None,
        goal: str | None = None,
        *,
        tools: Sequence[Any] | None = None,
        greedy: bool = True,
        reward: float = 0.0,
        state_id: str | int | None = None,
    ) -> str:
        """The agent's choice among `actions`, or what it writes where there are none.

        `observation` is what is new since its last action, or the whole conversation again. `tools`, as
        functions or schemas, hold for the episode. By default they are those of the run's settings.
        `reward` is what its last action earned, which spares that action `policy.repeat_penalty`.
        That penalty knows a state by its `state_id`, or else by its observation.
        """
        if tools is None:
            tools = self._steps[-1].view.tools if self._steps else self._tools
        info = {"actions": actions, "goal": goal, "tools": list(tools), "state_id": state_id}
        view: View = read_reset((observation, info))
        if self._steps:
            self._steps[-1] = replace(self._steps[-1], reward=read_number(reward, "reward"))
        if self._repeats_the_episode(view):
            self.reset()
        self._draws += 1
        (self.last,) = self._policy.act(
            [History(self._steps, view, derive_seed(self._seed, self._draws))], greedy
        )
        self._steps.append(Step(view, self.last, 0.0))
        return self.last.action

    def reset(self) -> None:
        """Forget the episode so far."""
        self._steps = []

    def _repeats_the_episode(self, view: View) -> bool:
        """Whether these messages are a whole conversation: they open as the episode did."""
        if not (self._steps and view.messages):
            return False
        opening = as_messages(self._steps[0].view.prompt)
        if opening[0]["role"] in SYSTEM_ROLES and view.messages[0] == opening[0]:
            return True
        replies = [message["role"] == "assistant" for message in view.messages[len(opening) :]]
        return list(view.messages[: len(opening)]) == opening and replies[:1] == [True]


def load_agent(
    source: str | os.PathLike[str],
    *overrides: Override | list[str],
    checkpoint: str | int = "last",
    **settings: Any,
) -> TrainedAgent:
    """The agent of a run folder, an export or a bare model, with its prompt and policy."""
    found = find_source(source, listed(overrides, settings), checkpoint)
    if found.is_reward_model:
        raise UsageError(f"{source} is a reward model, which scores replies and cannot act.")
    return TrainedAgent(open_policy(found, Group.alone()), found.config.seed, found.tools)
