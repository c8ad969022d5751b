"""The training loop: collect, learn, log and save."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from sayso.algorithms.base import Algorithm
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import Origin
from sayso.envs.tools import JOURNAL
from sayso.policies.base import Policy
from sayso.policies.server import open_server
from sayso.rollouts.datasets import check_problems_fit
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import restore_source, source_state
from sayso.runs.checkpoints import MOMENTS, Checkpoint, Snapshot
from sayso.runs.folder import EPISODES, METRICS, RunFolder
from sayso.seeds import derive_seed, training_seed
from sayso.training.build import Stage, build_stages, environment_count
from sayso.training.checkpointing import copied, fingerprint, keeps_copy, restore_weights, uninterrupted
from sayso.training.metrics import LearningCurve, Metrics, batch_metrics, episode_lines, with_statistics
from sayso.training.optimizer import ScheduledOptimizer
from sayso.training.validation import Validation
from sayso.types import Batch

TIMES = ("time_save", "time_rollout", "time_eval", "time_learn")


@dataclass(frozen=True)
class Played:
    """A batch, with what was known when it was played."""

    batch: Batch
    steps: int  # of the run, with this batch's
    curve: Metrics  # how good the weights that played it were


class Trainer:
    """Every worker runs the whole loop. The policy and environments divide the work, and rank 0 writes.

    `playing` is the policy that plays and its process group, where they are not those that learn.
    """

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        policy: Policy,
        group: Group,
        resources: ExitStack,
        playing: tuple[Policy, Group] | None = None,
    ) -> None:
        def open_runner(count: int) -> RolloutRunner:
            envs = Environments(config.env, count, actor_group, config.distributed.timeout)
            return RolloutRunner(self.actor, resources.enter_context(closing(envs)), origin=self._origin)

        self.config = config
        self.policy = policy
        self.group = group
        self.actor, actor_group = playing or (policy, group)
        if config.rollout.server:
            resources.enter_context(open_server(self.actor, config, actor_group))
        self.folder = RunFolder(str(config.output))
        self.runner = open_runner(environment_count(config, algorithm))
        check_problems_fit(policy, self.runner.envs)
        # The trained agent offers these without importing them, also if the run never plays.
        self.tools = self.runner.envs.reset({0: 0})[0][0].tools if config.env.kwargs.get("tools") else ()
        # Training's environments are in the middle of episodes, so measuring has its own.
        self.eval_runner = cache(lambda: open_runner(min(config.eval.episodes, config.env.count)))
        self.curve = LearningCurve(config, self.eval_runner)
        self.optimizer = ScheduledOptimizer(policy.parameters(), config.optimizer)
        self.stages = build_stages(config, algorithm, policy, self.runner, self.optimizer.adam)
        logs = self.folder if group.is_main else None
        self.validation = Validation(config, algorithm, self.stages[0].source, self.eval_runner, logs)
        self.identity = {
            "starting_model": fingerprint(policy, group),
            "prompts": self.runner.envs.fingerprint(),
        }
        self.update = 0  # completed so far
        self.playing = 0  # the update for which episodes are being played
        self.steps = 0
        self.keeps_copy = keeps_copy(policy, config.checkpoint)
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()
        self.times = dict.fromkeys(TIMES, 0.0)  # seconds since the last line of metrics

    def run(self, show: Callable[[Metrics], object]) -> None:
        """Train until the run has `updates` updates, or until `show` returns True for an update's metrics."""
        try:
            if not self.update:
                self._validate(at_end=True)
            while self.update < self.config.updates:
                batch, metrics = self._train_one_update()
                with self._timed("time_save"), uninterrupted():
                    self._log(metrics, batch)
                    saved = self.group.broadcast(self._checkpoint_due())
                    self._keep(save=saved)
                if self.group.broadcast(show(metrics) is True):
                    if not saved:
                        with uninterrupted():
                            self._keep(save=True)
                    self._validate(at_end=True)
                    break
        except BaseException:
            if self.unsaved is not None:
                with uninterrupted():
                    self._save(self.unsaved)
            raise

    def _train_one_update(self) -> tuple[Batch, Metrics]:
        self._hand_over()
        rate = self.optimizer.schedule(self.update)
        played, stats = self._play_and_learn()
        self.update, self.steps = self.update + 1, played.steps
        measured = played.curve | self._validate(at_end=self.update == self.config.updates)
        counts = {"update": self.update, "steps": self.steps} | batch_metrics(played.batch)
        times = {name: round(seconds, 3) for name, seconds in self.times.items()}
        self.times = dict.fromkeys(TIMES, 0.0)
        return played.batch, with_statistics(counts | measured | {"lr": rate} | times, stats)

    def _play_and_learn(self) -> tuple[Played, Metrics]:
        played = self._play(self.update, self.steps)
        return played, self._learn(played.batch)

    def _play(self, update: int, steps_before: int) -> Played:
        source, self.playing = self._stage(update).source, update
        with self._timed("time_rollout"), self.actor.frozen():
            batch = source.collect(update)
        steps = steps_before + batch.steps
        steered = source.steers or (source.runner.expert and not self.actor.is_expert)
        with self._timed("time_eval"):
            return Played(batch, steps, self.curve.measure(batch, steps, steered))

    def _learn(self, batch: Batch) -> Metrics:
        learner = self._stage(self.update).learner
        with self._timed("time_learn"):
            return learner.learn(batch.episodes, self.update) if learner and batch.episodes else {}

    def _hand_over(self) -> None:
        """Give the present weights to whatever plays with a copy of them."""
        if self.actor.server:
            self.actor.server.follow(self.update)

    def _origin(self) -> Origin:
        return Origin(self.playing, self.config.updates, str(self.folder.path.absolute() / JOURNAL))

    def _stage(self, update: int) -> Stage:
        return [stage for stage in self.stages if stage.start <= update][-1]

    def _last_played(self) -> int:
        """The number of the last update whose batch has been played, counted from 0."""
        return max(self.update - 1, 0)

    def _validate(self, *, at_end: bool) -> Metrics:
        if not self.validation.is_due(self.update, at_end=at_end):
            return {}
        self._hand_over()
        self.playing = self.update
        with self._timed("time_eval"):
            return self.validation.measure(self.update, self.steps)

    # Starting, resuming and saving

    def start(self) -> None:
        """Begin a new run."""
        if not (self.policy.takes_calibration and self.stages[0].source.has_choices):
            self.policy.clear_calibration()  # a loss on tokens does not see the offsets
        elif self.config.policy.calibrate:
            levels = derive_seed(self.config.seed, "calibration")
            starts = {index: (training_seed(levels, index), 0) for index in range(self.runner.envs.count)}
            self.policy.calibrate([episode.history for episode in self.runner.start(starts)])
        if self.group.is_main:
            self.folder.begin(self.config, None)
            # The starting weights follow from the settings, so this first checkpoint holds none.
            self._save(Snapshot(self._state(), {}, {}))

    def resume(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint."""
        state = checkpoint.state
        self.update, self.steps, self.validation.best = state["update"], state["steps"], state["best"]
        restore_weights(self.policy, checkpoint, self.group)
        self.optimizer.load_state_dict(checkpoint.tensors(MOMENTS))
        self.curve.restore(state.get("curve", {}))
        if self.update:
            restore_source(self._stage(self._last_played()).source, state["source"])
            if learner := self._stage(self.update - 1).learner:
                learner.restore(state["learner"])
        if self.group.is_main:
            self.folder.begin(self.config, checkpoint)

    def _log(self, metrics: Metrics, batch: Batch) -> None:
        if self.group.is_main:
            learner = self._stage(self.update - 1).learner
            advantages = learner.episode_advantages if learner else []
            self.folder.append(EPISODES, episode_lines(batch, self.update, advantages))
            self.folder.append(METRICS, [metrics])

    def _keep(self, *, save: bool) -> None:
        """Copy the run as it is now, since the next update overwrites the weights. An interrupt saves it."""
        if not (save or self.keeps_copy):
            return
        self.unsaved = None
        tensors = copied(self.policy.stored(), self.group), copied(self.optimizer.state_dict(), self.group)
        if self.group.is_main:
            self.unsaved = Snapshot(self._state(), *tensors)
            if save:
                self._save(self.unsaved)
                (self.folder.path / JOURNAL).unlink(missing_ok=True)

    def _checkpoint_due(self) -> bool:
        settings, best = self.config.checkpoint, self.validation.best
        return (
            self.update == self.config.updates
            or (settings.every > 0 and self.update % settings.every == 0)
            or (settings.minutes is not None and time.monotonic() - self.saved_at >= 60 * settings.minutes)
            or (best is not None and best["update"] == self.update)
        )

    def _state(self) -> dict[str, Any]:
        learner = self._stage(max(self.update - 1, 0)).learner
        return {
            "update": self.update,
            "steps": self.steps,
            "best": self.validation.best,
            **self.identity,
            "agent": self.policy.state(),
            "source": source_state(self._stage(self._last_played()).source),
            "learner": learner.state() if learner else {},
            "curve": self.curve.state(),
            "logs": self.folder.log_sizes(),
        } | ({"tools": list(self.tools)} if self.tools else {})

    def _save(self, snapshot: Snapshot) -> None:
        self.unsaved = None
        self.folder.sync_logs()
        self.folder.checkpoints.save(snapshot, self.config.checkpoint.keep)
        self.saved_at = time.monotonic()

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.times[name] += time.perf_counter() - start
