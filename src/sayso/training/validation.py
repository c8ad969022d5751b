"""Evaluation during training: every `eval.every` updates to choose the best, and at the run's two ends."""

from collections.abc import Callable
from typing import Any

from sayso.algorithms.base import Algorithm
from sayso.config.schema import Config
from sayso.envs.contract import VALIDATION_SEEDS
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Source
from sayso.runs.folder import RunFolder
from sayso.training import evaluation
from sayso.training.metrics import Metrics
from sayso.training.preferences import measure_pairs

FEWEST_MEASURED_UPDATES = 10  # a shorter run is a trial, which evaluations at its ends would slow too much


class Validation:
    """Measures the validation split. The worker that is given a folder logs the results there."""

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        source: Source,
        open_runner: Callable[[], RolloutRunner],
        folder: RunFolder | None,
    ) -> None:
        self.config, self.algorithm, self.source = config, algorithm, source
        self.open_runner, self.folder = open_runner, folder
        self.best: dict[str, Any] | None = None
        self.measured: int | None = None  # the update of the latest evaluation
        # A run that trains on data.path alone may have nothing to do with its environment.
        uses_env = not config.data.path or config.algorithm.clone_updates > 0
        has_measure = (source.runner.policy.learns and uses_env) or algorithm.score is not None
        self.measures_ends = config.eval.every > 0 or (
            config.eval.curve and has_measure and config.updates >= FEWEST_MEASURED_UPDATES
        )

    def is_due(self, update: int, *, at_end: bool) -> bool:
        return self.measured != update and (self._may_be_best(update) or (at_end and self.measures_ends))

    def measure(self, update: int, steps: int) -> Metrics:
        """Evaluate the present weights. Without `eval.every`, an episode of over `steps` gives no result."""
        settings, self.measured = self.config.eval, update
        if self.algorithm.score:
            found = measure_pairs(self.source, self.algorithm, "validation", settings.episodes)
        else:
            starts = evaluation.held_out_starts(VALIDATION_SEEDS, settings.episodes, self.config.seed)
            played = evaluation.play(self.open_runner(), starts, None if settings.every else steps)
            found = evaluation.summarise(played) if played else {}
        if found and self.folder:
            self.folder.note_evaluation(update, steps, "validation", found)
        return self._rank(update, found) if self._may_be_best(update) else {}

    def _may_be_best(self, update: int) -> bool:
        every = self.config.eval.every
        return every > 0 and update > 0 and update % every == 0

    def _rank(self, update: int, found: dict[str, Any]) -> Metrics:
        episodes = self.config.eval.episodes
        # After a change of eval.episodes the levels are others, and the old best cannot be compared.
        comparable = self.best if self.best and self.best["episodes"] == episodes else None
        ranked, other = ("accuracy", "margin") if self.algorithm.score else ("return", "success")
        if comparable is None or found[ranked] >= comparable[ranked]:
            self.best = {"update": update, ranked: found[ranked], other: found[other], "episodes": episodes}
        flag = {} if found.get("has_success", True) else {"has_success": False}
        return {f"eval_{ranked}": found[ranked], f"eval_{other}": found[other], **flag}
