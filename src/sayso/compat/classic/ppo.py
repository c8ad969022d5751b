"""PPO on replies, with the per-minibatch means of TRL and trlx. B counts replies and T positions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.compat.classic.engine import Engine
from sayso.compat.classic.sampling import Ids
from sayso.functional import clipped_policy_loss, clipped_value_loss, gae
from sayso.functional.losses import policy_is_clipped, value_is_clipped
from sayso.functional.statistics import masked_mean
from sayso.model import Loss, Output


@dataclass
class KLWeight:
    value: float


@dataclass(frozen=True)
class Replies:
    """Sampled replies, and what was known of them when they were sampled. The tensors are [B, T]."""

    contexts: list[Ids]
    tokens: list[Ids]
    starts: list[int]  # the position of each reply's first token
    mask: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor

    def take(self, rows: Sequence[int]) -> "Replies":
        columns = (getattr(self, field.name) for field in fields(self))
        picked: list[Any] = [
            c[list(rows)] if isinstance(c, Tensor) else [c[r] for r in rows] for c in columns
        ]
        return Replies(*picked)

    def targets(self, weight: float) -> list[Tensor]:
        """For each reply, [5, tokens]: its share of the mean, then the four columns that the loss reads."""
        shares = self.mask * (weight / self.mask.sum().clamp(min=1))
        columns = torch.stack([shares, self.logprobs, self.values, self.advantages, self.returns], dim=1)
        spans = zip(columns, self.starts, self.tokens, strict=True)
        return [row[:, start : start + len(tokens)] for row, start, tokens in spans]


class Measured(NamedTuple):
    """What the policy now makes of a minibatch, laid out as the minibatch is."""

    logprobs: Tensor
    values: Tensor
    entropy: Tensor | None = None


def lay_out(rows: Sequence[Tensor], starts: Sequence[int], width: int) -> Tensor:
    """Each row from its start, and zeros elsewhere: [B, width], on the CPU."""
    pairs = zip(rows, starts, strict=True)
    return torch.stack([pad(row.cpu(), (start, width - start - len(row))) for row, start in pairs])


def per_token(out: Output) -> dict[str, list[Tensor]]:
    """Each reply's log-probabilities, reductions and, if they were read, values before each token."""
    found = {name: [row for (row,) in rows] for name, rows in out.reduced.items()}
    found["logprobs"] = [row for (row,) in out.token_logprobs]
    if "value" in out.heads:
        found["values"] = [row[:-1, 0] for (row,) in out.heads["value"]]
    return found


@torch.no_grad()
def read(lm: Any, contexts: Sequence[Ids], replies: Sequence[Ids], **options: Any) -> dict[str, list[Tensor]]:
    return per_token(lm.forward(contexts, [[reply] for reply in replies], heads=(), **options))


def credit(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns. Both originals take the value after a reply to be 0, even where it was cut."""
    discounts = torch.full_like(values, gamma)
    advantages = gae(rewards, values, pad(values[:, 1:], (0, 1)), discounts, discounts * lam)
    return advantages, advantages + values


@torch.no_grad()
def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).nansum(-1)


class _Objective:
    """The weighted loss of some replies. It keeps what it saw of each, for the statistics."""

    def __init__(self, targets: list[Tensor], config: Any) -> None:
        self.targets = targets
        self.config = config
        self.seen: dict[tuple[str, int], list[float]] = {}

    def __call__(self, out: Output, indices: list[int], acts: bool = True) -> Loss:
        found = per_token(out)
        logprobs = torch.cat(found["logprobs"] if acts else found.pop("logprobs"))
        for name, rows in found.items():
            self.seen.update({(name, index): row.tolist() for index, row in zip(indices, rows, strict=True)})
        columns = torch.cat([self.targets[index] for index in indices], dim=1).to(logprobs.device)
        shares, old_logprobs, old_values, advantages, returns = columns
        terms = torch.zeros_like(shares)
        if acts:
            terms += clipped_policy_loss(logprobs, old_logprobs, advantages, self.config.cliprange)
        if "values" in found:
            errors = clipped_value_loss(
                torch.cat(found["values"]), old_values, returns, self.config.cliprange_value
            )
            terms += self.config.vf_coef * errors
        # The core divides by the sum of the counts.
        return Loss((terms * shares).sum() * len(self.targets), len(indices))

    def of_critic(self, out: Output, indices: list[int]) -> Loss:
        return self(out, indices, acts=False)


def backward(
    engine: Engine,
    minibatches: Sequence[Replies],
    weights: Sequence[float],
    config: Any,
    entropy: bool = False,
) -> list[Measured]:
    """Add the gradient of each minibatch's mean loss times its weight. Every process passes the same.

    `config` holds `cliprange`, `cliprange_value` and `vf_coef`.
    """
    contexts = [context for each in minibatches for context in each.contexts]
    candidates = [[tokens] for each in minibatches for tokens in each.tokens]
    targets = [row for each, weight in zip(minibatches, weights, strict=True) for row in each.targets(weight)]
    objective = _Objective(targets, config)
    reduce = {"entropy": _entropy} if entropy else None
    if engine.critic is engine.lm:
        engine.lm.backward(contexts, candidates, objective, token_heads=["value"], reduce=reduce)
    else:
        engine.lm.backward(contexts, candidates, objective, reduce=reduce)
        engine.critic.backward(contexts, candidates, objective.of_critic, token_heads=["value"])
    seen = {key: row for share in engine.group.gather(objective.seen) for key, row in share.items()}
    measured, first = [], 0
    for each in minibatches:
        rows = range(first, first + len(each.tokens))
        columns = (
            [torch.tensor(seen[name, row]) for row in rows] for name in Measured._fields[: 2 + entropy]
        )
        measured.append(Measured(*(lay_out(column, each.starts, each.mask.shape[1]) for column in columns)))
        first = rows.stop
    return measured


class Means(NamedTuple):
    """The statistics of a minibatch that both originals report."""

    policy: Tensor
    value: Tensor
    total: Tensor
    policy_clipped: Tensor
    value_clipped: Tensor
    value_error: Tensor
    ratio: Tensor


def means(old: Replies, new: Measured, config: Any) -> Means:
    acting = (new.logprobs, old.logprobs, old.advantages, config.cliprange)
    judging = (new.values, old.values, old.returns, config.cliprange_value)
    policy, value = clipped_policy_loss(*acting), clipped_value_loss(*judging)
    columns = (
        policy,
        value,
        policy + config.vf_coef * value,
        policy_is_clipped(*acting),
        value_is_clipped(*judging),
        (new.values - old.returns).square(),
        (new.logprobs - old.logprobs).exp(),
    )
    return Means(*(masked_mean(column, old.mask) for column in columns))
