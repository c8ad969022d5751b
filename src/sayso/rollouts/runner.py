"""A policy playing many environments, a step at a time."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sayso.chat.calls import Parsed
from sayso.envs.contract import Origin, Outcome, Reply, View
from sayso.policies.base import Policy
from sayso.rollouts.environments import Environments
from sayso.rollouts.records import Json, decision_to_json, decisions_from_json
from sayso.seeds import derive_seed
from sayso.types import Decision, Episode, History, Step, Stop


@dataclass
class OpenEpisode:
    """An episode while it is played."""

    index: int  # of its environment
    seed: int
    stream: int  # seeds the policy's draws; the members of a group differ in this alone
    view: View
    snapshot: Any
    steps: list[Step] = field(default_factory=list)
    stop: Stop = "open"
    success: bool | None = None
    # `state` runs after every update, and so converts each step only once.
    _decisions: list[Json] = field(default_factory=list)
    _trace: list[int] = field(default_factory=list)

    @property
    def history(self) -> History:
        return History(self.steps, self.view, derive_seed(self.stream, self.seed, len(self.steps)))

    @property
    def replayable(self) -> bool:
        """Whether a resume may take the steps again. Those that call tools may have side effects."""
        views = [*(step.view for step in self.steps), self.view]
        return bool(views[0].info.get("replayable", not any(view.tools for view in views)))

    def episode(self, start: int = 0, final_value: float = 0.0) -> Episode:
        """The record of the steps from `start` on."""
        steps = tuple(self.steps[start:])
        group = self.seed  # the members of a group start from one seed
        return Episode(
            steps, self.seed, group, self.stop, self.success, final_value, self.view, self.snapshot
        )

    def add(
        self,
        decision: Decision,
        outcome: Outcome,
        snapshot: Any,
        max_steps: int,
        pieces: tuple[str, ...] = (),
    ) -> None:
        """Record a step, and move on to the view that it led to."""
        metrics = {f"reward/{name}": value for name, value in outcome.rewards.items()}
        metrics |= {f"env/{name}": value for name, value in outcome.metrics.items()}
        by_token = outcome.token_rewards or ()
        self.steps.append(Step(self.view, decision, outcome.reward, by_token, self.snapshot, metrics, pieces))
        self.view, self.snapshot = outcome.view, snapshot
        if outcome.success is not None:
            self.success = outcome.success
        if outcome.terminated:
            self.stop = "end"
        elif outcome.truncated or len(self.steps) >= max_steps:
            self.stop = "time_limit"

    def state(self) -> Json:
        """What `RolloutRunner.replay` needs to bring the episode back."""
        for at in range(len(self._decisions), len(self.steps)):
            previous = self.steps[at - 1].decision if at else None
            self._decisions.append(decision_to_json(self.steps[at].decision, previous))
        self._trace += map(self.digest, range(len(self._trace), len(self.steps) + 1))
        start = {"index": self.index, "seed": self.seed, "stream": self.stream}
        return start | {"decisions": list(self._decisions), "trace": list(self._trace)}

    def digest(self, at: int) -> int:
        """A digest of the view after `at` steps, and of the reward that came with it."""
        view = self.steps[at].view if at < len(self.steps) else self.view
        return derive_seed(
            view.observation, view.actions, view.goal, self.steps[at - 1].reward if at else 0.0
        )


class RolloutRunner:
    """Steps environments with a policy's actions or, if `expert`, with those of their own expert.

    `origin` says where in its run the play is, which each written action takes to its environment.
    """

    def __init__(
        self,
        policy: Policy,
        envs: Environments,
        *,
        expert: bool = False,
        greedy: bool = False,
        origin: Callable[[], Origin] = Origin,
    ) -> None:
        self.policy = policy
        self.envs = envs
        self.expert = expert or policy.is_expert
        self.greedy = greedy
        self.origin = origin
        # Where steps wait, the policy serves the episodes that are ready while the others' steps go on.
        self.overlaps = envs.is_concurrent and policy.rescores
        self.under_way: dict[int, tuple[OpenEpisode, Decision]] = {}  # by environment

    def start(self, starts: dict[int, tuple[int, int]]) -> list[OpenEpisode]:
        """Begin an episode in each of these environments, from its seed and its stream."""
        first = self.envs.reset({index: seed for index, (seed, _) in starts.items()})
        return [OpenEpisode(index, seed, stream, *first[index]) for index, (seed, stream) in starts.items()]

    def act(self, episodes: Sequence[OpenEpisode]) -> list[Decision]:
        """The next decision in each episode."""
        if not self.expert:
            decisions = self.policy.act([each.history for each in episodes], self.greedy)
            return [replace(decision, version=self.policy.version) for decision in decisions]
        actions = self.envs.expert(each.index for each in episodes)
        return [self.policy.record(each.history, actions[each.index]) for each in episodes]

    def step(self, episodes: Sequence[OpenEpisode], decisions: Sequence[Decision]) -> None:
        """Carry out a decision in each episode."""
        pairs = list(zip(episodes, decisions, strict=True))
        results = self.envs.step({each.index: self._action(each, decision) for each, decision in pairs})
        for episode, decision in pairs:
            self._add(episode, decision, *results[episode.index])

    def advance(self, ready: Sequence[OpenEpisode]) -> list[OpenEpisode]:
        """Act in these episodes, and give all that have then made a step. The rest stay `under_way`."""
        decisions = self.act(ready) if ready else []
        if not self.overlaps:
            self.step(ready, decisions)
            return list(ready)
        pairs = {each.index: (each, decision) for each, decision in zip(ready, decisions, strict=True)}
        self.envs.submit({index: self._action(*pair) for index, pair in pairs.items()})
        self.under_way |= pairs
        results = self.envs.finished(self.under_way)
        return [self._add(*self.under_way.pop(index), *result) for index, result in results.items()]

    def play(self, starts: Iterable[tuple[int, int]], max_steps: int | None = None) -> Iterator[OpenEpisode]:
        """Play an episode from each seed and stream, and yield it when it ends or has `max_steps` steps."""
        while self.under_way:  # from a play that its caller gave up
            self.advance([])
        waiting, ready = iter(starts), list[OpenEpisode]()
        while True:
            free = sorted(
                set(range(self.envs.count)) - {each.index for each in ready} - self.under_way.keys()
            )
            ready += self.start(dict(zip(free, waiting, strict=False)))
            if not (ready or self.under_way):
                return
            stepped, ready = self.advance(ready), []
            for episode in stepped:
                if episode.stop != "open" or len(episode.steps) == max_steps:
                    yield episode
                else:
                    ready.append(episode)

    def finish(self, parts: Sequence[tuple[OpenEpisode, int]]) -> list[Episode]:
        """Each episode's record from the given step on, with a critic's final value if it has not ended."""
        if (self.overlaps or self.policy.server) and not self.expert:
            # Timing chose the batches that were computed, or a server sampled. Learning needs exact numbers.
            steps = [step for episode, start in parts for step in episode.steps[start:]]
            decisions = iter(self.policy.rescore(steps))
            for episode, start in parts:
                episode.steps[start:] = [replace(s, decision=next(decisions)) for s in episode.steps[start:]]
        wanted = self.policy.has_critic and not self.expert
        cut = [episode.history for episode, _ in parts if wanted and episode.stop != "end"]
        values = iter(self.policy.values(cut) if cut else ())
        return [
            each.episode(start, 0.0 if each.stop == "end" else next(values, 0.0)) for each, start in parts
        ]

    def replay(self, states: Sequence[Json]) -> list[OpenEpisode]:
        """Bring each environment back to where `OpenEpisode.state` left it, or else restart its episode."""
        episodes = self.start({state["index"]: (state["seed"], state["stream"]) for state in states})
        traces = {state["index"]: state["trace"] for state in states}
        decisions = {state["index"]: decisions_from_json(state["decisions"]) for state in states}

        def on_track(episode: OpenEpisode) -> bool:
            at = len(episode.steps)
            return episode.stop == "open" and episode.digest(at) == traces[episode.index][at]

        behind = episodes
        while behind := [e for e in behind if on_track(e) and len(e.steps) + 1 < len(traces[e.index])]:
            self.step(behind, [next(decisions[episode.index]) for episode in behind])
        lost = {each.index: (each.seed, each.stream) for each in episodes if not on_track(each)}
        if lost:
            logging.getLogger("sayso").warning(
                "%d episodes start afresh: their seed and actions did not replay the same way", len(lost)
            )
        fresh = {episode.index: episode for episode in self.start(lost)}
        return [fresh.get(episode.index, episode) for episode in episodes]

    def _add(self, episode: OpenEpisode, decision: Decision, outcome: Outcome, snapshot: Any) -> OpenEpisode:
        pieces = self.policy.spelling(decision.tokens) if _is_written(decision) else ()
        episode.add(decision, outcome, snapshot, self.envs.settings.max_steps, pieces)
        return episode

    def _action(self, episode: OpenEpisode, decision: Decision) -> str:
        if not _is_written(decision):
            return decision.action
        return Reply(
            decision.action,
            decision.tokens,
            self.policy.pieces(decision.tokens),
            decision.finished,
            self.policy.continues_text,
            # An expert's action is text, in which `Reply` finds the calls.
            Parsed(copy.deepcopy(decision.as_message), decision.broken_calls)
            if decision.is_sampled
            else None,
            replace(self.origin(), seed=episode.history.seed, date=self.policy.date),
        )


def _is_written(decision: Decision) -> bool:
    return decision.choice is None and bool(decision.options)
