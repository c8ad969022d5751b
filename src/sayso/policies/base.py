"""What the trainer needs of a policy, whether or not it is a language model."""

import copy
import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import View
from sayso.errors import SaysoError, UsageError
from sayso.functional import choice_kl, choice_logprobs, entropy
from sayso.model import LanguageModel
from sayso.model.adapters import sharing
from sayso.model.gradients import GradientStep
from sayso.seeds import derive_seed
from sayso.types import Decision, History, Step

if TYPE_CHECKING:
    from sayso.policies.server import Server

MOST_ACTIONS = 64  # for a head that has an output for each place in the list of actions
REMEMBERED_STEPS = 256  # by `policy.repeat_penalty`


@dataclass(frozen=True)
class PolicyOutputs:
    """The present policy on recorded moves. Every field is [M], a number for each move, with gradients."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor  # 0 without a critic
    kl: Tensor  # to the reference; 0 without one

    @classmethod
    def of_choices(cls, logits: Sequence[Tensor], values: Tensor, decisions: Sequence[Decision]) -> Self:
        """The outputs for chosen actions. `logits` holds one [C] for each decision, and `values` is [M]."""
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
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __getitem__(self, moves: slice) -> Self:
        return type(self)(*(column[moves] for column in vars(self).values()))


class Policy(ABC):
    """Acts in environments, and evaluates recorded moves. Every worker makes the same calls."""

    learns = True  # False if it has no weights
    writes = False  # True if it can act where the environment offers no candidates
    is_expert = False  # True if the environment's expert acts for it
    has_critic = False
    takes_calibration = True
    continues_text = False  # True if a reply directly follows its prompt's text, as it does outside a chat
    version: int | None = None  # of a copy that plays with a lag: how many updates its weights have had
    rescores = False  # True if it has `rescore`
    config: Config | None = None
    reference: LanguageModel | None = None
    server: "Server | None" = None  # samples in its place
    date: str | None = None  # the day that chat templates print throughout the run

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse settings that this kind of policy cannot work with, before anything loads."""

    @classmethod
    def check_view(cls, config: Config, view: View) -> None:
        """Refuse an environment whose first view this kind of policy cannot act on."""
        if view.actions is None and not cls.writes:
            kind, env = config.policy.kind, config.env.id
            raise UsageError(f'policy.kind={kind} chooses from info["actions"], which {env} does not give')

    @classmethod
    def build(cls, config: Config, group: Group, *, critic: bool, reference: bool, **model: Any) -> Self:
        """The policy as training starts. `model` may replace the model and tokenizer of `model.name`."""
        return cls()

    def with_prompt(self, config: Config) -> Self:
        """A policy with the same weights, which reads the prompt that `config` describes."""
        return self

    def playing_copy(self, group: Group, playing: Group) -> Self:
        """A copy that works on another group. It shares settings and frozen weights, and has no reference."""
        changing = self.stored()
        frozen = [weight for name, weight in self.parameters().items() if name not in changing]
        # The settings' kwargs may hold clients and whole models.
        settings = [self.config, *vars(self.config).values()] if self.config else []
        swaps = {id(group): playing, id(self.reference): None}
        return copy.deepcopy(self, sharing(*frozen, *settings) | swaps)

    # Acting

    @abstractmethod
    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        """Decide in each history, drawing from that history's seed alone."""

    def record(self, history: History, action: str, finished: bool = True) -> Decision:
        """Someone else's action, as the decision with which this policy would have taken it."""
        if history.view.actions is None or action not in history.view.actions:
            raise UsageError(
                f"the demonstrated action {action!r} is not among the candidates {history.view.actions}"
            )
        return Decision(action, choice=history.view.actions.index(action))

    def rescore(self, steps: Sequence[Step]) -> list[Decision]:
        """The decisions with their probabilities and values computed again, whatever was computed before."""
        raise NotImplementedError

    def room(self) -> float:
        """How many tokens of observations and actions the policy can read besides its prompt's own."""
        return math.inf

    def check_fits(self, history: History, decision: Decision | None = None) -> None:
        """Refuse a history, or the decision recorded in it, that is too long for the policy to read."""

    def pieces(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """The text of each token of a written action."""
        return ()

    def spelling(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """As `pieces`, with the spaces that SentencePiece leaves out of a token that stands alone."""
        return ()

    def values(self, histories: Sequence[History]) -> list[float]:
        """The critic's value of each history's last state."""
        return [0.0] * len(histories)

    def calibrate(self, histories: Sequence[History]) -> None:
        """Make the actions about equally likely in these first states."""

    def clear_calibration(self) -> None:
        """Undo `calibrate`, also that of an earlier run."""

    def frozen(self) -> AbstractContextManager[object]:
        """A context in which the weights stand still, so that work can be reused."""
        return nullcontext()

    # Learning

    def annotate(self, steps: Sequence[Step]) -> list[Step]:
        """Add the reference's log-probabilities, and the value after a cut reply."""
        return list(steps)

    def gradient_step(self, optimizer: torch.optim.Optimizer, max_norm: float | None) -> GradientStep:
        """A context that gathers the gradients of one minibatch, and steps when it ends."""
        return GradientStep(optimizer, max_norm)

    def microbatches(self, steps: Sequence[Step], together: Sequence[Hashable] | None) -> list[list[int]]:
        """This worker's positions in `steps`, in parts that fit one pass. Equal labels stay together."""
        return [list(range(len(steps)))]

    def evaluate(self, steps: Sequence[Step]) -> PolicyOutputs:
        """Run the policy on the steps' recorded moves, in order."""
        raise NotImplementedError

    # Saving

    def parameters(self) -> dict[str, nn.Parameter]:
        """All weights by name. Those of new heads start with "heads."."""
        return {}

    def stored(self) -> dict[str, Tensor]:
        """The tensors that training changes, which a checkpoint therefore holds."""
        return {name: weight for name, weight in self.parameters().items() if weight.requires_grad}

    def state(self) -> dict[str, Any]:
        """The rest of the policy, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what `state` gave."""


@contextmanager
def seeded(config: Config) -> Iterator[None]:
    """Make new weights depend on the run's seed alone, and keep the caller's random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(config.seed, "weights"))
        yield


def choose(history: History, logits: Tensor, greedy: bool, **known: Any) -> Decision:
    """Draw one of the view's candidates by their [C] logits. `known` fills the decision's other fields."""
    logprobs = logits.float().log_softmax(-1)
    if logprobs.isnan().any():
        raise SaysoError("the policy's scores are not finite. A lower optimizer.lr usually cures this.")
    if greedy:
        choice = int(logprobs.argmax())
    else:
        (choice,) = random.Random(history.seed).choices(range(len(logprobs)), logprobs.exp().tolist())
    action, distribution = candidates_of(history.view)[choice], tuple(logprobs.tolist())
    return Decision(
        action, choice=choice, distribution=distribution, logprobs=(distribution[choice],), **known
    )


def repeat_penalties(history: History, penalty: float) -> tuple[float, ...]:
    """A penalty for each time that a candidate was taken in this same state, and earned nothing."""
    view = history.view
    tried = Counter(
        step.decision.action
        for step in (history.steps[-REMEMBERED_STEPS:] if penalty else ())
        if step.reward <= 0 and (step.view.state, step.view.goal) == (view.state, view.goal)
    )
    return tuple(penalty * tried[action] for action in candidates_of(view)) if tried else ()


def candidates_of(view: View) -> tuple[str, ...]:
    """The view's actions, for a policy that cannot write."""
    if view.actions is None:
        raise UsageError('this policy.kind cannot write: it chooses from info["actions"], which is missing')
    return view.actions


def logits_by_place(outputs: Tensor, candidates: Sequence[str]) -> Tensor:
    """The first of a head's [MOST_ACTIONS] outputs, one for each candidate."""
    if len(candidates) > MOST_ACTIONS:
        raise UsageError(f"this policy.kind has outputs for {MOST_ACTIONS} actions, not {len(candidates)}")
    return outputs[: len(candidates)]
