"""One `PPOTrainer.step`. Each process has a batch of its own, and all compute them together."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sayso.compat.classic import ppo
from sayso.compat.classic.engine import Accumulation, Engine
from sayso.compat.classic.ppo import KLWeight, Measured, Replies, lay_out
from sayso.compat.classic.sampling import Ids
from sayso.compat.trl.core import masked_whiten
from sayso.compat.trl.ppo_config import PPOConfig
from sayso.errors import UsageError
from sayso.functional import adapt_kl_weight, kl_estimate, whiten
from sayso.functional.advantages import finite_rewards, on_last_token, scale_scores
from sayso.functional.statistics import Moments, masked_mean, masked_variance
from sayso.model import gradients

Stats = dict[str, Any]


@dataclass(frozen=True)
class Batch:
    """The arguments of `PPOTrainer.step`, as plain lists."""

    queries: list[Ids]
    responses: list[Ids]  # as given, so an encoder-decoder's may begin with its start token
    generated: list[Ids]
    masks: list[Tensor]  # one value for each generated token
    scores: Tensor


def token_rows(name: str, tensors: Sequence[Any]) -> list[Ids]:
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim != 1:
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else "is no tensor"
            raise UsageError(f"{name}[{index}] {found}. It must be a tensor with one dimension.")
        if not len(tensor):
            raise UsageError(f"{name}[{index}] is empty. It needs at least one token.")
    return [tensor.tolist() for tensor in tensors]


def _score(index: int, score: Any) -> float:
    if not isinstance(score, Tensor) or score.shape not in ((), (1,)):
        raise UsageError(f"scores[{index}] must be a tensor of shape [] or [1], not {score!r:.60}.")
    return float(score.detach())


def check_batch(size: int, start: int | None, **given: Any) -> Batch:
    """Check the arguments of a step. `start` is the decoder's start token, or None for a causal model."""
    for name, rows in given.items():
        if rows is None and name == "response_masks":
            continue
        if not isinstance(rows, list):
            raise UsageError(f"{name} must be a list of tensors, not a {type(rows).__name__}.")
        if len(rows) != size:
            raise UsageError(f"{name} holds {len(rows)} tensors, but batch_size is {size}.")
    responses = token_rows("responses", given["responses"])
    masks = token_rows("response_masks", given["response_masks"] or []) or [[1] * len(r) for r in responses]
    generated = [response[response[0] == start :] for response in responses]
    for index, (mask, response) in enumerate(zip(masks, responses, strict=True)):
        if len(mask) != len(response):
            raise UsageError(f"response_masks[{index}] has {len(mask)} values for {len(response)} tokens.")
        if not generated[index]:
            raise UsageError(f"responses[{index}] is empty but for the decoder's start token.")
    return Batch(
        queries=token_rows("queries", given["queries"]),
        responses=responses,
        generated=generated,
        masks=[
            torch.tensor(mask[-len(tokens) :]).bool() for mask, tokens in zip(masks, generated, strict=True)
        ],
        scores=finite_rewards(torch.tensor([_score(*pair) for pair in enumerate(given["scores"])])),
    )


@contextmanager
def _timed(stats: Stats, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    stats[f"time/ppo/{name}"] = time.perf_counter() - started


class Stepper:
    """Turns a batch into advantages, trains on it for `ppo_epochs`, and gathers TRL's statistics."""

    def __init__(
        self, config: PPOConfig, engine: Engine, accumulation: Accumulation, kl_weight: KLWeight
    ) -> None:
        self.config = config
        self.engine = engine
        self.accumulation = accumulation
        self.kl_weight = kl_weight
        self.scores_seen = Moments()

    def step(self, batch: Batch) -> Stats:
        stats: Stats = {}
        with _timed(stats, "total"):
            replies = self._experience(batch, stats)
            with _timed(stats, "optimize_step"):
                records = self._optimise(replies)
            with _timed(stats, "calc_stats"):
                stats |= _lengths("queries", batch.queries) | _lengths("responses", batch.responses)
                stats |= self._over_processes(stats | _joined(records))
        stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / (stats["ppo/returns/var"] or np.inf)
        stats["ppo/learning_rate"] = self.accumulation.optimizer.param_groups[0]["lr"]
        self._control_kl(stats["objective/kl"])
        return stats

    def _scaled(self, scores: Tensor) -> Tensor:
        if self.config.use_score_scaling:
            self.scores_seen = sum(self.engine.group.gather(Moments.of(scores)), self.scores_seen)
            scores = scale_scores(scores, self.scores_seen, centre=self.config.use_score_norm)
        clip = self.config.score_clip
        return scores if clip is None else scores.clamp(-clip, clip)

    def _read(self, lines: list[tuple[Ids, Ids]]) -> list[dict[str, Tensor]]:
        contexts, tokens = zip(*lines, strict=True)
        engine, full = self.engine, self.config.kl_penalty == "full"
        found = ppo.read(
            engine.lm, contexts, tokens, token_heads=["value"], kl_to=engine.reference if full else None
        )
        found["reference"] = ppo.read(engine.reference, contexts, tokens)["logprobs"]
        return [{name: rows[index] for name, rows in found.items()} for index in range(len(lines))]

    def _forward(self, batch: Batch, starts: list[int]) -> dict[str, Tensor]:
        """Read [B, T] columns. For a causal model they cover the query too, as TRL's statistics do."""
        lines = [
            (query[: len(query) - start], query[len(query) - start :] + tokens)
            for query, tokens, start in zip(batch.queries, batch.generated, starts, strict=True)
        ]
        rows, width = self.engine.together(lines, self._read), max(len(tokens) for _, tokens in lines)
        return {name: lay_out([row[name] for row in rows], [0] * len(rows), width) for name in rows[0]}

    def _experience(self, batch: Batch, stats: Stats) -> Replies:
        config, scores = self.config, self._scaled(batch.scores)
        starts = [0 if self.engine.model.is_encoder_decoder else len(query) - 1 for query in batch.queries]
        with _timed(stats, "forward_pass"):
            found = self._forward(batch, starts)
        logprobs, reference = found["logprobs"], found["reference"]
        mask = lay_out(batch.masks, starts, logprobs.shape[1])
        with _timed(stats, "compute_rewards"):
            kl = mask * (
                found["kl"] if "kl" in found else kl_estimate(logprobs, reference, config.kl_penalty)
            )
            rewards = on_last_token(scores, mask) - self.kl_weight.value * kl
        with _timed(stats, "compute_advantages"):
            rewards = whiten(rewards, mask, keep_mean=True) if config.whiten_rewards else rewards
            values = found["values"] * mask
            advantages, returns = ppo.advantages_and_returns(rewards, values, config.gamma, config.lam)
            advantages = masked_whiten(advantages, mask)
        stats |= {
            "objective/kl": kl.sum(1).mean(),
            "objective/kl_dist": kl.sum(1),
            "objective/logprobs": logprobs,
            "objective/ref_logprobs": reference,
            "objective/kl_coef": self.kl_weight.value,
            "objective/entropy": -(logprobs * mask).sum(1).mean(),
            "ppo/mean_non_score_reward": -self.kl_weight.value * masked_mean(kl, mask),
            "ppo/mean_scores": scores.mean(),
            "ppo/std_scores": Moments.of(scores).deviation,
        }
        return Replies(batch.queries, batch.generated, starts, mask, logprobs, values, advantages, returns)

    def _optimise(self, replies: Replies) -> list[Stats]:
        config, records = self.config, []
        for _ in range(config.ppo_epochs):
            order = np.asarray(np.random.permutation(config.batch_size)).reshape(-1, config.mini_batch_size)
            for group in self.accumulation.groups([replies.take(rows) for rows in order.tolist()]):
                records += self.engine.together(group, self._backward)
                self.accumulation.count(len(group))
            if config.early_stopping:
                drift = fmean(self.engine.group.gather(records[-1]["ppo/policy/policykl"]))
                if drift > 1.5 * config.target_kl:
                    break
        return records

    def _backward(self, minibatches: list[Replies]) -> list[Stats]:
        """Add the minibatches' gradients. If one exceeds `ratio_threshold`, run the others again alone."""
        parameters, weight = (
            list(self.engine.model.parameters()),
            self.accumulation.share / self.engine.group.size,
        )
        earlier = gradients.take_gradients(parameters)
        measured = ppo.backward(
            self.engine, minibatches, [weight] * len(minibatches), self.config, entropy=True
        )
        records = [self._record(*pair) for pair in zip(minibatches, measured, strict=True)]
        kept = [each for each, record in zip(minibatches, records, strict=True) if record.pop("accepted")]
        if len(kept) < len(minibatches):
            gradients.take_gradients(parameters)
            if kept:
                ppo.backward(self.engine, kept, [weight] * len(kept), self.config)
        gradients.add_gradients(parameters, earlier)
        return records

    def _record(self, old: Replies, new: Measured) -> Stats:
        means, threshold = ppo.means(old, new, self.config), self.config.ratio_threshold
        accepted = bool(means.ratio <= threshold)
        if not accepted:
            message = f"A minibatch's mean ratio, {means.ratio:.2f}, exceeds ratio_threshold={threshold}."
            warnings.warn(f"{message} It was skipped.", stacklevel=1)
        gaps = (new.logprobs - old.logprobs) * old.mask
        columns: dict[str, Any] = {
            "policy/entropy": new.entropy,
            "policy/approxkl": gaps.square() / 2,
            "policy/policykl": -gaps,
            "policy/advantages_mean": old.advantages,
            "returns/mean": old.returns,
            "val/vpred": new.values,
            "val/mean": old.values,
        }
        return {
            "accepted": accepted,
            **{
                f"ppo/loss/{name}": getattr(means, name) if accepted else 0.0
                for name in ("policy", "value", "total")
            },
            **{f"ppo/{name}": masked_mean(column, old.mask) for name, column in columns.items()},
            "ppo/policy/clipfrac": means.policy_clipped,
            "ppo/policy/advantages": old.advantages.flatten(),
            "ppo/policy/ratio": gaps.exp().flatten(),
            "ppo/returns/var": masked_variance(old.returns, old.mask),
            "ppo/val/error": means.value_error,
            "ppo/val/clipfrac": means.value_clipped,
            "ppo/val/var": masked_variance(old.values, old.mask),
        }

    def _over_processes(self, stats: Stats) -> Stats:
        """Average the numbers over the processes. Arrays keep describing this process's batch."""
        arrays = {key: value.numpy() for key, value in stats.items() if np.ndim(value)}
        shares = self.engine.group.gather(
            {key: float(value) for key, value in stats.items() if key not in arrays}
        )
        return arrays | {key: fmean(share[key] for share in shares) for key in shares[0]}

    def _control_kl(self, kl: float) -> None:
        config, weight = self.config, self.kl_weight
        if kl < -1:
            warnings.warn(
                f"The KL is negative ({kl:.2f}), so the responses were not sampled from the whole policy. "
                "Check the generation arguments.",
                stacklevel=1,
            )
        if config.adap_kl_ctrl:
            samples = config.batch_size * self.engine.group.size
            weight.value = adapt_kl_weight(weight.value, kl, config.target, config.horizon, samples)


def _joined(records: Sequence[Stats]) -> Stats:
    columns = {key: [record[key] for record in records] for key in records[0]}
    return {
        key: torch.cat(column) if np.ndim(column[0]) else fmean(column) for key, column in columns.items()
    }


def _lengths(name: str, rows: Sequence[Ids]) -> Stats:
    lengths = torch.tensor([len(row) for row in rows], dtype=torch.float32)
    moments = Moments.of(lengths)
    found = {"len_mean": moments.mean, "len_std": moments.deviation, "dist": lengths}
    return {f"tokens/{name}_{kind}": value for kind, value in found.items()}
