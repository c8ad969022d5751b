"""Implicit language Q-learning, from scored samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.compat.classic.sampling import Guide, Settings
from sayso.compat.trlx.data.configs import ModelConfig
from sayso.compat.trlx.data.method_configs import ILQLConfig
from sayso.compat.trlx.models.modeling_ilql import AutoModelForCausalLMWithILQLHeads
from sayso.compat.trlx.trainer.accelerate_sft_trainer import ExampleTrainer
from sayso.compat.trlx.trainer.base import Stats
from sayso.functional import ilql_losses, whiten
from sayso.model import Output

__all__ = ["AccelerateILQLTrainer"]


class AccelerateILQLTrainer(ExampleTrainer):
    METHOD = ILQLConfig
    NEEDS = ("samples", "rewards")
    KWARGS = ("logit_mask",)

    def prepare_data(self) -> None:
        examples = [
            self.texts.dialogue(each, f"samples[{index}]") for index, each in enumerate(self.task.samples)
        ]
        kept = self.texts.learnable(examples)
        self.examples = [examples[index] for index in kept]
        self.rewards = whiten(torch.tensor(self.task.rewards, dtype=torch.float64)[kept]).tolist()

    def build_model(self, config: ModelConfig) -> Any:
        return AutoModelForCausalLMWithILQLHeads.for_training(
            config, two_qs=self.method.two_qs, alpha=self.method.alpha
        )

    def translate(self, options: Mapping[str, Any]) -> tuple[Settings, Guide | None]:
        return self.model.sampling(self.engine.lm, {**self.config.train.trainer_kwargs, **options})

    def backward(self, batch: Any) -> Stats:
        found = self.backward_of(batch, self._terms, token_heads=["ilql"])
        parts = {f"losses/loss_{name}": found[name] for name in ("q", "v", "cql", "awac")}
        return {"losses/loss": found["total"], **parts}

    def _terms(self, out: Output, rows: list[int], trained: Tensor) -> dict[str, Tensor]:
        method, examples = self.method, [self.examples[row] for row in rows]
        heads = self.model.ilql_heads
        hidden = torch.cat([states[:-1] for (states,) in out.heads["ilql"]])[trained]
        actions = trained.new_tensor([token for each in examples for token in each.tokens], dtype=torch.long)
        actions, values = actions[trained], heads.values(hidden)
        # An action's next state is the one before the next action, across any prompt between them.
        lasts = torch.tensor([sum(example.trained) for example in examples]).cumsum(0) - 1
        rewards, discounts = torch.zeros_like(values), torch.full_like(values, method.gamma)
        rewards[lasts], discounts[lasts] = values.new_tensor([self.rewards[row] for row in rows]), 0
        terms = ilql_losses(
            *heads.q_values(hidden, actions),
            target_qs=heads.target_q_values(hidden, actions),
            logprobs=torch.cat([row for (row,) in out.token_logprobs])[trained],
            rewards=rewards,
            discounts=discounts,
            values=values,
            next_values=pad(values[1:], (0, 1)),
            tau=method.tau,
            beta=method.beta,
        )
        return {"total": terms.total(method.cql_scale, method.awac_scale), **terms._asdict()}

    def after_step(self) -> None:
        if self.progress.step % self.method.steps_for_target_q_sync == 0:
            self.model.sync_target_q_heads()
