"""The episodes of one level as a graph, in which the views of one state lead on alike."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.rollouts.records import Json
from sayso.types import Episode


class Node(NamedTuple):
    """All that a prompt shows of a view, and the environment's name for its state."""

    observation: str
    actions: tuple[str, ...]
    goal: str | None
    system: str | None
    state_id: str | int | None = None

    @classmethod
    def of(cls, view: View, first: View) -> Self:
        """The system prompt of an episode's `first` view holds for all of its views."""
        system = first.info.get("system_prompt")
        return cls(view.observation, view.actions or (), view.goal, system, view.state_id)

    @property
    def state(self) -> "Node":
        """What the nodes of one state share. Their observations may differ where it has a name."""
        return self if self.state_id is None else self._replace(observation="")

    @property
    def view(self) -> View:
        info = {} if self.system is None else {"system_prompt": self.system}
        return View(self.observation, self.actions, self.goal, info)


class Edge(NamedTuple):
    start: Node
    action: str
    end: Node


@dataclass(frozen=True, eq=False)
class Walk:
    """An episode, as its way through the graph. A won one ends with the step that won."""

    level: str
    nodes: tuple[Node, ...]  # one more than there are actions
    actions: tuple[str, ...]
    won: bool

    @classmethod
    def of(cls, episode: Episode) -> Self:
        for step in episode.steps:
            check_view(step.view)
        length = _steps_to_win(episode) if episode.succeeded else len(episode.steps)
        views = [*(step.view for step in episode.steps), episode.final_view or View("")]
        nodes = [Node.of(view, first=views[0]) for view in views]
        if episode.stop == "end":  # no path leads on from an end, though it may look like a live state
            nodes[-1] = nodes[-1]._replace(state_id=None)
        actions = tuple(step.decision.action for step in episode.steps[:length])
        return cls(level_of(views[0], episode.seed), tuple(nodes[: length + 1]), actions, episode.succeeded)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        nodes = tuple(Node(text, tuple(actions), *rest) for text, actions, *rest in stored["nodes"])
        return cls(stored["level"], nodes, tuple(stored["actions"]), stored["won"])

    @property
    def edges(self) -> list[Edge]:
        return list(map(Edge, self.nodes, self.actions, self.nodes[1:]))


def _steps_to_win(episode: Episode) -> int:
    """Unless the environment ended the episode as a success, the steps after its last reward won nothing."""
    if episode.success and episode.stop == "end":
        return len(episode.steps)
    rewarded = (count for count, step in enumerate(episode.steps, 1) if step.reward > 0)
    return max(rewarded, default=len(episode.steps))


def level_of(first: View, seed: int) -> str:
    """The name that the episodes of one problem share."""
    problem = first.info.get("problem_id")
    return str(seed if problem is None else problem)


def check_view(view: View) -> None:
    """Refuse a view that no node can stand for."""
    if view.actions is None or view.messages is not None or view.tools:
        raise UsageError(
            'graph_imitation needs observations in plain text, and a choice from info["actions"] at every '
            "step. For replies, conversations and tools, use self_imitation or grpo."
        )


class Advice(NamedTuple):
    """A step that starts a shortest known path, and how many more steps that path has."""

    edge: Edge
    distance: int


class Graph:
    """The distinct steps of some walks. `wins` holds those with which a walk won."""

    def __init__(self, walks: Sequence[Walk]) -> None:
        self.walks = walks
        # Dicts serve as sets, whose order must be the same in every process.
        self.edges = list(dict.fromkeys(edge for walk in walks for edge in walk.edges))
        self.wins = list(dict.fromkeys(walk.edges[-1] for walk in walks if walk.won))
        self._into: dict[Node, list[Edge]] = defaultdict(list)
        for edge in self.edges:
            self._into[edge.end.state].append(edge)
        self._visits: dict[Node, list[Node]] = defaultdict(list)
        for node in (node for walk in walks for node in walk.nodes[:-1] if node.state_id is not None):
            self._visits[node.state].append(node)

    def shortest_paths(self, last_steps: Iterable[Edge]) -> list[Advice]:
        """The best steps from every state that can reach one of `last_steps`, by a breadth-first search."""
        advice: list[Advice] = []
        reached: set[Node] = set()
        edges, distance = list(last_steps), 0
        while edges:
            advice += [Advice(edge, distance) for edge in _once_for_a_state(edges)]
            states = dict.fromkeys(edge.start.state for edge in edges)
            reached.update(states)
            edges = [edge for each in states for edge in self._into[each] if edge.start.state not in reached]
            distance += 1
        return advice

    def any_view(self, node: Node, generator: random.Random) -> View:
        """A view of the node's state, each as likely as it was seen often."""
        return (node if node.state_id is None else generator.choice(self._visits[node.state])).view


def _once_for_a_state(edges: Sequence[Edge]) -> list[Edge]:
    """An action counts once in a named state, in however many of its views it was taken."""
    named = {(edge.start.state, edge.action): edge for edge in edges if edge.start.state_id is not None}
    return [*(edge for edge in edges if edge.start.state_id is None), *named.values()]
