"""What an algorithm is: a source of episodes, an advantage estimator and a loss."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from sayso.config.schema import AlgorithmConfig, Config
from sayso.envs.contract import View
from sayso.errors import one_of
from sayso.functional import clipped_policy_loss
from sayso.model import Loss
from sayso.rollouts.datasets import RewardedDataset, demonstrations
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Groups, Segments, Source
from sayso.types import Episode

if TYPE_CHECKING:
    from sayso.policies.base import Policy

MakeSource = Callable[[RolloutRunner, Config], Source]
SOURCES: dict[str, MakeSource] = {"groups": Groups, "segments": Segments, "demonstrations": demonstrations}


@dataclass(frozen=True)
class Moves:
    """What a loss reads. Every field is [M], a number for each move, and the first two carry gradients."""

    logprobs: Tensor
    values: Tensor
    old_logprobs: Tensor  # when the move was made
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the value's target: the old value plus the advantage before whitening
    reference_logprobs: Tensor  # 0 without a reference
    step: Tensor  # the number of its environment step, which for a written action is one reply
    episode: Tensor  # its place among the episodes that `advantages` was given
    group: Tensor  # that episode's `group`
    limit: Tensor  # the most moves that its step may have: `policy.max_new_tokens`, or 1 for a choice

    def sum_by(self, x: Tensor, index: Tensor) -> Tensor:
        """Sum `x` over the moves that share an index, such as `moves.step`: [M] to [K], by rising index."""
        distinct, places = index.unique(return_inverse=True)
        return x.new_zeros(len(distinct)).index_add(0, places, x)

    def mean_by(self, x: Tensor, index: Tensor) -> Tensor:
        """As `sum_by`, with means."""
        return self.sum_by(x, index) / self.sum_by(torch.ones_like(x), index)


def clipped_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    """PPO's clipped policy loss."""
    return clipped_policy_loss(moves.logprobs, moves.old_logprobs, moves.advantages, settings.clip)


@dataclass(frozen=True)
class Algorithm:
    """How episodes become a gradient. The learner adds the entropy bonus and the KL penalty.

    Attributes:
        advantages: gives each episode one number, or a list with one for each of its moves.
        loss: gives each move a loss, [M]. Or it gives a `Loss`: a sum, its divisor and statistics.
        source: "groups" of whole episodes from one seed, "segments" of `algorithm.steps` steps,
            "demonstrations" from `data.path` or the environment's expert, or what builds a `Source`.
        critic: whether the model gets a value head. Its advantages are whitened, and hold the KL penalty.
        reference: whether to load the reference even where `algorithm.kl` is 0.
        together: what one call of the loss always sees whole, on any number of workers.
        average: whether every "move" weighs the same in the loss, or every "step" however long it is.
            A `Loss` is already summed, so there it applies only to the entropy bonus and the KL penalty.
        check: refuses settings before the model loads.
        check_view: refuses an environment by its first view, before the model loads.
        policy: replaces `LanguagePolicy`, to add heads or to guide sampling as ILQL does.
        learner: replaces `PolicyLearner`, for an update that is no policy gradient.
        score: for an algorithm that learns from pairs, the reward that the policy gives each episode.
            Evaluation then compares those of held-out pairs, and plays nothing.
    """

    advantages: Callable[[Sequence[Episode], AlgorithmConfig], Iterable[float | Sequence[float]]]
    loss: Callable[[Moves, AlgorithmConfig], Tensor | Loss] = clipped_loss
    source: str | MakeSource = "groups"
    critic: bool = False
    reference: bool = False
    together: Literal["step", "episode", "group"] = "step"
    average: Literal["move", "step"] = "move"
    check: Callable[[Config], None] | None = None
    policy: "type[Policy] | None" = None
    learner: Callable[..., Any] | None = None
    score: "Callable[[Policy, Sequence[Episode]], list[float]] | None" = None
    check_view: Callable[[View], None] | None = None

    def __post_init__(self) -> None:
        if not callable(self.source):
            one_of("An Algorithm's source", self.source, SOURCES)
        one_of("An Algorithm's together", self.together, ("step", "episode", "group"))
        one_of("An Algorithm's average", self.average, ("move", "step"))

    @property
    def make_source(self) -> MakeSource:
        return self.source if callable(self.source) else SOURCES[self.source]

    @property
    def source_class(self) -> object:
        """What builds the source, without the arguments that a `partial` binds."""
        return self.make_source.func if isinstance(self.make_source, partial) else self.make_source

    @property
    def imitates(self) -> bool:
        return self.source == "demonstrations"

    @property
    def offline(self) -> bool:
        """Whether it learns from demonstrations, rewarded rows or pairs, and never from its own play."""
        return self.imitates or self.source is RewardedDataset or self.score is not None

    @property
    def on_policy(self) -> bool:
        """Whether it learns from the moves that the policy has just drawn."""
        return not self.imitates and getattr(self.source_class, "on_policy", True)


def no_advantages(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    """Weigh every episode by 1."""
    return [1.0] * len(episodes)


def returns_and_groups(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    """Each episode's return and the number of its group, both [N]."""
    returns = torch.tensor([episode.total_reward for episode in episodes], dtype=torch.float64)
    return returns, numbered([episode.group for episode in episodes])


def numbered(keys: Sequence[Hashable]) -> Tensor:
    """A number for each key, the same for equal keys."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])
