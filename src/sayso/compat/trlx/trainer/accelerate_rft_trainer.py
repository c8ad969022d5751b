"""Rejection fine-tuning: imitating the best of the model's own samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sayso.compat.classic.sampling import Ids
from sayso.compat.trlx.data.method_configs import RFTConfig
from sayso.compat.trlx.texts import Example
from sayso.compat.trlx.trainer.accelerate_sft_trainer import ExampleTrainer
from sayso.compat.trlx.trainer.sampler import total
from sayso.errors import UsageError

__all__ = ["AccelerateRFTTrainer", "RFTConfig"]

_MARGIN = 1e-3


class AccelerateRFTTrainer(ExampleTrainer):
    METHOD = RFTConfig
    NEEDS = ("reward_fn",)

    def prepare_data(self) -> None:
        if not (0 <= self.method.start_percentile <= 1 and 0 <= self.method.end_percentile <= 1):
            raise UsageError("method.start_percentile and method.end_percentile must be from 0 to 1.")

    def collect(self) -> None:
        if self.progress.epoch % self.method.n_improve_steps:
            return
        prompts = [prompt for prompt in self.prompts for _ in range(self.method.n_generations_per_prompt)]
        replies = self.sampler.replies(
            prompts, self.gen_kwargs, self.random("pool", self.progress.epoch), True
        )
        rewards = self.sampler.rewards(replies, texts_only=True)
        self.progress.held.setdefault("pool", []).extend(
            {"prompt": reply.prompt.ids, "tokens": reply.tokens, "text": reply.text, "score": total(reward)}
            for reply, reward in zip(replies, rewards, strict=True)
        )

    def batches(self) -> Sequence[Any]:
        method = self.method
        share = self.progress.epoch % method.n_improve_steps / method.n_improve_steps
        quantile = method.start_percentile + (method.end_percentile - method.start_percentile) * share
        best = select(self.progress.held["pool"], quantile)
        self.examples = [self._example(entry["prompt"], entry["tokens"]) for entry in best]
        return super().batches()

    def _example(self, prompt: Ids, tokens: Ids) -> Example:
        """A causal model learns the prompt too."""
        if not self.texts.seq2seq:
            prompt, tokens = prompt[:1], prompt[1:] + tokens
        return Example(prompt, tokens, [True] * len(tokens))

    def last_step(self, batches: int) -> int:
        return int(self.config.train.total_steps)  # epochs differ in length


def select(pool: Sequence[dict[str, Any]], quantile: float) -> list[dict[str, Any]]:
    """The distinct outputs that reach their prompt's threshold."""
    groups: dict[tuple[int, ...], list[dict[str, Any]]] = {}
    for entry in pool:
        groups.setdefault(tuple(entry["prompt"]), []).append(entry)
    thresholds = np.array(
        [np.quantile([entry["score"] for entry in group], quantile) for group in groups.values()]
    )
    # With few distinct scores, this leaves out the lowest and keeps the highest.
    thresholds = thresholds.clip(thresholds.min() + _MARGIN, thresholds.max() - _MARGIN)
    return [
        entry
        for group, threshold in zip(groups.values(), thresholds, strict=True)
        for entry in {entry["text"]: entry for entry in group if entry["score"] >= threshold}.values()
    ]
