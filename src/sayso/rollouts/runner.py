"""An agent playing many environments, a step at a time."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sayso.envs.contract import Outcome, Reply, View
from sayso.policies.base import Policy
from sayso.rollouts.environments import Environments
from sayso.seeds import derive_seed
from sayso.types import Decision, Episode, History, Step, Stop


@dataclass
class OpenEpisode:
    """An episode while it is played."""

    index: int  # of its environment
    seed: int
    stream: int  # names the agent's draws; the members of a group differ in this alone
    view: View
    snapshot: Any
    steps: list[Step] = field(default_factory=list)
    stop: Stop = "open"
    success: bool | None = None

    @property
    def situation(self) -> History:
        return History(
            tuple(self.steps), self.view, derive_seed(self.stream, self.seed, len(self.steps)), self.index
        )

    def episode(self, start: int = 0, final_value: float = 0.0) -> Episode:
        steps = tuple(self.steps[start:])
        return Episode(steps, self.seed, self.seed, self.stop, self.success, final_value, self.view)

    def state(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "seed": self.seed,
            "stream": self.stream,
            "decisions": [asdict(step.decision) for step in self.steps],
            "trace": self.trace(),
        }

    def trace(self) -> list[int]:
        """A digest of what each step showed and earned, for a replay to be checked against."""
        views = [step.view for step in self.steps] + [self.view]
        rewards = [0.0] + [step.reward for step in self.steps]
        return [
            derive_seed(view.observation, view.actions, view.goal, reward)
            for view, reward in zip(views, rewards, strict=True)
        ]


class RolloutRunner:
    def __init__(
        self, agent: Policy, envs: Environments, *, expert: bool = False, greedy: bool = False
    ) -> None:
        self.agent = agent
        self.envs = envs
        self.expert = expert or agent.is_expert
        self.greedy = greedy

    def start(self, starts: dict[int, tuple[int, int]]) -> list[OpenEpisode]:
        """Begin a game in each of these environments, from its seed and its stream."""
        first = self.envs.reset({index: seed for index, (seed, _) in starts.items()})
        return [OpenEpisode(index, seed, stream, *first[index]) for index, (seed, stream) in starts.items()]

    def decide(self, games: Sequence[OpenEpisode]) -> list[Decision]:
        if not self.expert:
            return self.agent.decide([game.situation for game in games], self.greedy)
        actions = self.envs.expert(game.index for game in games)
        return [self.agent.demonstrate(game.situation, actions[game.index]) for game in games]

    def advance(self, games: Sequence[OpenEpisode], decisions: Sequence[Decision]) -> None:
        moves = list(zip(games, decisions, strict=True))
        results = self.envs.step({game.index: self._action(decision) for game, decision in moves})
        for game, decision in moves:
            self._record(game, decision, *results[game.index])

    def finish(self, games: Sequence[OpenEpisode]) -> None:
        while playing := [game for game in games if game.stop == "open"]:
            self.advance(playing, self.decide(playing))

    def replay(self, states: Sequence[dict[str, Any]]) -> list[OpenEpisode]:
        """Bring each environment back to where `Game.state` left it, or else start its episode afresh."""
        games = self.start({state["index"]: (state["seed"], state["stream"]) for state in states})
        stored = {state["index"]: state for state in states}

        def on_track(game: OpenEpisode) -> bool:
            return game.stop == "open" and game.trace() == stored[game.index]["trace"][: len(game.steps) + 1]

        while behind := [
            g for g in games if on_track(g) and len(g.steps) < len(stored[g.index]["decisions"])
        ]:
            self.advance(
                behind, [Decision.from_json(stored[g.index]["decisions"][len(g.steps)]) for g in behind]
            )
        lost = {game.index: (game.seed, game.stream) for game in games if not on_track(game)}
        if lost:
            logging.getLogger("sayso").warning(
                "%d episodes start afresh: their seed and actions did not replay the same way", len(lost)
            )
        fresh = {game.index: game for game in self.start(lost)}
        return [fresh.get(game.index, game) for game in games]

    def _action(self, decision: Decision) -> str:
        if decision.choice is not None or not decision.options:
            return decision.action
        pieces = self.agent.pieces(decision.tokens)
        return Reply(decision.action, decision.tokens, pieces, decision.finished, self.agent.continues_text)

    def _record(self, game: OpenEpisode, decision: Decision, outcome: Outcome, snapshot: Any) -> None:
        game.steps.append(
            Step(game.view, decision, outcome.reward, outcome.token_rewards or (), game.snapshot)
        )
        game.view, game.snapshot = outcome.view, snapshot
        if outcome.success is not None:
            game.success = outcome.success
        if outcome.terminated:
            game.stop = "end"
        elif outcome.truncated or len(game.steps) >= self.envs.settings.max_steps:
            game.stop = "time_limit"
