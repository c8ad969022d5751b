"""The loop that trlx's four trainers share.

Every process holds the same data, with `batch_size` rows in a batch for each, and computes a share.
"""

import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from transformers import set_seed

from sayso.compat.classic.engine import Accumulation, Engine, make_accelerator
from sayso.compat.classic.sampling import Guide, Settings
from sayso.compat.names import refuse_overrides
from sayso.compat.trlx.data.configs import ModelConfig, TRLConfig
from sayso.compat.trlx.generation import joined, sweep, unpadded
from sayso.compat.trlx.models.base import PreTrainedModelWrapper
from sayso.compat.trlx.optimizers import build_optimizer
from sayso.compat.trlx.task import Task
from sayso.compat.trlx.texts import Prompt, Texts
from sayso.compat.trlx.trainer import saving
from sayso.compat.trlx.trainer.reporting import Reporter, available_tracker
from sayso.compat.trlx.trainer.sampler import Sampler, total
from sayso.errors import UsageError
from sayso.seeds import derive_seed

Stats = dict[str, float]


@dataclass
class Progress:
    """Where a run stands, as plain JSON. A resume needs only this, the weights and the optimiser."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # within the epoch
    best: float | None = None
    held: dict[str, Any] = field(default_factory=dict)  # the method's own: rollouts, a pool, the KL weight

    def next_epoch(self) -> None:
        self.epoch += 1
        self.batch = 0


class Trainer:
    """Collects, steps, evaluates and saves. A subclass supplies the batches and their loss."""

    METHOD: ClassVar[type]
    NEEDS: ClassVar[tuple[str, ...]]  # arguments of `train`
    KWARGS: ClassVar[tuple[str, ...]] = ()  # keys of train.trainer_kwargs

    def __init__(self, config: TRLConfig, *, task: Task | None = None, **others: Any) -> None:
        self._refuse_overrides()
        if task is None or others:
            raise UsageError(
                f"In sayso only trlx.train builds a trainer. Give it the data and the callbacks, and set "
                f"train.trainer to {type(self).__name__!r}. A subclass also needs @register_trainer."
            )
        self.config, self.method, self.task = config, config.method, task
        train = config.train
        folder = train.logging_dir or os.path.join(train.checkpoint_dir, "logs")
        self.accelerator = make_accelerator(available_tracker(train.tracker), {"project_dir": folder})
        self.texts = Texts(config, task.stop_sequences)
        self.tokenizer = self.texts.tokenizer
        self.batch_size = int(train.batch_size) * self.accelerator.num_processes
        self.evaluations = sweep(self.method.gen_kwargs)
        self.gen_kwargs = next(iter(self.evaluations.values()))
        self.prompts, self.eval_prompts = self._read_prompts()
        self.progress = Progress()
        self.prepare_data()

        set_seed(train.seed)  # new weights are the same in every process
        self.model = self.build_model(config.model)
        critic = getattr(self.model, "value_branch", None)
        self.engine = engine = Engine(
            self.model, self.tokenizer, self.accelerator, self.model.heads(), critic=critic
        )
        set_seed(train.seed + engine.group.rank)
        self.opt, self.scheduler = build_optimizer(config, engine)
        self.minibatch_size = int(train.minibatch_size or train.batch_size) * engine.group.size
        # A launch file counts minibatches, and an update takes whole batches.
        batches = math.ceil((engine.launch.accumulation or 1) * self.minibatch_size / self.batch_size)
        self.accumulation = Accumulation(engine, self.opt, batches, lambda: engine.launch.clip)
        each = self.minibatch_size // engine.group.size
        if engine.group.is_main:
            engine.launch.check_batch(each, batches * train.batch_size // each, engine.group.size)
        self.sampler = Sampler(engine, self.texts, task, self.translate)
        self.reporter = Reporter(config, self.accelerator)

    def _refuse_overrides(self) -> None:
        honoured = {"evaluate", "learn", "load", "save", "save_pretrained"}
        ours = [kind for kind in type(self).__mro__ if kind.__module__.startswith("sayso.")]
        refuse_overrides(self, {name for kind in ours for name in vars(kind) if name[0].islower()} - honoured)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse a new part where training would go on with the old one."""
        if name in ("model", "opt", "tokenizer") and vars(self).get(name, value) is not value:
            raise UsageError(
                f"The script replaces the trainer's {name}, which sayso cannot honour. Choose it in the "
                "config, or change it in place."
            )
        super().__setattr__(name, value)

    def prepare_data(self) -> None:
        """Tokenise and check what the method learns from, before the model is loaded."""

    def build_model(self, config: ModelConfig) -> Any:
        return PreTrainedModelWrapper.for_training(config)

    def translate(self, options: Mapping[str, Any]) -> tuple[Settings, Guide | None]:
        return Settings(self.engine.lm, options), None

    def collect(self) -> None:
        """Gather the epoch's experience into `progress.held`."""

    def batches(self) -> Sequence[Any]:
        """The epoch's batches. They depend on `progress` alone, so that a resumed run finds the same."""
        raise NotImplementedError

    def backward(self, batch: Any) -> Stats:
        """Add the gradient of the batch's loss, times `accumulation.share`."""
        raise NotImplementedError

    def after_step(self) -> None:
        """`progress` has counted the step."""

    def last_step(self, batches: int) -> int:
        return int(min(self.config.train.total_steps, self.config.train.epochs * batches))

    def random(self, *purpose: Any) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.config.train.seed, *purpose))

    def shuffled(self, count: int, size: int, *purpose: Any) -> list[list[int]]:
        order = self.random(*purpose).permutation(count).tolist()
        return [order[start : start + size] for start in range(0, count, size)]

    def _read_prompts(self) -> tuple[list[Prompt], list[Prompt]]:
        new_tokens = max(each.get("max_new_tokens") or 0 for each in self.evaluations.values())
        given, following = (None, 0) if "samples" in self.NEEDS else (self.task.prompts, new_tokens)
        prompts = self.texts.prompts("prompts", given or [""] * self.batch_size, following)
        held_out = self.task.eval_prompts and self.texts.prompts(
            "eval_prompts", self.task.eval_prompts, new_tokens
        )
        return prompts, held_out or prompts[: self.batch_size]

    def learn(self) -> None:
        train, progress = self.config.train, self.progress
        self._refuse_overrides()  # a subclass's constructor may have assigned some
        refuse_overrides(self.model, ("forward", "generate"))
        self.reporter.log(self.evaluate(), progress.step)
        while progress.epoch < train.epochs and progress.step < train.total_steps:
            if not progress.batch:
                self.collect()
            batches = self.batches()
            for batch in islice(
                batches, progress.batch, progress.batch + int(train.total_steps) - progress.step
            ):
                self._step(batch, self.last_step(len(batches)), len(batches))
            if not batches:
                progress.next_epoch()
        if self.accumulation.pending:
            self.accumulation.flush()
        if progress.step:
            self._review({}, progress.step, is_last=True)
        self.engine.refresh_whole_copy()
        self.reporter.close()

    def _step(self, batch: Any, last_step: int, batches: int) -> None:
        train, progress = self.config.train, self.progress
        started = time.perf_counter()
        stats = self.backward(batch)
        between = time.perf_counter()
        if self.accumulation.count():
            self.scheduler.step()
        stats |= {"time/forward": between - started, "time/backward": time.perf_counter() - between}
        stats["learning_rate_group_0"] = self.opt.param_groups[0]["lr"]
        progress.step += 1
        progress.batch += 1
        self.after_step()
        if progress.batch == batches:
            progress.next_epoch()
        if progress.step == train.total_steps or progress.epoch == train.epochs:
            self.reporter.log(stats, progress.step)
        else:
            self._review(stats, last_step, is_last=False)

    def _review(self, stats: Stats, last_step: int, is_last: bool) -> None:
        """Evaluate, log and save, where each is due."""
        train, progress = self.config.train, self.progress
        if is_last or progress.step % train.eval_interval == 0:
            stats |= self.evaluate()
            score = stats.get("reward/mean", stats.get("metrics/reward"))
            if train.save_best and score is not None and (progress.best is None or score > progress.best):
                progress.best = score
                self.save(Path(train.checkpoint_dir, "best_checkpoint"))
        self.reporter.log(stats, progress.step)
        if is_last or progress.step % train.checkpoint_interval == 0:
            self.save(Path(train.checkpoint_dir, f"checkpoint_{progress.step:0{len(str(last_step))}d}"))

    def evaluate(self) -> Stats:
        """Sample for `eval_prompts`, and judge the samples. Every process must call it."""
        stats: Stats = {"time/generate": 0.0}
        for suffix, options in self.evaluations.items():
            started, random = time.perf_counter(), self.random("evaluation", self.progress.step)
            replies = self.sampler.replies(self.eval_prompts, options, random, mark_end=False)
            stats["time/generate"] += time.perf_counter() - started
            rewards = [total(reward) for reward in self.sampler.rewards(replies)]
            found = ({"reward/mean": fmean(rewards)} if rewards else {}) | self.sampler.metrics(replies)
            found = {name + suffix: value for name, value in found.items()}
            self.reporter.show(self.progress.step, found, self.texts.columns(replies), f"samples{suffix}")
            stats |= found
        return stats

    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """[B, L] to [B, L + new tokens]. `options` go over the config's `gen_kwargs`."""
        written = self.sampler.write(unpadded(input_ids, attention_mask), {**self.gen_kwargs, **options})
        return joined(
            input_ids, written, self.engine.start, options.get("pad_token_id", self.tokenizer.pad_token_id)
        )

    generate_eval = generate

    def save_pretrained(self, directory: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """The main process writes the model and the tokenizer. It needs no other process."""
        if self.engine.group.is_main:
            directory = directory or Path(self.config.train.checkpoint_dir, "hf_model")
            self.model.save_pretrained(directory, **options)
            self.tokenizer.save_pretrained(directory)

    def save(self, directory: str | os.PathLike[str] | None = None) -> None:
        """Write a checkpoint. With sharded weights, every process must call it."""
        saving.save(self, Path(directory or self.config.train.checkpoint_dir))

    def load(self, directory: str | os.PathLike[str] | None = None) -> None:
        """Continue from a checkpoint, or from the weights in one of trlx's. Every process calls it."""
        saving.load(self, Path(directory or self.config.train.checkpoint_dir))


def averaged(records: Iterable[Mapping[str, Any]]) -> Stats:
    records = list(records)
    return {key: fmean(float(record[key]) for record in records) for key in records[0]}
