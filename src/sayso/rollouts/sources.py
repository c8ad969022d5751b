"""Where an update's episodes come from: fixed segments, whole episodes in groups, or a replay buffer."""

import json
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sayso.config.schema import Config
from sayso.errors import blame
from sayso.rollouts.records import Json
from sayso.rollouts.runner import OpenEpisode, RolloutRunner
from sayso.seeds import derive_seed, training_seed
from sayso.types import Batch, Episode


class Source(ABC):
    """Collects the episodes of each update. Every worker makes the same calls, and gets the same batch."""

    needs_whole_group = True  # whether `env.count` must be at least `algorithm.group_size`
    on_policy = True  # False if its episodes are not those that the policy has just played
    steers = False  # True if it picks levels or goals, so that its episodes do not measure the policy
    has_choices = True  # False where it is known to hold written actions alone

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        self.runner = runner
        self.config = config

    @abstractmethod
    def collect(self, update: int) -> Batch:
        """The batch of the update with this number, counted from 0."""

    def state(self) -> Json:
        """What a checkpoint must hold, as JSON."""
        return {}

    def restore(self, state: Json) -> None:
        """Take back what `state` gave."""


def source_state(source: Source) -> Json:
    """A copy of a source's state. That of the class which the user's extends is kept as well."""
    parent = _sayso_class(source)
    if type(source) is parent:
        return source.state()
    with blame(f"the state() of {type(source).__name__}, which must be JSON,"):
        return {"parent": parent.state(source), "own": json.loads(json.dumps(source.state()))}


def restore_source(source: Source, state: Json) -> None:
    """Take back what `source_state` gave."""
    parent = _sayso_class(source)
    parent.restore(source, state.get("parent", state))
    if type(source).restore is not parent.restore:
        with blame(f"the restore() of {type(source).__name__}"):
            source.restore(state["own"])


def _sayso_class(source: Source) -> type[Source]:
    return next(each for each in type(source).__mro__ if each.__module__.startswith("sayso."))


class Segments(Source):
    """Every environment takes `algorithm.steps` steps, and its episode goes on in the next update."""

    needs_whole_group = False

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        super().__init__(runner, config)
        self.open: dict[int, OpenEpisode] = {}  # by environment
        self.begun = [0] * runner.envs.count  # episodes so far in each, from which the next seed follows

    def collect(self, update: int) -> Batch:
        starts = {index: len(episode.steps) for index, episode in self.open.items()}
        taken = [0] * len(self.begun)  # each environment's steps in this update
        over: dict[tuple[int, int], tuple[OpenEpisode, int]] = {}  # by when and where they ended
        ready = self._going_on(range(len(taken)), taken)
        while ready or self.runner.under_way:
            stepped = self.runner.advance(ready)
            for index in (episode.index for episode in stepped):
                taken[index] += 1
                if self.open[index].stop != "open":
                    over[taken[index], index] = self.open.pop(index), starts.pop(index, 0)
            ready = self._going_on([episode.index for episode in stepped], taken)
        ended = [part for _, part in sorted(over.items())]
        unfinished = [(episode, starts.get(index, 0)) for index, episode in sorted(self.open.items())]
        played = self.runner.finish(ended + unfinished)
        return Batch(played, played, [episode.episode() for episode, _ in ended])

    def _going_on(self, indices: Sequence[int], taken: Sequence[int]) -> list[OpenEpisode]:
        """The episodes of those environments that have a step left. An idle one starts a new episode."""
        within = {index for index in indices if taken[index] < self.config.algorithm.steps}
        self._start(sorted(within - self.open.keys()))
        playing = [self.open[index] for index in sorted(indices) if index in self.open]
        # An episode that a resume could not replay is played to its end, so that no checkpoint holds it.
        return [each for each in playing if each.index in within or not each.replayable]

    def state(self) -> Json:
        episodes = [self.open[index].state() for index in sorted(self.open)]
        return {"begun": list(self.begun), "games": episodes}  # the stored format's name for open episodes

    def restore(self, state: Json) -> None:
        self.begun = list(state["begun"])
        self.open = {episode.index: episode for episode in self.runner.replay(state["games"])}

    def next_start(self, index: int) -> tuple[int, int]:
        """The seed of an environment's next episode, and that of the policy's draws in it."""
        count, seed = len(self.begun), self.config.seed
        # Demonstrations and the play that follows them see different levels.
        levels = derive_seed(seed, "expert") if self.runner.expert else seed
        return training_seed(levels, self.begun[index] * count + index), derive_seed(seed)

    def _start(self, indices: Sequence[int]) -> None:
        starts = {}
        for index in indices:
            starts[index] = self.next_start(index)
            self.begun[index] += 1
        if starts:
            self.open |= {episode.index: episode for episode in self.runner.start(starts)}


class Groups(Source):
    """Plays `algorithm.group_size` whole episodes from each seed, in rounds that use every environment."""

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        super().__init__(runner, config)
        self.size = config.algorithm.group_size
        self.count = runner.envs.count // self.size * self.size  # episodes in a round
        self.begun = 0  # groups so far, from which the next seed follows

    def collect(self, update: int) -> Batch:
        played: list[Episode] = []
        while not self.is_enough(played):
            played += self.play_round()
        return Batch(played, played, played)

    def is_enough(self, episodes: list[Episode]) -> bool:
        """Whether the episodes have `algorithm.steps` steps for each environment."""
        return sum(len(episode.steps) for episode in episodes) >= self.count * self.config.algorithm.steps

    def play_round(self) -> list[Episode]:
        """Play as many new groups as the environments hold."""
        seed, size = self.config.seed, self.size
        starts = [
            (training_seed(seed, self.begun + index // size), derive_seed(seed, index % size))
            for index in range(self.count)
        ]
        self.begun += self.count // size
        played = sorted(self.runner.play(starts), key=lambda episode: episode.index)
        return self.runner.finish([(episode, 0) for episode in played])

    def state(self) -> Json:
        return {"begun": self.begun}

    def restore(self, state: Json) -> None:
        self.begun = state["begun"]


class Replay(Segments):
    """Plays segments, keeps steps of the episodes that ended, and draws each update's from those."""

    on_policy = False

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        super().__init__(runner, config)
        self.memories: deque[Json] = deque(maxlen=config.algorithm.replay.size)

    @abstractmethod
    def remember(self, episode: Episode) -> Iterator[Json]:
        """The steps of a whole episode that are worth keeping."""

    @abstractmethod
    def recall(self, memory: Json) -> Episode:
        """A kept step, as an episode of its own."""

    def weights(self) -> list[float] | None:
        """How often each memory is drawn. None draws them all alike."""
        return None

    def collect(self, update: int) -> Batch:
        batch = super().collect(update)
        for episode in batch.ended:
            self.memories.extend(self.remember(episode))
        count = min(self.config.algorithm.replay.draws, len(self.memories))
        generator = random.Random(derive_seed(self.config.seed, "replay", update))
        drawn = generator.choices(self.memories, self.weights(), k=count) if count else []
        episodes = [replace(self.recall(memory), group=place) for place, memory in enumerate(drawn)]
        return replace(batch, episodes=episodes)

    def state(self) -> Json:
        return super().state() | {"memories": list(self.memories)}

    def restore(self, state: Json) -> None:
        super().restore(state)
        self.memories = deque(state["memories"], self.memories.maxlen)
