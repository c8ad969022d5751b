"""Implicit language Q-learning, from scored samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sayso.compat.classic.sampling import Guide, Settings
from sayso.compat.trlx.data.configs import ModelConfig
from sayso.compat.trlx.data.method_configs import ILQLConfig
from sayso.compat.trlx.models.modeling_ilql import ILQLModel
from sayso.compat.trlx.trainer.accelerate_sft_trainer import ExampleTrainer
from sayso.compat.trlx.trainer.base import Stats
from sayso.functional import ilql_terms, whiten
from sayso.model import Output

_HEAD_OUTPUTS = 2**27  # in one microbatch, since each token has several numbers for every word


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
        return ILQLModel.from_config(config, two_qs=self.method.two_qs)

    def translate(self, options: Mapping[str, Any]) -> tuple[Settings, Guide | None]:
        return self.model.sampling(self.engine.lm, {**self.config.train.trainer_kwargs, **options})

    def backward(self, batch: Any) -> Stats:
        budget = min(self.engine.lm.token_budget, max(_HEAD_OUTPUTS // self.model.ilql_heads.width, 1))
        found = self.backward_of(batch, self._terms, token_heads=["ilql"], token_budget=budget)
        parts = {f"losses/loss_{name}": found[name] for name in ("q", "v", "cql", "awac")}
        return {"losses/loss": found["total"], **parts}

    def _terms(self, out: Output, rows: list[int], trained: Tensor) -> dict[str, Tensor]:
        method, examples = self.method, [self.examples[row] for row in rows]
        outputs = torch.cat([heads[:-1] for (heads,) in out.heads["ilql"]])[trained]
        values, qs, targets = self.model.ilql_heads.parts(outputs)
        # An action's next state is the one before the next action, across any prompt between them.
        lasts = torch.tensor([sum(example.trained) for example in examples]).cumsum(0) - 1
        rewards, discounts = torch.zeros_like(values), torch.full_like(values, method.gamma)
        rewards[lasts], discounts[lasts] = values.new_tensor([self.rewards[row] for row in rows]), 0
        terms = ilql_terms(
            logprobs=torch.cat([row for (row,) in out.token_logprobs])[trained],
            actions=torch.tensor([token for each in examples for token in each.tokens]).to(values.device)[
                trained
            ],
            rewards=rewards,
            discounts=discounts,
            qs=qs,
            target_qs=targets,
            values=values,
            next_values=pad(values[1:], (0, 1)),
            tau=method.tau,
            beta=method.beta,
        )
        return {"total": terms.total(method.cql_scale, method.awac_scale), **terms._asdict()}

    def after_step(self) -> None:
        if self.progress.step % self.method.steps_for_target_q_sync == 0:
            self.model.ilql_heads.sync_target_q_heads(self.method.alpha)
