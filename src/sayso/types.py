"""The records of play that every algorithm reads.

A *move* is one random draw of the policy. A chosen action is one move, and each token of a written one is
a move.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sayso.chat.messages import Message
from sayso.envs.contract import View

Ids = tuple[int, ...]
Stop = Literal["end", "time_limit", "open"]


@dataclass(frozen=True)
class Decision:
    """What a policy read, what it did, and how likely that was. Checkpoints store the fields by name."""

    action: str
    prompt: str = ""  # only the appended text where `continues`
    continues: bool = False  # the context extends the last step's context and action
    context: Ids = ()
    options: tuple[Ids, ...] = ()  # each candidate's ids, or the one reply's
    choice: int | None = None  # None for a written action
    distribution: tuple[float, ...] = ()  # each candidate's log-probability
    logprobs: tuple[float, ...] = ()  # one for each move; none for a demonstration
    values: tuple[float, ...] = ()  # one before each move
    value_after: float = 0.0  # after a cut reply's last token, with `algorithm.cut_reply=bootstrap`
    reference: tuple[float, ...] = ()  # the reference's `distribution`, or its `logprobs` of a reply
    finished: bool = True  # False for a reply that a length limit cut
    memory: tuple[tuple[float, ...], ...] = ()  # a recurrent policy's, before this step and after it
    message: Message | None = None  # a reply as the assistant's message, where that is more than its action
    broken_calls: tuple[str, ...] = ()  # what is wrong with each tool call that could not be read
    since: int = 0  # the first step that a chat's context shows
    version: int | None = None  # with `rollout.lag`, how many updates the acting weights had
    sampler_logprobs: tuple[float, ...] = ()  # those of `rollout.server`, where it drew the tokens
    penalties: tuple[float, ...] = ()  # what `policy.repeat_penalty` took from each candidate's logit

    @property
    def is_sampled(self) -> bool:
        """Whether the policy wrote the action itself. Its tokens are then never made again from its text."""
        return self.choice is None and bool(self.logprobs or self.sampler_logprobs)

    @property
    def as_message(self) -> Message:
        return self.message or {"role": "assistant", "content": str(self.action)}

    @property
    def tokens(self) -> Ids:
        return self.options[self.choice or 0]

    @property
    def moves(self) -> int:
        return len(self.tokens) if self.choice is None else 1

    @property
    def reference_logprobs(self) -> tuple[float, ...]:
        return self.reference if self.choice is None else self.reference[self.choice : self.choice + 1]

    @property
    def kl(self) -> float:
        """An unbiased estimate of the KL from the reference, for the whole action."""
        return math.fsum(self.logprobs) - math.fsum(self.reference_logprobs)


@dataclass(frozen=True)
class Step:
    """One view, the decision made on it, and its reward."""

    view: View
    decision: Decision
    reward: float  # all that the step earned, its token rewards included
    token_rewards: tuple[float, ...] = ()
    snapshot: Any = None  # the environment's picture of itself, before the action
    metrics: Mapping[str, float] = field(default_factory=dict)  # to log, as "reward/NAME" and "env/NAME"
    pieces: tuple[str, ...] = ()  # the text of each token of a written action, to log

    @property
    def move_rewards(self) -> list[float]:
        """A reward for each move. The last one gets whatever no token earned by itself."""
        moves = self.decision.moves
        rewards = list(self.token_rewards) if len(self.token_rewards) == moves else [0.0] * moves
        rewards[-1] += self.reward - math.fsum(rewards)
        return rewards


@dataclass(frozen=True)
class History:
    """An episode so far, as a policy meets it."""

    steps: Sequence[Step]  # the episode's own list, which grows once the policy has acted
    view: View
    seed: int = 0  # of the policy's next draw


@dataclass(frozen=True)
class Episode:
    """A whole episode, or the part of one that an update saw."""

    steps: tuple[Step, ...]
    seed: int
    group: int  # shared by the episodes that started from one seed
    stop: Stop
    success: bool | None = None  # the environment's own verdict
    final_value: float = 0.0  # of the state after the last step, where that is no true end
    final_view: View | None = None
    final_snapshot: Any = None

    @property
    def total_reward(self) -> float:
        return math.fsum(step.reward for step in self.steps)

    @property
    def is_judged(self) -> bool:
        """False where no reward applied, so that its return of 0 says nothing."""
        return not (self.final_view and self.final_view.info.get("unjudged") is True)

    @property
    def succeeded(self) -> bool:
        return self.total_reward > 0 if self.success is None else self.success

    @property
    def has_success(self) -> bool:
        """Whether `succeeded` is worth showing: the environment gave a verdict, or the return is 0 or 1."""
        return self.success is not None or self.total_reward in (0, 1)


@dataclass(frozen=True)
class Batch:
    """What a source collected for one update."""

    episodes: list[Episode]  # to learn from
    played: list[Episode] = field(default_factory=list)  # the parts of episodes that this update played
    ended: list[Episode] = field(default_factory=list)  # the whole episodes that ended in it

    @property
    def steps(self) -> int:
        """The steps that were played or, from a data set, read."""
        return sum(len(episode.steps) for episode in self.played or self.episodes)
