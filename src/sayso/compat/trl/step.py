"""`PPOTrainer.step`, and the methods that it calls, with TRL's arguments and shapes.

B counts replies, T a padded row's tokens and V the vocabulary. Unless a method says otherwise, its tensors
are [B, T - 1], and column t belongs to the prediction of token t + 1.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding

from sayso.compat.classic import ppo
from sayso.compat.classic.engine import Accumulation, Engine
from sayso.compat.classic.ppo import Measured, Replies
from sayso.compat.names import is_hooked, is_overridden, refuse_overrides
from sayso.compat.trl import core
from sayso.compat.trl.batch import Lines, check_batch
from sayso.compat.trl.core import masked_mean, masked_var
from sayso.compat.trl.helpers import RunningMoments
from sayso.compat.trl.passes import PackedPasses, PaddedPasses, Stats
from sayso.compat.trl.ppo_config import PPOConfig
from sayso.errors import UsageError
from sayso.functional import kl_estimate, whiten
from sayso.functional.advantages import finite_rewards, on_last_token, scale_scores
from sayso.functional.statistics import Moments
from sayso.model.gradients import take_gradients
from sayso.model.packing.hf_forward import patched

# These take padded ids or all the logits, which the prefix tree never has.
_NEED_PADDED_ROWS = ("prepare_model_inputs", "batched_forward_pass", "train_minibatch", "loss")


@contextmanager
def _timed(stats: Stats, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    stats[f"time/ppo/{name}"] = time.perf_counter() - started


class PPOStep:
    """The half of `PPOTrainer` that learns. The other half builds these attributes."""

    config: PPOConfig
    model: Any
    ref_model: Any
    tokenizer: Any
    accelerator: Any
    optimizer: Any
    lr_scheduler: Any
    kl_ctl: Any
    running: RunningMoments
    data_collator: Callable[..., Any]
    optional_peft_ctx: Callable[[], Any]
    current_device: torch.device
    current_step: int
    is_distributed: bool
    is_encoder_decoder: bool
    is_peft_model: bool
    _engine: Engine
    _accumulation: Accumulation
    _loaded: dict[str, Any]  # what the engine runs

    def step(
        self,
        queries: list[Tensor],
        responses: list[Tensor],
        scores: list[Tensor],
        response_masks: list[Tensor] | None = None,
    ) -> Stats:
        """Train on one batch, and return its statistics."""
        config = self.config
        times: Stats = {}
        with _timed(times, "total"):
            queries, responses, scores, response_masks = self._step_safety_checker(
                config.batch_size, queries, responses, scores, response_masks
            )
            scaled = self._scaled(finite_rewards(torch.tensor([float(score) for score in scores])))
            passes = (PaddedPasses if self._needs_padded_rows() else PackedPasses)(self, queries, responses)
            with torch.no_grad():
                with _timed(times, "forward_pass"):
                    old = passes.measure(response_masks)
                with _timed(times, "compute_rewards"):
                    rewards, penalties, *kls = passes.rewards(scaled, old)  # TRL 0.7's gave no KL
                with _timed(times, "compute_advantages"):
                    values, advantages, returns = self.compute_advantages(old.values, rewards, old.masks)
            records: list[Stats] = []
            with _timed(times, "optimize_step"):
                for _ in range(config.ppo_epochs):
                    order = np.asarray(np.random.permutation(config.batch_size))
                    cuts = range(config.mini_batch_size, len(order), config.mini_batch_size)
                    minibatches = [rows.tolist() for rows in np.split(order, cuts)]
                    records += passes.train(minibatches, old._replace(values=values), advantages, returns)
                    if config.early_stopping and self._early_stop(records[-1]["policy/policykl"]):
                        break
            with _timed(times, "calc_stats"):
                stats = self.record_step_stats(
                    scores=scaled,
                    logprobs=old.logprobs,
                    ref_logprobs=old.ref_logprobs,
                    non_score_reward=penalties,
                    train_stats=_stacked(records),
                    kl_coef=self.kl_ctl.value,
                    masks=old.masks,
                    queries=queries,
                    responses=responses,
                    kls=kls[0] if kls else old.logprobs - old.ref_logprobs,
                )
                stats = _plain(self.gather_stats(stats) if self.is_distributed else stats)
        stats |= times | {"ppo/learning_rate": self.optimizer.param_groups[0]["lr"]}
        self.kl_ctl.update(stats["objective/kl"], config.batch_size * self._engine.group.size)
        self._after_step(float(scaled.mean()))
        return stats

    def _after_step(self, score: float) -> None:
        raise NotImplementedError

    def _needs_padded_rows(self) -> bool:
        """Whether the script has changed something that the prefix tree would pass by."""
        refuse_overrides(self)
        full = ("compute_rewards", "_kl_penalty") if self.config.kl_penalty == "full" else ()
        changed = [name for name in (*_NEED_PADDED_ROWS, *full) if is_overridden(self, name)]
        changed += sorted(self._replaced())
        changed += [
            f"{name}.forward"
            for name in ("model", "ref_model")
            if is_overridden(getattr(self, name), "forward")
        ]
        own = [f"replaced {name}" for name in changed]
        own += [f"put a hook on {name}" for name, part in self._parts().items() if is_hooked(part)]
        # All processes must run the model in one way, and a script may watch it in the main one alone.
        changes = sorted(set().union(*self._engine.group.gather(own)))
        if changes and self._engine.sharded:
            raise UsageError(
                f"The script has {' and '.join(changes)}, which needs whole weights. "
                "Use a launch file without sharding."
            )
        return bool(changes)

    def _parts(self) -> dict[str, Any]:
        names = ("model", "ref_model", "data_collator", "optional_peft_ctx")
        inner = (("model", "pretrained_model"), ("model", "v_head"), ("ref_model", "pretrained_model"))
        parts = {name: getattr(self, name) for name in names}
        return parts | {f"{owner}.{name}": getattr(parts[owner], name, None) for owner, name in inner}

    def _replaced(self) -> set[str]:
        return {name for name, part in self._parts().items() if part is not self._loaded[name]}

    def _share_accumulation(self) -> None:
        """Tell accelerate's one global state, which a script's own `train_minibatch` follows."""
        self.accelerator.scaler = None  # sayso never computes in float16
        settings = {"num_steps": self._accumulation.size, "sync_with_dataloader": False}
        self.accelerator.gradient_state.plugin_kwargs.update(settings)

    def _step_safety_checker(
        self, batch_size: int, queries: Any, responses: Any, scores: Any, masks: Any = None
    ) -> tuple[Any, ...]:
        check_batch(batch_size, queries=queries, responses=responses, scores=scores, response_masks=masks)
        given = (queries, responses, [score.detach().squeeze() for score in scores], masks)
        return tuple(rows and [row.to(self.current_device) for row in rows] for rows in given)

    def _scaled(self, scores: Tensor) -> Tensor:
        if self.config.use_score_scaling:
            self.running.update(scores)
            scores = scale_scores(scores, self.running.seen, centre=self.config.use_score_norm)
        clip = self.config.score_clip
        return (scores if clip is None else scores.clamp(-clip, clip)).to(self.current_device)

    @property
    def _pads_left(self) -> bool:
        return getattr(self.tokenizer, "padding_side", None) == "left" and not self.is_encoder_decoder

    def _collate(self, rows: Sequence[dict[str, Tensor]]) -> BatchEncoding:
        side = "left" if self._pads_left else "right"
        fills = {"input_ids": self.tokenizer.pad_token_id or 0, "attention_mask": 0}
        return BatchEncoding(
            {key: pad_sequence([row[key] for row in rows], True, fill, side) for key, fill in fills.items()}
        )

    def prepare_model_inputs(self, queries: Sequence[Tensor], responses: Sequence[Tensor]) -> BatchEncoding:
        """The model's padded ids and masks, [B, T]."""
        lines = Lines(queries, responses, self._engine.start)
        sides = {"": lines.queries, "decoder_": lines.whole} if self.is_encoder_decoder else {"": lines.whole}
        inputs: dict[str, Tensor] = {}
        for prefix, rows in sides.items():
            features = [
                {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in map(torch.tensor, rows)
            ]
            collated = self.data_collator(features).items()
            inputs |= {prefix + name: x.to(self.current_device) for name, x in collated if name != "labels"}
        return BatchEncoding(inputs)

    def batched_forward_pass(
        self,
        model: Any,
        queries: Sequence[Tensor],
        responses: Sequence[Tensor],
        model_inputs: Any,
        return_logits: bool = False,
        response_masks: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Any, Tensor, Tensor]:
        """The log-probabilities, the logits [B, T - 1, V] if they are asked for, the values and the mask."""
        prefix, size = "decoder_" if self.is_encoder_decoder else "", self.config.mini_batch_size
        ids, padding = model_inputs[f"{prefix}input_ids"], model_inputs[f"{prefix}attention_mask"].argmax(1)
        network, parts = self._engine.lm.network, []
        asked = self.config.gradient_checkpointing or network.model_parts.wants_checkpointing
        recompute = asked and torch.is_grad_enabled()
        model.eval()
        for start in range(0, len(queries), size):
            rows = slice(start, start + size)
            with network.runner.running(
                lambda: patched([(self.model.config, "use_cache", False)]), recompute, None
            ):
                logits, _, values = model(**{name: tensor[rows] for name, tensor in model_inputs.items()})
            logprobs = core.logprobs_from_logits(logits[:, :-1], ids[rows, 1:])
            parts.append((logprobs, values[:, :-1], *([logits[:, :-1]] if return_logits else [])))
        logprobs, values, *kept = (torch.cat(column) for column in zip(*parts, strict=True))
        mask = Lines(queries, responses, self._engine.start).mask(
            padding.tolist(), ids.shape[1] - 1, response_masks
        )
        return logprobs, next(iter(kept), None), values, mask.to(ids.device)

    def compute_rewards(
        self, scores: Tensor, logprobs: Tensor, ref_logprobs: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's reward, its part without the score, and its KL. `scores` is [B].

        With `kl_penalty="full"`, both log-probabilities are [B, T - 1, V].
        """
        kls = [self._kl_penalty(*pair) for pair in zip(logprobs, ref_logprobs, strict=True)]
        return self._penalised(scores, torch.stack(kls), masks)

    def _kl_penalty(self, logprob: Tensor, ref_logprob: Tensor) -> Tensor:
        if self.config.kl_penalty == "full":
            return (logprob.exp() * (logprob - ref_logprob)).sum(-1)
        return kl_estimate(logprob, ref_logprob, self.config.kl_penalty)

    def _penalised(self, scores: Tensor, kls: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        penalties = -self.kl_ctl.value * kls
        return penalties + on_last_token(torch.as_tensor(scores).to(kls), masks), penalties, kls

    def compute_advantages(
        self, values: Tensor, rewards: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The masked values, the whitened advantages and the returns."""
        config, values = self.config, values * mask
        rewards = whiten(rewards, mask, keep_mean=True) if config.whiten_rewards else rewards * mask
        advantages, returns = ppo.advantages_and_returns(rewards, values, config.gamma, config.lam)
        return values, core.masked_whiten(advantages, mask).detach(), returns

    def train_minibatch(
        self,
        old_logprobs: Tensor,
        values: Tensor,
        logprobs: Tensor,
        logits: Tensor,
        vpreds: Tensor,
        mask: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> Stats:
        """Add the gradient of `loss`, and step the optimiser when enough minibatches have added theirs."""
        policy, value, stats = self.loss(
            old_logprobs, values, logits, vpreds, logprobs, mask, advantages, returns
        )
        ((policy + value) * self._accumulation.share).backward()
        parameters = list(self.model.parameters())
        if not any(weight.grad is not None and weight.grad.any() for weight in parameters):
            take_gradients(parameters)  # all were rejected, so not even momentum may move the weights
        self._accumulation.count()
        return stats

    def loss(
        self,
        old_logprobs: Tensor,
        values: Tensor,
        logits: Tensor,
        vpreds: Tensor,
        logprobs: Tensor,
        mask: Tensor,
        advantages: Tensor,
        returns: Tensor,
    ) -> tuple[Tensor, Tensor, Stats]:
        """The policy's loss, the value's loss times `vf_coef`, and the statistics of a minibatch."""
        old = Replies([], [], [], mask, old_logprobs, values, advantages, returns)
        new = Measured(logprobs, vpreds, core.entropy_from_logits(logits.detach()))
        means, (accepted, stats) = ppo.means(old, new, self.config), self._judged(old, new)
        return means.policy * accepted, means.value * self.config.vf_coef * accepted, stats

    def _judged(self, old: Replies, new: Measured) -> tuple[bool, Stats]:
        """Whether a minibatch stays below `ratio_threshold`, and its statistics."""
        means, threshold = ppo.means(old, new, self.config), self.config.ratio_threshold
        accepted = bool(means.ratio <= threshold)
        if not accepted:
            message = f"A minibatch's mean ratio, {means.ratio:.2f}, exceeds ratio_threshold={threshold}."
            warnings.warn(f"{message} It was skipped.", stacklevel=1)
        gaps = (new.logprobs - old.logprobs) * old.mask
        columns: Stats = {
            "policy/entropy": new.entropy,
            "policy/approxkl": gaps.square() / 2,
            "policy/policykl": -gaps,
            "policy/advantages_mean": old.advantages,
            "returns/mean": old.returns,
            "val/vpred": new.values,
            "val/mean": old.values,
        }
        stats = {
            **{f"loss/{name}": getattr(means, name) * accepted for name in ("policy", "value", "total")},
            **{name: masked_mean(column, old.mask) for name, column in columns.items()},
            "policy/clipfrac": means.policy_clipped,
            "policy/advantages": old.advantages,
            "policy/ratio": gaps.exp(),
            "returns/var": masked_var(old.returns, old.mask),
            "val/error": means.value_error,
            "val/clipfrac": means.value_clipped,
            "val/var": masked_var(old.values, old.mask),
        }
        return accepted, {name: value.detach() for name, value in stats.items()}

    def _early_stop(self, policykl: Tensor) -> bool:
        return fmean(self._engine.group.gather(float(policykl))) > 1.5 * self.config.target_kl

    def record_step_stats(self, kl_coef: float, **data: Any) -> Stats:
        """A step's statistics. `step` shows what `data` holds."""
        mask, scores = data["masks"], data["scores"]
        kl = (data["kls"] * mask).sum(1)
        if kl.mean() < -1:
            warnings.warn(
                f"The KL is negative ({kl.mean():.2f}), so the responses were not sampled from the whole "
                "policy. Check the generation arguments.",
                stacklevel=1,
            )
        stats = {
            "objective/kl": kl.mean(),
            "objective/kl_dist": kl,
            "objective/logprobs": data["logprobs"],
            "objective/ref_logprobs": data["ref_logprobs"],
            "objective/kl_coef": kl_coef,
            "objective/entropy": -(data["logprobs"] * mask).sum(1).mean(),
            "ppo/mean_non_score_reward": masked_mean(data["non_score_reward"], mask),
            "ppo/mean_scores": scores.mean(),
            "ppo/std_scores": torch.tensor(Moments.of(scores).deviation),
            **{f"ppo/{name}": rows.float().mean(0) for name, rows in data["train_stats"].items()},
        }
        for name in ("queries", "responses"):
            lengths = torch.tensor([len(row) for row in data[name]], dtype=torch.float32)
            moments = Moments.of(lengths)
            found = {"len_mean": moments.mean, "len_std": moments.deviation, "dist": lengths.numpy()}
            stats |= {f"tokens/{name}_{kind}": value for kind, value in found.items()}
        if {"ppo/val/error", "ppo/returns/var"} <= stats.keys():
            stats["ppo/val/var_explained"] = 1 - stats["ppo/val/error"] / (stats["ppo/returns/var"] or np.inf)
        return stats

    def gather_stats(self, stats: Stats) -> Stats:
        """Average the numbers over the processes. Arrays keep describing this process's batch."""
        numbers = {key: value for key, value in _plain(stats).items() if isinstance(value, float)}
        shares = self._engine.group.gather(numbers)
        means = {key: fmean(share[key] for share in shares) for key in numbers}
        return stats | {k: x if isinstance(stats[k], float) else torch.tensor(x) for k, x in means.items()}


def _stacked(records: Sequence[Stats]) -> Stats:
    """Each statistic of the minibatches, [minibatches, 1]. The two that keep every token are one long row."""
    stacked = core.stack_dicts(records)
    return stacked | {
        key: stacked[key].view(1, -1) for key in ("policy/advantages", "policy/ratio") if key in stacked
    }


def _plain(stats: Stats) -> Stats:
    """Floats and NumPy arrays. An array with a value for each row or token stays one, however short."""
    found = core.stats_to_np(stats)
    arrays = {key: found[key] for key in found if key.endswith(("_dist", "/advantages", "/ratio"))}
    return core.convert_to_scalar(found) | arrays
