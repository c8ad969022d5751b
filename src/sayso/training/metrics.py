"""What the logs say about an update's episodes. docs/runs.md lists the keys."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, pstdev
from typing import Any

from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.rollouts.records import Json, episode_line
from sayso.rollouts.runner import RolloutRunner
from sayso.seeds import derive_seed, training_seed
from sayso.training.evaluation import LONGEST_EARLY_EPISODE, play
from sayso.types import Batch, Episode

Metrics = dict[str, Any]


def with_statistics(line: Metrics, stats: Metrics) -> Metrics:
    """Add the learner's figures. A statistic of the user's loss may not take the place of another."""
    if taken := line.keys() & stats.keys():
        raise UsageError(f"the loss has a statistic {min(taken)!r}, which sayso logs itself. Rename it.")
    return line | {"loss": 0.0} | stats


def episode_lines(batch: Batch, update: int, advantages: Sequence[float]) -> Iterator[Json]:
    """A line for each episode that ended. One that the update learned from whole has its mean advantage."""
    learned = {
        tuple(map(id, each.steps)): mean for each, mean in zip(batch.episodes, advantages, strict=False)
    }
    for episode in batch.ended:
        advantage = learned.get(tuple(map(id, episode.steps)))
        yield episode_line(episode, update) | (
            {} if advantage is None else {"advantage": round(advantage, 5)}
        )


def batch_metrics(batch: Batch) -> Metrics:
    """The figures of the episodes that ended in an update, and of the steps that it played."""
    ended = batch.ended
    metrics: Metrics = {"episodes": len(ended), "return": None, "success": None}
    if ended:
        returns = [episode.total_reward for episode in ended]
        metrics |= {"return": fmean(returns), "return_std": pstdev(returns)}
        metrics["success"] = fmean(episode.succeeded for episode in ended)
        if not all(episode.has_success for episode in ended):
            metrics["has_success"] = False
    return metrics | _group_metrics(ended) | _step_metrics(batch.played)


def _group_metrics(episodes: Sequence[Episode]) -> Metrics:
    members = defaultdict(list)
    for episode in episodes:
        members[episode.group].append(episode)
    groups = [group for group in members.values() if len(group) > 1]
    if not groups:
        return {}
    return {
        "flat_groups": fmean(len({each.total_reward for each in group}) == 1 for group in groups),
        "mixed_groups": fmean(len(set(map(_opening, group))) > 1 for group in groups),
    }


def _opening(episode: Episode) -> object:
    view = episode.steps[0].view
    return view.observation, view.goal, frozenset(view.actions or ())


def _step_metrics(episodes: Sequence[Episode]) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    for step in (step for episode in episodes for step in episode.steps):
        if step.decision.choice is None:
            values["reply_tokens"].append(step.decision.moves)
            values["cut_share"].append(not step.decision.finished)
        for name, value in step.metrics.items():
            values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


class LearningCurve:
    """Measures the playing policy without bias, as `policy_return` and `policy_success`.

    An update's own episodes serve while all of them are whole and the policy's. Where episodes outlast
    an update, those that end first are the short ones, often the wins. Then the policy plays
    `eval.episodes` whole ones now and then, and training takes at least as many steps in between.
    """

    def __init__(self, config: Config, open_runner: Callable[[], RolloutRunner]) -> None:
        self.config = config
        self.open_runner = open_runner
        self.outlasted = False  # whether any episode has outlasted an update
        self.due = 0  # the training steps at which to play again

    def measure(self, batch: Batch, steps: int, steered: bool) -> Metrics:
        """The figures for the weights that played `batch`. `steps` counts training's, with the batch's.

        A batch is `steered` if an expert played it, or if its source chose the levels or the goals.
        """
        if not batch.played:
            return {}
        is_whole = sum(len(episode.steps) for episode in batch.ended) == batch.steps
        self.outlasted |= not steered and (not is_whole or any(e.stop == "open" for e in batch.played))
        if not (self.outlasted or steered):
            return _curve_point(batch.ended) if batch.ended else {}
        if not self.config.eval.curve or steps < self.due:
            return {}
        levels = derive_seed(self.config.seed, "curve", steps)
        starts = [(training_seed(levels, number), levels) for number in range(self.config.eval.episodes)]
        if not (episodes := play(self.open_runner(), starts, steps)):
            self.due = max(2 * steps, LONGEST_EARLY_EPISODE * self.config.env.count)
            return {}
        self.due = steps + max(sum(len(episode.steps) for episode in episodes), steps // 10)
        return _curve_point(episodes)

    def state(self) -> dict[str, Any]:
        return {"outlasted": self.outlasted, "due": self.due}

    def restore(self, state: dict[str, Any]) -> None:
        self.outlasted, self.due = state.get("outlasted", False), state.get("due", 0)


def _curve_point(episodes: Sequence[Episode]) -> Metrics:
    point = {"policy_return": fmean(each.total_reward for each in episodes), "policy_episodes": len(episodes)}
    if all(episode.has_success for episode in episodes):
        point["policy_success"] = fmean(episode.succeeded for episode in episodes)
    return point
