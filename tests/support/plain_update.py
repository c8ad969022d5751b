"""A run's second update, computed again from its logs with plain transformers and Python loops.

By the second update the policy has left its reference, and in its second epoch some ratios are clipped.
"""

import statistics
from dataclasses import dataclass

import gymnasium as gym
import oracle
import pytest
import runs
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import sayso

ENTROPY, KL, LR, EPS, TEMPERATURE = 0.3, 0.2, 0.1, 1.0, 0.8
SETTINGS = {
    "env.id": "plain_update:TwoTurns",
    "env.count": 8,
    "prompt.history": 1,
    "policy.calibrate": False,
    "policy.temperature": TEMPERATURE,
    "policy.max_new_tokens": 4,
    "model.token_budget": 12,  # many microbatches
    "algorithm": {"steps": 2, "group_size": 4, "epochs": 2, "minibatch": 1000, "entropy": ENTROPY, "kl": KL},
    # Without momentum Adam's first moment is the last gradient, and a large eps keeps rounding small.
    "optimizer": {"lr": LR, "head_lr": LR, "betas": [0.0, 0.9], "eps": EPS, "decay": None},
    "optimizer.max_grad_norm": None,
    "checkpoint": {"every": 1, "keep": 2},
    "updates": 2,
}


class TwoTurns(gym.Env):
    """Two steps, each "chosen" or "written". Rewards vary with the action, except on the flat levels."""

    def __init__(self, turns=("written", "written"), flat_share=0.0):
        self.turns, self.flat_share = turns, flat_share

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn, self.flat = 0, seed * 3 % 4 / 4 < self.flat_share
        return self.show()

    def show(self):
        chosen = self.turn < 2 and self.turns[self.turn] == "chosen"
        word = ["red", "blue", "one two"][self.np_random.integers(3)]
        return f"say {word}", {"actions": ["red", "blue go", "good one two"]} if chosen else {}

    def step(self, action):
        self.turn += 1
        observation, info = self.show()
        return observation, 1.0 if self.flat else sum(action.encode()) % 7 / 4, self.turn == 2, False, info


@dataclass
class Move:
    episode: int
    step: int  # counted through all episodes
    last: bool  # of its step
    reward: float
    logprob: torch.Tensor
    entropy: torch.Tensor
    kl: torch.Tensor  # exact for a choice, and the k3 estimate for a token
    reference: float
    value: torch.Tensor


class PlainUpdate:
    def __init__(self, run, model_folder):
        self.run = run
        self.episodes = [line for line in runs.episodes(run) if line["update"] == 2]
        self.tokenizer = AutoTokenizer.from_pretrained(model_folder)
        self.reference = AutoModelForCausalLM.from_pretrained(model_folder).requires_grad_(False)
        self.model = AutoModelForCausalLM.from_pretrained(model_folder)
        self.head = sayso.ValueHead(self.model.config.hidden_size)
        first = run / "checkpoints" / "update-000001"
        weights, moments = (load_file(first / f"{name}.safetensors") for name in ("weights", "optimizer"))
        named = [*self.model.named_parameters("model"), *self.head.named_parameters("heads.value")]
        self.weights = {name: weight for name, weight in named if name in weights}
        self.optimizer = torch.optim.Adam(self.weights.values(), LR, betas=(0.0, 0.9), eps=EPS)
        for name, weight in self.weights.items():
            weight.data.copy_(weights[name])
            self.optimizer.state[weight] = {
                kind: moments[f"{name}/{kind}"] for kind in ("step", "exp_avg", "exp_avg_sq")
            }
        with torch.no_grad():
            self.old = self.moves()
        self.clips = []  # for each call of `clipped`, whether the clip took effect

    def moves(self):
        """Every move of the update, under the present weights."""
        steps = [(number, step) for number, line in enumerate(self.episodes) for step in line["steps"]]
        moves = []
        for index, (episode, step) in enumerate(steps):
            found = self._chosen(step) if "candidates" in step else self._written(step)
            for at, numbers in enumerate(found, 1):
                last = at == len(found)
                moves.append(Move(episode, index, last, step["reward"] * last, *numbers))
        return moves

    def drop_flat_groups(self):
        kept = [
            line
            for line in self.episodes
            if any(
                other["return"] != line["return"]
                for other in self.episodes
                if other["group"] == line["group"]
            )
        ]
        assert SETTINGS["env.count"] <= len(kept) < len(self.episodes)
        self.episodes = kept
        with torch.no_grad():
            self.old = self.moves()

    def group_advantages(self, scale=True):
        """GRPO's advantage of each episode."""
        advantages = []
        for line in self.episodes:
            returns = [other["return"] for other in self.episodes if other["group"] == line["group"]]
            gain = line["return"] - statistics.mean(returns)
            advantages.append(gain / (statistics.stdev(returns) + 1e-6) if scale else gain)
        return advantages

    def clipped(self, ratio, advantage, low, high):
        free, held = ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage
        self.clips.append(bool(held < free))
        return -torch.minimum(free, held)

    def assert_matches(self, loss_of):
        """Make two steps on `loss_of(moves)`, and compare their mean loss and last gradient."""
        losses = []
        for _ in range(2):
            self.optimizer.zero_grad()
            loss = loss_of(self.moves())
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        assert runs.metrics(self.run)[1]["loss"] == pytest.approx(statistics.mean(losses), abs=1e-4)
        moments = load_file(runs.last_checkpoint(self.run) / "optimizer.safetensors")
        found = torch.cat([moments[f"{name}/exp_avg"].flatten() for name in self.weights])
        expected = oracle.stored_gradient(self.weights.values())
        assert expected.norm() > 1e-2
        assert (found - expected).norm() < 1e-3 * expected.norm()

    def _ids(self, text):
        return self.tokenizer(text).input_ids

    def _written(self, step):
        context, tokens = self._ids(step["prompt"]), step["tokens"]
        values = self.head(oracle.run(self.model, context, tokens)[1])
        rows = oracle.distributions(self.model, context, tokens, TEMPERATURE)
        references = oracle.token_logprobs(self.reference, context, tokens, TEMPERATURE)
        found = []
        for token, row, reference, value in zip(tokens, rows, references, values, strict=False):
            gap = reference - row[token]
            found.append((row[token], -(row.exp() * row).sum(), gap.exp() - 1 - gap, reference, value))
        return found

    def _chosen(self, step):
        context = self._ids(step["prompt"])

        def distribution(model):
            rows = (
                oracle.token_logprobs(model, context, self._ids(c), TEMPERATURE) for c in step["candidates"]
            )
            return torch.stack([row.mean() for row in rows]).log_softmax(0)

        own, reference = distribution(self.model), distribution(self.reference)
        choice = step["candidates"].index(step["action"])
        value = self.head(oracle.run(self.model, context, [])[1][0])
        kl = (own.exp() * (own - reference)).sum()
        return [(own[choice], -(own.exp() * own).sum(), kl, reference[choice], value)]


def regularisers(move):
    """What an algorithm without a critic adds to a move's loss."""
    return KL * move.kl - ENTROPY * move.entropy
