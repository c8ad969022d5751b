"""Where an update's episodes come from: fixed segments, or whole episodes in groups."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from sayso.config.schema import Config
from sayso.rollouts.runner import OpenEpisode, RolloutRunner
from sayso.seeds import derive_seed, training_seed
from sayso.types import Episode


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]  # to learn from
    ended: list[Episode]  # whole, to report

    @property
    def steps(self) -> int:
        return sum(len(episode.steps) for episode in self.episodes)


class Source(ABC):
    has_choices = True  # False where it is known to hold written actions alone

    @abstractmethod
    def collect(self, update: int) -> Batch:
        """The batch of the update with this number, counted from 0."""

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold, as JSON."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state` gave."""


class Segments(Source):
    """Every environment takes `algorithm.steps` steps, and its episode goes on in the next update."""

    def __init__(self, player: RolloutRunner, config: Config, *, bootstrap: bool) -> None:
        self.player = player
        self.config = config
        self.bootstrap = bootstrap
        self.games: dict[int, OpenEpisode] = {}
        self.begun = [0] * player.envs.count

    def collect(self, update: int) -> Batch:
        starts = {index: len(game.steps) for index, game in self.games.items()}
        parts: list[tuple[OpenEpisode, int]] = []
        for _ in range(self.config.algorithm.steps):
            self._fill()
            games = [self.games[index] for index in sorted(self.games)]
            self.player.advance(games, self.player.decide(games))
            parts += [(self.games.pop(g.index), starts.pop(g.index, 0)) for g in games if g.stop != "open"]
        ended = [game.episode() for game, _ in parts]
        parts += [(game, starts.get(index, 0)) for index, game in sorted(self.games.items())]
        return Batch(valued(self.player, parts, self.bootstrap), ended)

    def state(self) -> dict[str, Any]:
        return {"begun": list(self.begun), "games": [game.state() for _, game in sorted(self.games.items())]}

    def restore(self, state: dict[str, Any]) -> None:
        self.begun = state["begun"]
        self.games = {game.index: game for game in self.player.replay(state["games"])}

    def _fill(self) -> None:
        count, seed = len(self.begun), self.config.seed
        # Demonstrations and the play that follows them see different levels.
        levels = derive_seed(seed, "expert") if self.player.expert else seed
        starts = {}
        for index in set(range(count)) - self.games.keys():
            starts[index] = (training_seed(levels, self.begun[index] * count + index), derive_seed(seed))
            self.begun[index] += 1
        if starts:
            self.games |= {game.index: game for game in self.player.start(dict(sorted(starts.items())))}


class Groups(Source):
    """`algorithm.group_size` whole episodes from each seed, in rounds until there are a segment's steps."""

    def __init__(self, player: RolloutRunner, config: Config, *, bootstrap: bool) -> None:
        self.player = player
        self.config = config
        self.bootstrap = bootstrap
        self.begun = 0

    def collect(self, update: int) -> Batch:
        size = self.config.algorithm.group_size
        count = self.player.envs.count // size * size
        games: list[OpenEpisode] = []
        while sum(len(game.steps) for game in games) < count * self.config.algorithm.steps:
            games += self._round(count, size)
        episodes = valued(self.player, [(game, 0) for game in games], self.bootstrap)
        return Batch(episodes, episodes)

    def state(self) -> dict[str, Any]:
        return {"begun": self.begun}

    def restore(self, state: dict[str, Any]) -> None:
        self.begun = state["begun"]

    def _round(self, count: int, size: int) -> list[OpenEpisode]:
        seed = self.config.seed
        games = self.player.start(
            {
                index: (training_seed(seed, self.begun + index // size), derive_seed(seed, index % size))
                for index in range(count)
            }
        )
        self.begun += count // size
        self.player.finish(games)
        return games


def valued(player: RolloutRunner, parts: list[tuple[OpenEpisode, int]], bootstrap: bool) -> list[Episode]:
    """Each game from the given step on. One that was cut gets the value of its own final state."""
    cut = [game.situation for game, _ in parts if bootstrap and game.stop != "end"]
    values = iter(player.agent.values(cut) if cut else ())
    return [game.episode(start, 0.0 if game.stop == "end" else next(values, 0.0)) for game, start in parts]
