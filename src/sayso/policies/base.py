"""What the loop needs of an agent, whether or not it is a language model."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sayso.envs.contract import View
from sayso.errors import SaysoError, UsageError
from sayso.functional import choice_kl, choice_logprobs, entropy
from sayso.model import Loss
from sayso.types import Decision, History, Step


@dataclass(frozen=True)
class PolicyOutputs:
    """The present policy on recorded moves. Every field is [M], a number a move, with gradients."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor  # 0 without a critic
    kl: Tensor  # to the reference; 0 without one

    @classmethod
    def of_choices(
        cls, logits: Sequence[Tensor], values: Tensor, decisions: Sequence[Decision]
    ) -> "PolicyOutputs":
        """`logits` holds one [C] for each decision, and `values` is [M]."""
        padded = pad_sequence(list(logits), batch_first=True)
        legal = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in logits], batch_first=True)
        logprobs = choice_logprobs(padded, legal)
        kl = torch.zeros_like(values)
        if decisions[0].reference:
            reference = pad_sequence([padded.new_tensor(d.reference) for d in decisions], batch_first=True)
            kl = choice_kl(logprobs, reference, legal)
        taken = logprobs[range(len(decisions)), [decision.choice or 0 for decision in decisions]]
        return cls(taken, entropy(logprobs, legal), values, kl)

    @classmethod
    def join(cls, parts: Sequence["PolicyOutputs"]) -> "PolicyOutputs":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))


# Gets the readings of some steps of a minibatch, and those steps' places in it.
Objective = Callable[[PolicyOutputs, Sequence[int]], Loss]


class Policy(ABC):
    """On several workers, every worker makes the same calls with the same arguments."""

    is_expert = False  # True where the environment's expert acts for the agent
    continues_text = False  # True where a reply follows the prompt's last character, as in no chat

    @abstractmethod
    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        """Act in each situation, drawing from that situation's seed alone."""

    def demonstrate(self, situation: History, action: str, finished: bool = True) -> Decision:
        """Record someone else's action as this agent would have taken it."""
        return Decision(action, choice=index_of(action, situation.view))

    def pieces(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """The text of each token of a written action."""
        return ()

    def values(self, situations: Sequence[History]) -> list[float]:
        return [0.0] * len(situations)

    def annotate(self, steps: Sequence[Step]) -> list[Step]:
        """Add what only learning needs: the value after a cut reply, and the reference's view."""
        return list(steps)

    def calibrate(self, situations: Sequence[History]) -> None:
        """Even out the starting policy on these first observations."""
        raise UsageError("policy.calibrate needs policy.kind=language")

    def frozen(self) -> AbstractContextManager[object]:
        """Inside it the weights stand still."""
        return nullcontext()

    def update(
        self, steps: Sequence[Step], loss: Objective, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> dict[str, float]:
        """Make one optimiser step, and return the loss and its statistics."""
        raise UsageError("this policy.kind does not learn by policy gradients")

    def parameters(self) -> dict[str, nn.Parameter]:
        """All weights by name. Those of new heads start with "heads."."""
        return {}

    def stored(self) -> dict[str, Tensor]:
        """The tensors that training changes, which a checkpoint therefore holds."""
        return {name: weight for name, weight in self.parameters().items() if weight.requires_grad}

    def state(self) -> dict[str, Any]:
        """The rest of the policy, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""


def draw(logits: Tensor, seed: int, greedy: bool) -> tuple[int, tuple[float, ...]]:
    """Pick one of [C] logits, and give every candidate's log-probability."""
    logprobs = logits.float().log_softmax(-1)
    if logprobs.isnan().any():
        raise SaysoError("the policy's scores are not finite. A lower optimizer.lr usually cures this.")
    weights = logprobs.exp().tolist()
    choice = (
        int(logprobs.argmax()) if greedy else random.Random(seed).choices(range(len(weights)), weights)[0]
    )
    return choice, tuple(logprobs.tolist())


def index_of(action: str, view: View) -> int:
    if view.actions is None or action not in view.actions:
        raise UsageError(f"the demonstrated action {action!r} is not among the candidates {view.actions}")
    return view.actions.index(action)
