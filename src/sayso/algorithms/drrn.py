"""GLAM's DRRN baseline: one-step Q-learning from a uniform replay, without a target network."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from sayso.algorithms.base import Algorithm, no_advantages
from sayso.algorithms.learner import Learner, Stats, mean_stats
from sayso.config.schema import Config, template_of
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.errors import UsageError
from sayso.model import Loss
from sayso.policies.base import PolicyOutputs, candidates_of, choose
from sayso.policies.renderer import last_turns
from sayso.policies.small import VOCABULARY, WIDTH, SmallPolicy, encode_texts
from sayso.rollouts.records import Json
from sayso.rollouts.sources import Replay
from sayso.types import Decision, Episode, History, Step


def drrn() -> Algorithm:
    return Algorithm(no_advantages, source=Transitions, learner=DrrnLearner, check=DrrnPolicy.check)


class DrrnNetwork(nn.Module):
    """One GRU reads the prompt and another an action, and two layers give their Q-value."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.state_reader = nn.GRU(WIDTH, WIDTH)
        self.action_reader = nn.GRU(WIDTH, WIDTH)
        self.judge = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, states: Sequence[str], candidates: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each state, the Q-values of its candidates, [C]."""
        counts = [len(actions) for actions in candidates]
        told = encode_texts(states, self.embedding, self.state_reader).repeat_interleave(
            torch.tensor(counts), dim=0
        )
        offered = encode_texts(
            [each for actions in candidates for each in actions], self.embedding, self.action_reader
        )
        return list(self.judge(torch.cat([told, offered], dim=-1)).squeeze(-1).split(counts))


class DrrnPolicy(SmallPolicy):
    """Samples from the softmax of its Q-values."""

    network: DrrnNetwork
    new_network = DrrnNetwork

    @classmethod
    def check(cls, config: Config) -> None:
        if not config.policy.kind == config.algorithm.name == "drrn":
            raise UsageError(
                "policy.kind=drrn and algorithm.name=drrn need each other. The recipe drrn has both."
            )

    def prompt(self, history: History) -> str:
        setting = self.config.prompt.history
        shown = setting if isinstance(setting, int) else {"auto": 1, "all": None}[setting]
        template = get_prompt(template_of(self.config), shown)
        return template.render(*last_turns(history, shown, self.config.prompt))

    @torch.no_grad()
    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        prompts = [self.prompt(history) for history in histories]
        q_values = self.network(prompts, [candidates_of(history.view) for history in histories])
        return [
            choose(history, q / self.temperature, greedy, prompt=prompt, values=(float(q.max()),))
            for history, prompt, q in zip(histories, prompts, q_values, strict=True)
        ]

    def evaluate(self, steps: Sequence[Step]) -> PolicyOutputs:
        decisions = [step.decision for step in steps]
        q_values = self.network([each.prompt for each in decisions], [candidates_of(s.view) for s in steps])
        logits = [q / self.temperature for q in q_values]
        return PolicyOutputs.of_choices(logits, torch.zeros(len(steps)), decisions)


class Transitions(Replay):
    """Keeps every step. Its final view holds the next prompt, and the actions there unless it was an end."""

    def remember(self, episode: Episode) -> Iterator[Json]:
        following = [(step.decision.prompt, step.view.actions) for step in episode.steps[1:]]
        for step, after in zip(episode.steps, [*following, self._after(episode)], strict=True):
            prompt, action = step.decision.prompt, step.decision.action
            yield {"prompt": prompt, "action": action, "reward": step.reward, "after": after}

    def recall(self, memory: Json) -> Episode:
        step = Step(View(""), Decision(memory["action"], memory["prompt"]), memory["reward"])
        return Episode((step,), 0, 0, "open", final_view=View(*memory["after"]))

    def _after(self, episode: Episode) -> tuple[str, tuple[str, ...] | None]:
        policy, view = self.runner.policy, episode.final_view
        assert isinstance(policy, DrrnPolicy)
        if view is None or episode.stop == "end" or self.config.algorithm.time_limit == "end":
            return "", None
        view = replace(view, actions=view.actions or episode.steps[-1].view.actions)
        return policy.prompt(History(episode.steps, view)), view.actions


class DrrnLearner(Learner):
    """Moves each taken action's Q-value towards its reward plus the best next Q-value."""

    policy: DrrnPolicy

    def learn(self, episodes: Sequence[Episode], update: int) -> Stats:
        reports = []
        for minibatch in self.minibatches(episodes, update):
            with self.gradient_step() as step:
                step.backward(self.loss([episodes[number] for number in minibatch]))
            reports.append(step.stats)
        return mean_stats(reports, update)

    def loss(self, transitions: Sequence[Episode]) -> Loss:
        steps = [transition.steps[0] for transition in transitions]
        prompts, actions = [s.decision.prompt for s in steps], [[s.decision.action] for s in steps]
        q_values, count = torch.cat(self.policy.network(prompts, actions)), len(steps)
        rewards = self.config.env.reward_scale * torch.tensor([step.reward for step in steps])
        targets = rewards + self.settings.gamma * self._next_values(transitions)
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
            found = self.policy.network(
                [view.observation for view in views], [view.actions for view in views]
            )
            values[list(live)] = torch.stack([q_values.max() for q_values in found])
        return values
