"""Writing replies in all processes, and having the script's callbacks judge them in the main one."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from sayso.compat.classic.engine import Engine
from sayso.compat.classic.sampling import Guide, Ids, Settings
from sayso.compat.trlx.task import Task, checked_rewards
from sayso.compat.trlx.texts import Prompt, Reply, Texts
from sayso.errors import UsageError

Translate = Callable[[Mapping[str, Any]], tuple[Settings, Guide | None]]


class Sampler:
    """Samples and scores replies. Every process makes each call but `write` with the same arguments."""

    def __init__(self, engine: Engine, texts: Texts, task: Task, translate: Translate) -> None:
        self.engine, self.group, self.texts, self.task, self.translate = (
            engine,
            engine.group,
            texts,
            task,
            translate,
        )

    def write(self, prompts: Sequence[Ids], options: Mapping[str, Any], seeds: Any = None) -> list[Ids]:
        settings, guide = self.translate({"eos_token_id": self.texts.tokenizer.eos_token_id, **options})
        return self.engine.generate(prompts, settings, seeds=seeds, guide=guide)

    def replies(
        self,
        prompts: Sequence[Prompt],
        options: Mapping[str, Any],
        random: np.random.Generator,
        mark_end: bool,
    ) -> list[Reply]:
        """Sample a reply to each prompt, from its own seed, so that the number of processes is irrelevant."""
        seeds, size = random.integers(2**62, size=len(prompts)).tolist(), self.group.size
        own = slice(self.group.rank, None, size)
        shares = self.group.gather(self.write([prompt.ids for prompt in prompts[own]], options, seeds[own]))
        return [
            self.texts.reply(each, shares[i % size][i // size], mark_end) for i, each in enumerate(prompts)
        ]

    def _arguments(self, replies: Sequence[Reply]) -> dict[str, Any]:
        extra = {key: [reply.prompt.extra[key] for reply in replies] for key in replies[0].prompt.extra}
        return extra | self.texts.columns(replies)

    def rewards(self, replies: Sequence[Reply], texts_only: bool = False) -> list[Any]:
        """For each reply a float, or a list of per-token floats."""
        rewards = None
        if self.group.is_main and self.task.reward_fn:
            full = {**self._arguments(replies), "tokenizer": self.texts.tokenizer}
            found = self.task.reward_fn(**(self.texts.columns(replies) if texts_only else full))
            if not isinstance(found, Sequence) and not np.ndim(found):
                raise UsageError(
                    f"reward_fn must return a list with a reward for each sample, not {found!r:.60}."
                )
            if len(found) != len(replies):
                raise UsageError(f"reward_fn returned {len(found)} rewards for {len(replies)} samples.")
            rewards = checked_rewards("reward_fn", found, per_token=True)
        return self.group.broadcast(rewards) or []

    def metrics(self, replies: Sequence[Reply]) -> dict[str, float]:
        means = {}
        if self.group.is_main and self.task.metric_fn:
            found = self.task.metric_fn(**self._arguments(replies))
            try:
                means = {f"metrics/{name}": _mean(values) for name, values in found.items()}
            except (AttributeError, TypeError, ValueError) as error:
                raise UsageError(
                    f"metric_fn must return a dict of numbers or of lists of them: {error}"
                ) from error
        return self.group.broadcast(means)


def _mean(values: Any) -> float:
    plain = values.tolist() if hasattr(values, "tolist") else values
    return fmean([*map(_mean, plain)] or [np.nan]) if isinstance(plain, list | tuple) else float(plain)


def total(reward: Any) -> float:
    return sum(reward) if isinstance(reward, list) else reward
