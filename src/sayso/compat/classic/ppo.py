"""PPO on replies, with the per-minibatch means of TRL and trlx. B counts replies and T positions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.compat.classic.engine import Engine
from sayso.compat.classic.sampling import Ids
from sayso.functional import clipped_policy_loss, clipped_value_loss, gae, token_entropy
from sayso.functional.losses import policy_is_clipped, value_is_clipped
from sayso.functional.statistics import masked_mean
from sayso.model import Loss, Output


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

    def columns(self) -> list[Tensor]:
        """What the loss reads: the old log-probabilities and values, the advantages and the returns."""
        return [self.logprobs, self.values, self.advantages, self.returns]

    def targets(self, weight: float) -> list[Tensor]:
        """For each reply, [5, tokens]: its share of the mean, then `columns`."""
        shares = self.mask * (weight / self.mask.sum().clamp(min=1))
        columns = torch.stack([shares, *self.columns()], dim=1)
        spans = zip(columns, self.starts, self.tokens, strict=True)
        return [row[:, start : start + len(tokens)] for row, start, tokens in spans]


class Measured(NamedTuple):
    """The current policy's outputs for a minibatch, each [B, T]."""

    logprobs: Tensor
    values: Tensor
    entropy: Tensor | None = None


def lay_out(rows: Sequence[Tensor], starts: Sequence[int], width: int) -> Tensor:
    """Put each row at its start in a tensor of zeros, [B, width], on the CPU."""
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


def advantages_and_returns(
    rewards: Tensor, values: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """GAE over each reply. Both originals take the value after a reply to be 0, even where it was cut."""
    discounts = torch.full_like(values, gamma)
    advantages = gae(rewards, values, pad(values[:, 1:], (0, 1)), discounts, discounts * lam)
    return advantages, advantages + values


def _losses(
    logprobs: Tensor, values: Tensor, old: Sequence[Tensor], config: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's policy loss, value loss and their weighted sum. `old` is as `Replies.columns` gives it."""
    old_logprobs, old_values, advantages, returns = old
    policy = clipped_policy_loss(logprobs, old_logprobs, advantages, config.cliprange)
    value = clipped_value_loss(values, old_values, returns, config.cliprange_value)
    return policy, value, policy + config.vf_coef * value


class _Objective:
    """The weighted loss of some replies. It records what it saw of each, for the statistics."""

    def __init__(self, targets: list[Tensor], config: Any) -> None:
        self.targets = targets
        self.config = config
        self.seen: dict[tuple[str, int], list[float]] = {}

    def __call__(self, out: Output, indices: list[int], critic_only: bool = False) -> Loss:
        found = {name: rows for name, rows in per_token(out).items() if name == "values" or not critic_only}
        for name, rows in found.items():
            self.seen.update({(name, index): row.tolist() for index, row in zip(indices, rows, strict=True)})
        shares, *old = torch.cat([self.targets[index] for index in indices], dim=1).to(out.scores[0].device)
        # With a separate critic, a pass has only one of the two. The other's old value adds no gradient.
        logprobs = torch.cat(found["logprobs"]) if "logprobs" in found else old[0]
        values = torch.cat(found["values"]) if "values" in found else old[1]
        *_, total = _losses(logprobs, values, old, self.config)
        # The shares add up to a mean already, and `backward` will divide by the number of replies.
        return Loss((total * shares).sum() * len(self.targets), len(indices))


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
    reduce = {"entropy": torch.no_grad()(token_entropy)} if entropy else None
    if engine.critic is engine.lm:
        engine.lm.backward(contexts, candidates, objective, token_heads=["value"], reduce=reduce)
    else:
        engine.lm.backward(contexts, candidates, objective, reduce=reduce)
        engine.critic.backward(
            contexts, candidates, partial(objective, critic_only=True), token_heads=["value"]
        )
    seen = {key: row for share in engine.group.gather(objective.seen) for key, row in share.items()}
    names = ["logprobs", "values", "entropy"] if entropy else ["logprobs", "values"]
    measured, first = [], 0
    for each in minibatches:
        rows = range(first, first + len(each.tokens))
        columns = ([torch.tensor(seen[name, row]) for row in rows] for name in names)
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
    columns = (
        *_losses(new.logprobs, new.values, old.columns(), config),
        policy_is_clipped(new.logprobs, old.logprobs, old.advantages, config.cliprange),
        value_is_clipped(new.values, old.values, old.returns, config.cliprange_value),
        (new.values - old.returns).square(),
        (new.logprobs - old.logprobs).exp(),
    )
    return Means(*(masked_mean(column, old.mask) for column in columns))
