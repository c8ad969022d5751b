"""What each worker does for `train` and `evaluate`."""

from contextlib import ExitStack, closing
from typing import Any

from sayso.commands.load import open_agent, starting_agent
from sayso.config.loading import plain
from sayso.config.schema import Config
from sayso.distributed.group import join
from sayso.envs.contract import EVALUATION_SEEDS
from sayso.report import write_report
from sayso.report.progress import progress
from sayso.report.trackers import open_trackers
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.runs.folder import RunFolder
from sayso.runs.source import ModelSource
from sayso.training import evaluation
from sayso.training.interrupts import interruptible
from sayso.training.trainer import Metrics, Trainer


def train_as_worker(config: Config) -> None:
    folder = RunFolder(str(config.output))
    with interruptible(), join(config.distributed.timeout) as group, ExitStack() as resources:
        if group.is_main:
            resources.enter_context(folder.locked())
        checkpoint = group.broadcast(folder.resumable(config) if group.is_main else None)
        if checkpoint is not None and checkpoint.state["update"] == config.updates:
            if group.is_main:
                folder.begin(config, checkpoint)
                write_report([folder.path])
                print(f"{folder.path} has all its {config.updates} updates. Raise `updates` to train on.")
            return
        if checkpoint is None:
            if group.is_main:
                folder.keep_start(RunFolder(config.model.name))
            group.gather(None)  # the others read that copy
        loop = Trainer(
            config, starting_agent(config, group, reference=config.algorithm.kl > 0), group, resources
        )
        if checkpoint is None:
            loop.start()
        else:
            loop.resume(checkpoint)
        if not group.is_main:
            loop.run(lambda metrics: None)
            return
        print(
            f"{folder.path}: {'resuming after' if loop.update else 'starting at'} update {loop.update}",
            flush=True,
        )
        trackers = open_trackers(
            config.log.trackers, folder.path, plain(config.model_dump()), loop.update + 1
        )
        watchers = [
            resources.enter_context(each) for each in (trackers, progress(loop.update, config.updates))
        ]

        def show(metrics: Metrics) -> None:
            for watcher in watchers:
                watcher(metrics)

        loop.run(show)
        write_report([folder.path])


def evaluate_as_worker(
    config: Config, *, origin: ModelSource, episodes: int, greedy: bool, writes: bool
) -> dict[str, Any]:
    # A greedy agent is not the policy whose KL training held down.
    with_kl = origin.checkpoint is not None and not greedy and (writes or config.algorithm.kl > 0)
    with join(config.distributed.timeout) as group:
        agent = open_agent(origin, group, reference=with_kl)
        with closing(Environments(config.env, min(episodes, config.env.count), group)) as envs:
            player = RolloutRunner(agent, envs, greedy=greedy)
            played = evaluation.play(player, EVALUATION_SEEDS, episodes, config.seed)
        return evaluation.summarise(played) | (evaluation.kl_summary(player, played) if with_kl else {})
