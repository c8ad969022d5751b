"""What each worker does for `train` and `evaluate`."""

from contextlib import ExitStack, closing
from typing import Any

from sayso.distributed.team import join
from sayso.envs.contract import EVALUATION_SEEDS
from sayso.report import write_report
from sayso.report.trackers import open_trackers
from sayso.training import evaluation
from sayso.training.config import Config
from sayso.training.environments import Environments
from sayso.training.interrupts import interruptible
from sayso.training.loop import Loop, Metrics
from sayso.training.origin import Origin
from sayso.training.progress import progress
from sayso.training.rollouts import Player
from sayso.training.run_folder import RunFolder
from sayso.training.settings import plain
from sayso.training.trained import open_agent, starting_agent


def train_as_worker(config: Config) -> None:
    folder = RunFolder(str(config.output))
    with interruptible(), join(config.distributed.timeout) as team, ExitStack() as resources:
        if team.leads:
            resources.enter_context(folder.locked())
        checkpoint = team.broadcast(folder.resumable(config) if team.leads else None)
        if checkpoint is not None and checkpoint.state["update"] == config.updates:
            if team.leads:
                folder.begin(config, checkpoint)
                write_report([folder.path])
                print(f"{folder.path} has all its {config.updates} updates. Raise `updates` to train on.")
            return
        if checkpoint is None:
            if team.leads:
                folder.keep_start(RunFolder(config.model.name))
            team.gather(None)  # the others read that copy
        loop = Loop(config, starting_agent(config, team, reference=config.algorithm.kl > 0), team, resources)
        if checkpoint is None:
            loop.start()
        else:
            loop.resume(checkpoint)
        if not team.leads:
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
    config: Config, *, origin: Origin, episodes: int, greedy: bool, writes: bool
) -> dict[str, Any]:
    # A greedy agent is not the policy whose KL training held down.
    with_kl = origin.checkpoint is not None and not greedy and (writes or config.algorithm.kl > 0)
    with join(config.distributed.timeout) as team:
        agent = open_agent(origin, team, reference=with_kl)
        with closing(Environments(config.env, min(episodes, config.env.count), team)) as envs:
            player = Player(agent, envs, greedy=greedy)
            played = evaluation.play(player, EVALUATION_SEEDS, episodes, config.seed)
        return evaluation.summarise(played) | (evaluation.kl_summary(player, played) if with_kl else {})
