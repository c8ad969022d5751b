"""What a run's metrics say: the figures to show, and the signs that it is not learning."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

Metrics = dict[str, Any]

OUTCOMES = ("success", "return")
PATIENCE = 5  # how many updates in a row must show a fault; one unlucky batch is no finding
SOLVED = 0.9  # from this success on, equal returns and low entropy are what training aims at


def watched(line: Mapping[str, Any]) -> Metrics:
    """A line of metrics.jsonl as the terminal, the report and the trackers show it.

    `return`, `success` and `episodes` become those of whole episodes of the policy. The log's own are left
    out, since they count only the episodes that happened to end, or an expert's. So is an undefined success.
    """
    shown = {name: value for name, value in line.items() if value is not None}
    for name in (*OUTCOMES, "episodes"):
        shown.pop(name, None)
        if f"policy_{name}" in shown:
            shown[name] = shown.pop(f"policy_{name}")
    if not shown.pop("has_success", True):
        shown.pop("success", None)
        shown.pop("eval_success", None)
    return shown


class Watcher:
    """Makes a run's lines `watched`, in order. Once success is undefined, it stays so.

    Otherwise a batch whose returns all happen to be 0 would define it again.
    """

    def __init__(self, earlier: Iterable[Metrics] = ()) -> None:
        self.has_success = all(line.get("has_success", True) for line in earlier)

    def __call__(self, line: Metrics) -> Metrics:
        self.has_success = self.has_success and line.get("has_success", True)
        return watched(line | {"has_success": self.has_success})


@dataclass(frozen=True)
class Finding:
    update: int  # where it began
    sentence: str


def findings(lines: Iterable[Metrics]) -> list[Finding]:
    """The faults that a run's `watched` lines show, each once."""
    monitor = Monitor()
    return [finding for line in lines for finding in monitor.add(line)] + monitor.finish()


class Monitor:
    """Reads `watched` lines one at a time, and gives each finding as soon as it holds."""

    def __init__(self) -> None:
        self._untrained: Metrics = {}  # the first line with a return
        self._outcomes: deque[Metrics] = deque(maxlen=PATIENCE)  # the latest such lines
        self._peak_entropy = 0.0
        self._streaks: dict[str, list[int]] = {key: [] for key in _SENTENCES}  # a key leaves once it is found
        self._first: dict[str, list[Metrics]] = {key: [] for key in _SENTENCES}  # up to PATIENCE lines

    def add(self, line: Metrics) -> list[Finding]:
        if "grad_norm" in line and not line.keys() & {"ratio_error", "flat_groups"}:
            # This update imitated, which is meant to lower the entropy.
            line = {name: value for name, value in line.items() if name != "entropy"}
        if "return" in line:
            self._untrained = self._untrained or line
            self._outcomes.append(line)
        self._peak_entropy = max(self._peak_entropy, line.get("entropy", 0.0))
        found = []
        for key in [key for key in self._streaks if key in line]:
            self._first[key] = [*self._first[key], line][:PATIENCE]
            faulty = self._is_faulty(key, line[key])
            streak = self._streaks[key] = [*self._streaks[key], int(line["update"])] if faulty else []
            if len(streak) >= (1 if key == "mixed_groups" else PATIENCE):
                found.append(self._report(key, streak[0]))
        return found

    def finish(self) -> list[Finding]:
        """The findings of a run too short to show a fault PATIENCE times. It is judged by its means."""
        found = []
        for key in list(self._streaks):
            lines = self._first[key]
            if 0 < len(lines) < PATIENCE and self._is_faulty(key, fmean(line[key] for line in lines)):
                began = next(line["update"] for line in lines if self._is_faulty(key, line[key]))
                found.append(self._report(key, int(began)))
        return found

    def _report(self, key: str, update: int) -> Finding:
        del self._streaks[key]
        return Finding(update, _SENTENCES[key].format(update=update))

    def _is_faulty(self, key: str, value: float) -> bool:
        if key == "mixed_groups":
            return value > 0
        if key == "cut_share":
            return value > 0.5
        if key == "flat_groups":
            # A task that the untrained agent always solves teaches nothing either.
            return value > 0.95 and (not self._has_learned() or self._untrained.get("success") == 1)
        # Entropy, in nats a move: a tenth of its peak and near 0, or else next to nothing.
        return value < max(0.01, min(0.1, self._peak_entropy / 10)) and not self._has_learned()

    def _has_learned(self) -> bool:
        """Whether the task is solved or, where success is undefined, the return is well above its start."""
        if not self._outcomes:
            return False
        latest = self._outcomes[-1]
        if all("success" in line for line in self._outcomes):
            return max(latest["success"], fmean(line["success"] for line in self._outcomes)) >= SOLVED
        return latest["return"] > self._untrained["return"] + self._untrained.get("return_std", 0.0) / 2


_SENTENCES = {
    "mixed_groups": (
        "In update {update}, the members of a group started from different problems, so comparing their "
        "returns is mostly noise: make the environment's reset depend on its seed alone."
    ),
    "flat_groups": (
        "From update {update}, groups give no signal, because the episodes in each have equal returns: "
        "check the reward, or give problems that the model solves some of the time."
    ),
    "cut_share": (
        "From update {update}, most replies are cut at the length limit: "
        "if they should finish, raise policy.max_new_tokens or set policy.stop."
    ),
    "entropy": (
        "From update {update}, entropy has collapsed, so the agent has stopped exploring before it learned "
        "the task: lower optimizer.lr, or raise algorithm.entropy or algorithm.kl."
    ),
}
