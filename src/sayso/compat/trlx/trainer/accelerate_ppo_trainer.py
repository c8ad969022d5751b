"""trlx's PPO: each epoch collects rollouts, then makes several passes over them."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sayso.compat.classic import ppo
from sayso.compat.classic.ppo import Measured, Replies, lay_out
from sayso.compat.classic.sampling import Guide, Settings
from sayso.compat.launch.files import launch_settings
from sayso.compat.trlx.data.configs import ModelConfig, TRLConfig
from sayso.compat.trlx.data.method_configs import PPOConfig
from sayso.compat.trlx.models.modeling_ppo import AutoModelForCausalLMWithHydraValueHead
from sayso.compat.trlx.texts import Prompt, Reply
from sayso.compat.trlx.trainer.base import Stats, Trainer, averaged
from sayso.errors import UsageError
from sayso.functional import adapt_kl_weight, kl_estimate, whiten
from sayso.functional.statistics import Moments

__all__ = ["AcceleratePPOTrainer"]

Rollout = dict[str, list[Any]]  # under trlx's names: query_tensor, response_tensor, logprobs, values, rewards


@dataclass
class KLWeight:
    """`kl_ctl`. Its value is part of the progress, so that a resumed run has it."""

    held: dict[str, Any]

    @property
    def value(self) -> float:
        return self.held["kl_weight"]

    @value.setter
    def value(self, weight: float) -> None:
        self.held["kl_weight"] = float(weight)


class AcceleratePPOTrainer(Trainer):
    METHOD = PPOConfig
    NEEDS = ("reward_fn",)

    def __init__(self, config: TRLConfig, **kwargs: Any) -> None:
        if config.method.num_value_layers_unfrozen and launch_settings().shard:
            raise UsageError("method.num_value_layers_unfrozen is not supported with sharded weights.")
        super().__init__(config, **kwargs)
        self.engine.take_reference()
        self.progress.held = {
            "kl_weight": self.method.init_kl_coef,
            "scores": astuple(Moments()),
            "ref_std": self.method.ref_std,
            "chunks": 0,
        }

    @property
    def kl_ctl(self) -> KLWeight:
        return KLWeight(self.progress.held)

    def build_model(self, config: ModelConfig) -> Any:
        return AutoModelForCausalLMWithHydraValueHead.for_training(
            config,
            num_layers_unfrozen=config.num_layers_unfrozen,
            num_value_layers_unfrozen=self.method.num_value_layers_unfrozen,
        )

    def translate(self, options: Mapping[str, Any]) -> tuple[Settings, Guide | None]:
        return super().translate({"do_sample": True, **options})

    def collect(self) -> None:
        held, options = self.progress.held, self.method.gen_experience_kwargs or self.gen_kwargs
        rollouts: list[Rollout] = []
        records = []
        while len(rollouts) < self.method.num_rollouts * self.engine.group.size:
            random = self.random("rollouts", held["chunks"])
            replies = self.sampler.replies(self._next_chunk(), options, random, mark_end=True)
            found, stats = self._experience(replies)
            rollouts += found
            records.append(stats)
        stats = averaged(records)
        held |= {"rollouts": rollouts, "kl": stats.pop("kl")}
        stats |= {"policy/sqrt_kl": math.sqrt(max(held["kl"], 0)), "kl_ctl_value": held["kl_weight"]}
        self.reporter.log(stats, self.progress.step)
        if (folder := self.config.train.rollout_logging_dir) and self.engine.group.is_main:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"epoch-{self.progress.epoch}.json").write_text(json.dumps(rollouts))

    def _next_chunk(self) -> list[Prompt]:
        """The next prompts to sample for. Each pass over the prompts is shuffled afresh."""
        held, size = self.progress.held, int(self.method.chunk_size) * self.engine.group.size
        number, place = divmod(held["chunks"], math.ceil(len(self.prompts) / size))
        held["chunks"] += 1
        return [self.prompts[row] for row in self.shuffled(len(self.prompts), size, "prompts", number)[place]]

    def _experience(self, replies: Sequence[Reply]) -> tuple[list[Rollout], Stats]:
        engine, pairs = (
            self.engine,
            ([reply.prompt.ids for reply in replies], [reply.tokens for reply in replies]),
        )
        scores, stats = self._scores(replies)
        judged = ppo.read(engine.critic, *pairs, token_heads=["value"])
        acted = judged if engine.critic is engine.lm else ppo.read(engine.lm, *pairs)
        reference = ppo.read(engine.reference, *pairs)["logprobs"]
        rollouts, kl = [], 0.0
        columns = zip(replies, scores, acted["logprobs"], reference, judged["values"], strict=True)
        for reply, score, logprobs, reference_logprobs, values in columns:
            penalties = (
                self.progress.held["kl_weight"] * kl_estimate(logprobs, reference_logprobs, "kl").cpu()
            )
            # trlx's statistic takes the ratio this way round.
            kl += kl_estimate(reference_logprobs, logprobs, "k3").sum().item()
            found = {"logprobs": logprobs, "values": values, "rewards": score - penalties}
            ids = {"query_tensor": reply.prompt.ids, "response_tensor": reply.tokens}
            rollouts.append(ids | {name: column.tolist() for name, column in found.items()})
        return rollouts, stats | {
            "kl": kl / len(replies),
            "policy/kl_per_token": kl / sum(map(len, pairs[1])),
        }

    def _scores(self, replies: Sequence[Reply]) -> tuple[list[Tensor], Stats]:
        """For each reply, its tokens' scores: clipped, then scaled."""
        method, held = self.method, self.progress.held
        pairs = zip(self.sampler.rewards(replies), replies, strict=True)
        scores = [_on_tokens(reward, len(reply.tokens), method.cliprange_reward) for reward, reply in pairs]
        chunk = Moments.of(torch.stack([row.sum() for row in scores]))
        running = Moments(*held["scores"]) + chunk
        held["scores"] = astuple(running)
        if held["ref_std"] is None:
            held["ref_std"] = chunk.deviation
        # Scores that were all equal give no scale.
        scale = {"running": running.deviation, "ref": held["ref_std"]}.get(method.scale_reward) or 1
        stats = {
            "mean": chunk.mean,
            "std": chunk.deviation,
            "running_mean": running.mean,
            "running_std": running.deviation,
        }
        return [row / scale for row in scores], {
            f"rollout_scores/{name}": value for name, value in stats.items()
        }

    def batches(self) -> Sequence[Any]:
        rollouts, epoch = self.progress.held["rollouts"], self.progress.epoch
        passes = (
            self.shuffled(len(rollouts), self.batch_size, epoch, n) for n in range(self.method.ppo_epochs)
        )
        return [[rollouts[row] for row in rows] for batches in passes for rows in batches]

    def backward(self, batch: Any) -> Stats:
        size = self.minibatch_size
        minibatches = [self._minibatch(batch[start : start + size]) for start in range(0, len(batch), size)]
        weights = [self.accumulation.share / len(minibatches)] * len(minibatches)
        measured = ppo.backward(self.engine, minibatches, weights, self.method)
        stats = averaged(self._record(*pair) for pair in zip(minibatches, measured, strict=True))
        return stats | {"kl_ctl_value": self.progress.held["kl_weight"]}

    def _minibatch(self, rollouts: Sequence[Rollout]) -> Replies:
        contexts, tokens = ([each[name] for each in rollouts] for name in ("query_tensor", "response_tensor"))
        starts, width = [0] * len(rollouts), max(map(len, tokens))
        logprobs, values, rewards = (
            lay_out([torch.tensor(each[name]) for each in rollouts], starts, width)
            for name in ("logprobs", "values", "rewards")
        )
        mask = torch.arange(width) < torch.tensor([[len(row)] for row in tokens])
        advantages, returns = ppo.advantages_and_returns(rewards, values, self.method.gamma, self.method.lam)
        return Replies(contexts, tokens, starts, mask, logprobs, values, whiten(advantages, mask), returns)

    def _record(self, old: Replies, new: Measured) -> dict[str, Any]:
        means = ppo.means(old, new, self.method)
        record: dict[str, Any] = {
            "losses/total_loss": means.total,
            "losses/policy_loss": means.policy,
            "losses/value_loss": means.value,
            "policy/approx_kl": kl_estimate(old.logprobs, new.logprobs, "k3").mean(),
            "policy/clipfrac": means.policy_clipped,
            "values/clipfrac": means.value_clipped,
            "values/values_error": means.value_error,
            "ratio": means.ratio,
            "padding_percentage": 1 - old.mask.float().mean(),
        }
        for name, column in {"values": new.values, "old_values": old.values, "returns": old.returns}.items():
            real = column[old.mask]
            found = {"mean": real.mean(), "min": real.min(), "max": real.max(), "std": real.std(correction=0)}
            record |= {f"{name}/{kind}": value for kind, value in found.items()}
        return record

    def after_step(self) -> None:
        method, held = self.method, self.progress.held
        ends_pass = self.progress.batch % math.ceil(len(held["rollouts"]) / self.batch_size) == 0
        if ends_pass and method.target is not None:
            samples = self.config.train.batch_size
            held["kl_weight"] = adapt_kl_weight(
                held["kl_weight"], held["kl"], method.target, method.horizon, samples
            )


def _on_tokens(reward: Any, length: int, clip: float | None) -> Tensor:
    """A number goes to the last token. A list aligns from the first, and any surplus joins the last."""
    values = torch.tensor(reward if isinstance(reward, list) else [0.0] * (length - 1) + [reward])
    values = values.clamp(-clip, clip) if clip else values
    return torch.zeros(length).index_add(0, torch.arange(len(values)).clamp(max=length - 1), values)
