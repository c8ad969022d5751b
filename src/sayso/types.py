"""The one record of play that every algorithm reads.

A *move* is one random draw of the policy: a chosen action is one move, a written one is a move a token.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

from sayso.envs.contract import View

Ids = tuple[int, ...]
Stop = Literal["end", "time_limit", "open"]


@dataclass(frozen=True)
class Decision:
    """What an agent read, what it did, and how likely that was."""

    action: str
    prompt: str = ""  # only the appended text where `continues`
    continues: bool = False  # the context extends the last step's context and action
    context: Ids = ()
    options: tuple[Ids, ...] = ()  # each candidate's ids, or the one reply's
    choice: int | None = None  # None for a written action
    distribution: tuple[float, ...] = ()  # each candidate's log-probability
    logprobs: tuple[float, ...] = ()  # one a move; none for a demonstration
    values: tuple[float, ...] = ()  # one before each move
    value_after: float = 0.0  # after a cut reply's last token, where learning bootstraps from there
    reference: tuple[float, ...] = ()  # the reference's `distribution`, or its `logprobs` of a reply
    finished: bool = True  # False for a reply that a length limit cut
    memory: tuple[tuple[float, ...], ...] = ()  # a recurrent agent's, before this step and after it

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

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Decision":
        return cls(**{name: _as_tuples(value) for name, value in fields.items()})


@dataclass(frozen=True)
class Step:
    view: View
    decision: Decision
    reward: float  # all that the step earned, its token rewards included
    token_rewards: tuple[float, ...] = ()
    snapshot: Any = None  # the environment's picture of itself, before the action

    @property
    def move_rewards(self) -> list[float]:
        """What no token earned by itself sits on the last move."""
        moves = self.decision.moves
        rewards = list(self.token_rewards) if len(self.token_rewards) == moves else [0.0] * moves
        rewards[-1] += self.reward - math.fsum(rewards)
        return rewards


@dataclass(frozen=True)
class History:
    """An episode so far, as an agent meets it."""

    steps: tuple[Step, ...]
    view: View
    seed: int = 0  # of the agent's next draw
    index: int = 0  # of the environment


@dataclass(frozen=True)
class Episode:
    """A whole episode, or the part of one that an update saw."""

    steps: tuple[Step, ...]
    seed: int
    group: int  # episodes that started from one seed share it
    stop: Stop
    success: bool | None = None  # the environment's own verdict
    final_value: float = 0.0  # of the state after the last step, where that is no true end
    final_view: View | None = None

    @property
    def total_reward(self) -> float:
        return math.fsum(step.reward for step in self.steps)

    @property
    def succeeded(self) -> bool:
        return self.total_reward > 0 if self.success is None else self.success

    def to_line(self, update: int) -> dict[str, Any]:
        """The episode as episodes.jsonl holds it."""
        first = self.steps[0].view
        return {
            "update": update,
            "seed": self.seed,
            "group": self.group,
            "goal": first.goal,
            "return": self.total_reward,
            "success": self.succeeded,
            "stop": self.stop,
            "steps": [_step_line(step, first.goal) for step in self.steps],
        }


def _step_line(step: Step, goal: str | None) -> dict[str, Any]:
    decision = step.decision
    line: dict[str, Any] = {
        "observation": step.view.observation,
        "prompt": decision.prompt,
        "action": decision.action,
        "reward": step.reward,
        "value": round(decision.values[0], 5) if decision.values else None,
    }
    if decision.choice is None:
        line["tokens"] = decision.tokens
        line["logprobs"] = [round(logprob, 5) for logprob in decision.logprobs]
        line["finished"] = decision.finished
    else:
        line["candidates"] = step.view.actions
        line["probabilities"] = [round(math.exp(logprob), 5) for logprob in decision.distribution]
    if step.view.goal != goal:
        line["goal"] = step.view.goal
    if decision.continues:
        line["continues"] = True
    if step.snapshot is not None:
        line["snapshot"] = step.snapshot
    return line


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
