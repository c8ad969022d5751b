"""The training loop: collect, learn, record."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import fmean
from typing import Any

from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.policies.base import Policy
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Batch
from sayso.runs.checkpoints import MOMENTS, Checkpoint, Snapshot
from sayso.runs.folder import EPISODES, METRICS, RunFolder
from sayso.seeds import VALIDATION_SEEDS, derive_seed, training_seed
from sayso.training import evaluation
from sayso.training.build import Stage, build_stages, environment_count
from sayso.training.checkpointing import copied, fingerprint, restore_weights
from sayso.training.interrupts import uninterrupted
from sayso.training.optimizer import ScheduledOptimizer

Metrics = dict[str, Any]


class Trainer:
    """Every worker runs all of it. The agent and the environments divide the work, and the leader writes."""

    def __init__(self, config: Config, agent: Policy, group: Group, resources: ExitStack) -> None:
        self.config = config
        self.agent = agent
        self.group = group
        self.folder = RunFolder(str(config.output))
        self.envs = resources.enter_context(
            closing(Environments(config.env, environment_count(config), group))
        )
        judged = min(config.eval.episodes, config.env.count) if config.eval.every else 0
        self.eval_envs = resources.enter_context(closing(Environments(config.env, judged, group)))
        self.optimiser = ScheduledOptimizer(agent.parameters(), config.optimizer)
        self.stages = build_stages(config, agent, self.envs, self.optimiser)
        self.starting_model = fingerprint(agent, group)
        self.prompts = self.envs.prompts_digest()
        self.update = 0  # completed so far
        self.steps = 0
        self.best: dict[str, Any] | None = None
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()

    def start(self) -> None:
        if self.config.algorithm.name == "ilql" or not self.stages[0].source.has_choices:
            self.agent.restore({})  # Losses on tokens know no offsets, which would undo what they teach.
        elif self.config.policy.calibrate:
            levels = derive_seed(self.config.seed, "calibration")
            starts = {index: (training_seed(levels, index), 0) for index in range(self.envs.count)}
            self.agent.calibrate(
                [game.situation for game in RolloutRunner(self.agent, self.envs).start(starts)]
            )
        if self.group.is_main:
            self.folder.begin(self.config, None)
            # The starting weights follow from the settings, so this first checkpoint holds none.
            self._save(Snapshot(self._state(), {}, {}))

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        self.update, self.steps, self.best = state["update"], state["steps"], state["best"]
        restore_weights(self.agent, checkpoint, self.group)
        self.optimiser.restore(checkpoint.tensors(MOMENTS))
        if self.update:
            self._stage(self.update - 1).source.restore(state["source"])
            self._stage(self.update - 1).learner.restore(state["learner"])
        if self.group.is_main:
            self.folder.begin(self.config, checkpoint)

    def run(self, show: Callable[[Metrics], None]) -> None:
        times = {"time_save": 0.0}
        try:
            while self.update < self.config.updates:
                stage = self._stage(self.update)
                with _timed(times, "time_rollout"), self.agent.frozen():
                    batch = stage.source.collect(self.update)
                with _timed(times, "time_learn"):
                    rate = self.optimiser.schedule(self.update)
                    stats = stage.learner.learn(batch.episodes, self.update)
                self.update += 1
                self.steps += batch.steps
                with _timed(times, "time_eval"):
                    stats |= self._evaluate()
                metrics = {**self._progress(batch), **stats, "lr": rate, **times}
                # A line is written before its checkpoint, so it reports the save before it.
                with _timed(times, "time_save"), uninterrupted():
                    self._record(metrics, batch)
                show(metrics)
        except (KeyboardInterrupt, Exception):
            if self.unsaved is not None:
                with uninterrupted():
                    self._save(self.unsaved)
            raise

    def _stage(self, update: int) -> Stage:
        return [stage for stage in self.stages if stage.start <= update][-1]

    def _progress(self, batch: Batch) -> Metrics:
        ended = batch.ended
        return {
            "update": self.update,
            "steps": self.steps,
            "episodes": len(ended),
            "return": fmean(episode.total_reward for episode in ended) if ended else None,
            "success": fmean(episode.succeeded for episode in ended) if ended else None,
        }

    def _evaluate(self) -> dict[str, float]:
        settings = self.config.eval
        if not settings.every or self.update % settings.every:
            return {}
        player = RolloutRunner(self.agent, self.eval_envs)
        found = evaluation.summarise(
            evaluation.play(player, VALIDATION_SEEDS, settings.episodes, self.config.seed)
        )
        # A mean over other levels is no measure for this one.
        if self.best and self.best.get("episodes", settings.episodes) != settings.episodes:
            self.best = None
        if self.best is None or found["return"] >= self.best["return"]:
            figures = {key: found[key] for key in ("return", "success", "episodes")}
            self.best = {"update": self.update, **figures}
        return {"eval_return": found["return"], "eval_success": found["success"]}

    def _record(self, metrics: Metrics, batch: Batch) -> None:
        if self.group.is_main:
            self.folder.append(EPISODES, (episode.to_line(self.update) for episode in batch.ended))
            self.folder.append(METRICS, [metrics])
        due = self.group.broadcast(self._checkpoint_due())
        if not (due or self.config.checkpoint.on_interrupt):
            return
        # The next update overwrites the weights, so an interrupt saves from this copy.
        self.unsaved = None
        tensors = copied(self.agent.stored(), self.group), copied(self.optimiser.moments(), self.group)
        if self.group.is_main:
            self.unsaved = Snapshot(self._state(), *tensors)
            if due:
                self._save(self.unsaved)

    def _checkpoint_due(self) -> bool:
        settings = self.config.checkpoint
        return (
            self.update == self.config.updates
            or (settings.every > 0 and self.update % settings.every == 0)
            or (settings.minutes is not None and time.monotonic() - self.saved_at >= 60 * settings.minutes)
            or (self.best is not None and self.best["update"] == self.update)
        )

    def _state(self) -> dict[str, Any]:
        stage = self._stage(max(self.update - 1, 0))
        return {
            "update": self.update,
            "steps": self.steps,
            "best": self.best,
            "starting_model": self.starting_model,
            "prompts": self.prompts,
            "agent": self.agent.state(),
            "source": stage.source.state(),
            "learner": stage.learner.state(),
            "logs": self.folder.log_sizes(),
        }

    def _save(self, snapshot: Snapshot) -> None:
        self.unsaved = None
        self.folder.sync_logs()
        self.folder.checkpoints.save(snapshot, self.config.checkpoint.keep)
        self.saved_at = time.monotonic()


@contextmanager
def _timed(times: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times[name] = round(time.perf_counter() - start, 3)
