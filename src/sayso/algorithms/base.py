"""An algorithm is an advantage estimator plus a loss. These are the built-in ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from sayso.algorithms import credit
from sayso.config.schema import AlgorithmConfig
from sayso.errors import UsageError, one_of
from sayso.functional import clipped_policy_loss, clipped_value_loss
from sayso.importing import find_callable
from sayso.types import Episode

SourceName = Literal["groups", "segments", "demonstrations", "successes"]


@dataclass(frozen=True)
class Moves:
    """What a loss reads. Every field is [M], a number a move, and the first two carry gradients."""

    logprobs: Tensor
    values: Tensor
    old_logprobs: Tensor  # when the move was made
    old_values: Tensor
    advantages: Tensor
    returns: Tensor  # the value's target: the old value plus the advantage before whitening


def clipped_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    return clipped_policy_loss(moves.logprobs, moves.old_logprobs, moves.advantages, settings.clip)


def actor_critic_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    errors = clipped_value_loss(moves.values, moves.old_values, moves.returns, settings.value_clip)
    return clipped_loss(moves, settings) + settings.value_weight * errors


def imitation_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    return -moves.advantages * moves.logprobs


def imitate_or_avoid_loss(moves: Moves, settings: AlgorithmConfig) -> Tensor:
    """-log p of a move with a positive advantage, and -log(1 - p) of any other."""
    return -moves.logprobs.where(moves.advantages > 0, (1e-6 - moves.logprobs.expm1()).log())


@dataclass(frozen=True)
class Algorithm:
    """How episodes become a gradient. The learner adds the entropy bonus and the KL penalty.

    Attributes:
        advantages: gives each episode one number, or a list with one for each of its moves.
        loss: gives each move a loss, [M]. The learner minimises their mean.
        source: "groups" of whole episodes from one seed, "segments" of `algorithm.steps` steps,
            "demonstrations" from `data.path` or the environment's expert, or single steps drawn from the
            agent's own "successes".
        critic: whether the model gets a value head. Its advantages are whitened, and hold the KL penalty.
    """

    advantages: Callable[[Sequence[Episode], AlgorithmConfig], Sequence[float | Sequence[float]]]
    loss: Callable[[Moves, AlgorithmConfig], Tensor] = clipped_loss
    source: SourceName = "groups"
    critic: bool = False

    def __post_init__(self) -> None:
        one_of("An Algorithm's source", self.source, get_args(SourceName))


BUILT_IN = {
    "ppo": Algorithm(credit.generalised, actor_critic_loss, "segments", critic=True),
    "grpo": Algorithm(credit.against_group),
    "rloo": Algorithm(credit.against_others),
    "gigpo": Algorithm(credit.against_group_and_state),
    "rft": Algorithm(credit.best_of_group, imitation_loss),
    "sft": Algorithm(credit.equal, imitation_loss, "demonstrations"),
    "self_imitation": Algorithm(credit.signs, imitate_or_avoid_loss, "successes"),
}
# These regress on Q-values, each with a learner of its own.
Q_LEARNING = ("ilql", "drrn")


def find_algorithm(name: str) -> Algorithm | None:
    """A built-in algorithm or the user's own, and None for Q-learning."""
    if name in BUILT_IN or name in Q_LEARNING:
        return BUILT_IN.get(name)
    if ":" not in name:
        known = ", ".join([*BUILT_IN, *Q_LEARNING])
        raise UsageError(f"algorithm.name: unknown algorithm {name!r}. Choose {known} or module:callable.")
    advice = f"algorithm.name: {name} must take no arguments and return a sayso.Algorithm"
    try:
        algorithm = find_callable(name, "algorithm.name")()
    except TypeError as error:
        raise UsageError(f"{advice} ({error})") from error
    if not isinstance(algorithm, Algorithm):
        raise UsageError(f"{advice}, not {type(algorithm).__name__}")
    return algorithm
