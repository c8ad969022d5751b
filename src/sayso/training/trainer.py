"""The training loop: collect, learn, log and save."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from typing import Any

from sayso.algorithms.base import Algorithm
from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.envs.contract import VALIDATION_SEEDS
from sayso.policies.base import Policy
from sayso.rollouts.datasets import check_problems_fit
from sayso.rollouts.environments import Environments
from sayso.rollouts.records import episode_line
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import restore_source, source_state
from sayso.runs.checkpoints import MOMENTS, Checkpoint, Snapshot
from sayso.runs.folder import EPISODES, METRICS, RunFolder
from sayso.seeds import derive_seed, training_seed
from sayso.training import evaluation
from sayso.training.build import Stage, build_stages, environment_count
from sayso.training.checkpointing import copied, fingerprint, keeps_copy, restore_weights, uninterrupted
from sayso.training.metrics import LearningCurve, Metrics, batch_metrics, joined
from sayso.training.optimizer import ScheduledOptimizer
from sayso.types import Batch


class Trainer:
    """Every worker runs the whole loop. The policy and environments divide the work, and rank 0 writes."""

    def __init__(
        self, config: Config, algorithm: Algorithm, policy: Policy, group: Group, resources: ExitStack
    ) -> None:
        def open_runner(count: int) -> RolloutRunner:
            envs = Environments(config.env, count, group, config.distributed.timeout)
            return RolloutRunner(policy, resources.enter_context(closing(envs)))

        self.config = config
        self.policy = policy
        self.group = group
        self.folder = RunFolder(str(config.output))
        self.runner = open_runner(environment_count(config, algorithm))
        check_problems_fit(policy, self.runner.envs.problems())
        # Training's environments are in the middle of episodes, so measuring has its own.
        self.eval_runner = cache(lambda: open_runner(min(config.eval.episodes, config.env.count)))
        self.curve = LearningCurve(config, self.eval_runner)
        self.optimizer = ScheduledOptimizer(policy.parameters(), config.optimizer)
        self.stages = build_stages(config, algorithm, self.runner, self.optimizer.adam)
        self.identity = {
            "starting_model": fingerprint(policy, group),
            "prompts": self.runner.envs.fingerprint(),
        }
        self.update = 0  # completed so far
        self.steps = 0
        self.best: dict[str, Any] | None = None
        self.keeps_copy = keeps_copy(policy, config.checkpoint)
        self.unsaved: Snapshot | None = None
        self.saved_at = time.monotonic()

    def run(self, show: Callable[[Metrics], None]) -> None:
        """Train until the run has `updates` updates, and call `show` with the metrics of each."""
        times = {"time_save": 0.0}  # an update is logged before it is saved, so this is the last one's
        try:
            while self.update < self.config.updates:
                batch, metrics = self._train_one_update(times)
                with _timed(times, "time_save"), uninterrupted():
                    self._record(metrics, batch)
                show(metrics)
        except (KeyboardInterrupt, Exception):
            if self.unsaved is not None:
                with uninterrupted():
                    self._save(self.unsaved)
            raise

    def _train_one_update(self, times: dict[str, float]) -> tuple[Batch, Metrics]:
        stage = self._stage(self.update)
        with _timed(times, "time_rollout"), self.policy.frozen():
            batch = stage.source.collect(self.update)
        self.steps += batch.steps
        with _timed(times, "time_eval"):
            expert_plays = stage.source.runner.expert and not self.policy.is_expert
            measured = self.curve.measure(batch, self.steps, expert_plays)
        with _timed(times, "time_learn"):
            rate = self.optimizer.schedule(self.update)
            stats = (
                stage.learner.learn(batch.episodes, self.update) if stage.learner and batch.episodes else {}
            )
        self.update += 1
        with _timed(times, "time_eval", before=times["time_eval"]):
            measured |= self._validate()
        counts = {"update": self.update, "steps": self.steps}
        return batch, joined(
            counts | batch_metrics(batch), {"loss": 0.0} | stats, measured, {"lr": rate}, times
        )

    def _stage(self, update: int) -> Stage:
        return [stage for stage in self.stages if stage.start <= update][-1]

    def _validate(self) -> Metrics:
        """Every `eval.every` updates, play the validation levels and note the best update."""
        settings = self.config.eval
        if not settings.every or self.update % settings.every:
            return {}
        played = evaluation.play(self.eval_runner(), VALIDATION_SEEDS, settings.episodes, self.config.seed)
        found = evaluation.summarise(played)
        # After a change of eval.episodes the levels are others, and the old best cannot be compared.
        comparable = self.best if self.best and self.best["episodes"] == settings.episodes else None
        if comparable is None or found["return"] >= comparable["return"]:
            self.best = {
                "update": self.update,
                **{key: found[key] for key in ("return", "success", "episodes")},
            }
        flag = {} if found["has_success"] else {"has_success": False}
        return {"eval_return": found["return"], "eval_success": found["success"], **flag}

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
        self.update, self.steps, self.best = state["update"], state["steps"], state["best"]
        restore_weights(self.policy, checkpoint, self.group)
        self.optimizer.load_state_dict(checkpoint.tensors(MOMENTS))
        self.curve.restore(state.get("curve", {}))
        if self.update:
            stage = self._stage(self.update - 1)
            restore_source(stage.source, state["source"])
            if stage.learner:
                stage.learner.restore(state["learner"])
        if self.group.is_main:
            self.folder.begin(self.config, checkpoint)

    def _record(self, metrics: Metrics, batch: Batch) -> None:
        """Log the update, and save it if a checkpoint is due."""
        if self.group.is_main:
            self.folder.append(EPISODES, (episode_line(episode, self.update) for episode in batch.ended))
            self.folder.append(METRICS, [metrics])
        due = self.group.broadcast(self._checkpoint_due())
        if not (due or self.keeps_copy):
            return
        # The next update overwrites the weights, so an interrupt saves from this copy.
        self.unsaved = None
        tensors = copied(self.policy.stored(), self.group), copied(self.optimizer.state_dict(), self.group)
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
            **self.identity,
            "agent": self.policy.state(),
            "source": source_state(stage.source),
            "learner": stage.learner.state() if stage.learner else {},
            "curve": self.curve.state(),
            "logs": self.folder.log_sizes(),
        }

    def _save(self, snapshot: Snapshot) -> None:
        self.unsaved = None
        self.folder.sync_logs()
        self.folder.checkpoints.save(snapshot, self.config.checkpoint.keep)
        self.saved_at = time.monotonic()


@contextmanager
def _timed(times: dict[str, float], name: str, before: float = 0.0) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times[name] = round(before + time.perf_counter() - start, 3)
