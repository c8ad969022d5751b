"""DRRN's one-step Q-learning, from a uniform replay and without a target network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from sayso.algorithms.learner import Learner, Stats
from sayso.algorithms.self_imitation import Memory, Replay
from sayso.baselines.small_agents import DrrnAgent
from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.model import Loss
from sayso.training.optimizer import ScheduledOptimizer
from sayso.types import Decision, Episode, History, Step


class Transitions(Replay):
    """A drawn step's final view holds the next prompt, and the actions there if its value counts."""

    def remember(self, episode: Episode) -> Iterator[Memory]:
        following = [(step.decision.prompt, step.view.actions) for step in episode.steps[1:]]
        for step, after in zip(episode.steps, [*following, self._after(episode)], strict=True):
            decision = step.decision
            yield {
                "prompt": decision.prompt,
                "action": decision.action,
                "reward": step.reward,
                "after": after,
            }

    def recall(self, memory: Memory) -> Episode:
        step = Step(View(""), Decision(memory["action"], memory["prompt"]), memory["reward"])
        return Episode((step,), 0, 0, "open", final_view=View(*memory["after"]))

    def _after(self, episode: Episode) -> tuple[str, tuple[str, ...] | None]:
        agent, view = self.player.agent, episode.final_view
        assert isinstance(agent, DrrnAgent)
        assert view is not None
        if episode.stop == "end" or self.config.algorithm.time_limit == "end":
            return "", None
        view = replace(view, actions=view.actions or episode.steps[-1].view.actions)
        return agent.text(History(episode.steps, view)), view.actions


class DrrnLearner(Learner):
    def __init__(self, config: Config, optimiser: ScheduledOptimizer, agent: DrrnAgent) -> None:
        super().__init__(config, optimiser)
        self.agent = agent

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        def step(numbers: list[int]) -> Stats:
            loss = self.loss([episodes[number] for number in numbers])
            return self.agent.descend(loss, self.optimiser.torch, self.config.optimizer.max_grad_norm)

        return self.epochs(episodes, update, step) if episodes else {"loss": 0.0}

    def loss(self, transitions: Sequence[Episode]) -> Loss:
        steps = [transition.steps[0] for transition in transitions]
        decisions = [step.decision for step in steps]
        taken = self.agent.network([each.prompt for each in decisions], [[each.action] for each in decisions])
        rewards = self.config.env.reward_scale * torch.tensor([step.reward for step in steps])
        targets = rewards + self.config.algorithm.gamma * self._next_values(transitions)
        q_values, count = torch.cat(taken), len(steps)
        errors = smooth_l1_loss(q_values, targets, reduction="sum")
        return Loss(errors, count, {"q_value": (q_values.sum().item(), count)})

    @torch.no_grad()
    def _next_values(self, transitions: Sequence[Episode]) -> Tensor:
        values = torch.zeros(len(transitions))
        live = {
            row: view for row, each in enumerate(transitions) if (view := each.final_view) and view.actions
        }
        if live:
            views = live.values()
            found = self.agent.network([view.observation for view in views], [view.actions for view in views])
            values[list(live)] = torch.stack([q_values.max() for q_values in found])
        return values
