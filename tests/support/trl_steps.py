"""PPO steps that run alike on trl 0.11.4 and on sayso.

To record the original's statistics, run this file where trl==0.11.4 and transformers==4.45.2 are installed:

    python tests/support/trl_steps.py > tests/compat/data/trl_0.11.4_steps.json
"""

import json
import zlib
from unittest.mock import patch

import numpy as np
import tiny
import torch
from peft import LoraConfig

QUERIES = [[1, 2, 3], [4, 0], [5, 6, 7, 1], [2]]
RESPONSES = [[3, 9], [0, 5, 6, 2], [7, 7, 9], [1, 4, 0, 3, 9]]
SCORES = [[1.0, -0.5, 2.0, 0.25], [-1.0, 0.5, 0.0, 3.0]]
CASES = {
    "plain": {"mini_batch_size": 4},
    "accumulated": {"mini_batch_size": 1, "gradient_accumulation_steps": 2, "gamma": 0.9, "lam": 0.8},
    "abs": {"kl_penalty": "abs", "adap_kl_ctrl": False, "score_clip": 0.75, "vf_coef": 0.5},
    "mse": {"kl_penalty": "mse", "cliprange": 0.05, "cliprange_value": 0.05, "target": 0.01, "horizon": 10},
    "full": {"kl_penalty": "full", "init_kl_coef": 0.5},
    "early_stopping": {"early_stopping": True, "target_kl": -1.0},
    "whitened": {"whiten_rewards": True},
    "masked": {},
    "lora": {"learning_rate": 1e-2},
    "seq2seq": {},
    "accumulated_pairs": {"gradient_accumulation_steps": 2, "gamma": 0.9, "lam": 0.8},
}


def fill(model, salt=""):
    """Weights that depend on their names alone, and so on no library's version."""
    for name, weight in model.named_parameters():
        generator = np.random.RandomState(zlib.crc32((salt + name).encode()))
        is_gain = name.endswith("weight") and weight.ndim == 1
        weight.data.copy_(torch.tensor(generator.normal(is_gain, 0.2, weight.shape)))
    return model


def build(trl, case, tok, salt=""):
    if case == "seq2seq":
        return fill(trl.AutoModelForSeq2SeqLMWithValueHead.from_pretrained(tiny.t5(tok)), salt)
    lora = LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True) if case == "lora" else None
    return fill(trl.AutoModelForCausalLMWithValueHead.from_pretrained(tiny.gpt2(tok), peft_config=lora), salt)


def batch(case, original):
    queries, responses, masks = QUERIES, RESPONSES, None
    if case == "whitened":  # the original lets padding into its whitened rewards
        responses = [
            ([*row, 1, 2, 3])[: 6 - len(query)] for query, row in zip(queries, responses, strict=True)
        ]
    if case == "masked":
        masks = [[1, 1], [1, 0, 1, 1], [1, 1, 0], [0, 1, 1, 0, 1]]
    if case == "seq2seq":
        responses = [[9, *row, 1] for row in responses]
        # The original never trains the first generated token, so sayso is told to leave it out.
        masks = None if original else [[1, 0] + [1] * (len(row) - 2) for row in responses]
    return [rows and [torch.tensor(row) for row in rows] for rows in (queries, responses, masks)]


def own_update(trl):
    """A subclass that steps the optimiser itself, through accelerate."""

    class Trainer(trl.PPOTrainer):
        def train_minibatch(self, old_logprobs, values, logprobs, logits, vpreds, *rest):
            *losses, stats = self.loss(old_logprobs, values, logits, vpreds, logprobs, *rest)
            self.accelerator.backward(sum(losses))
            self.optimizer.step()
            self.optimizer.zero_grad()
            return stats

    return Trainer


def own_loss(trl):
    return type("Trainer", (trl.PPOTrainer,), {"loss": lambda *args: trl.PPOTrainer.loss(*args)})


def statistics(trl, case, kind=None):
    """What two steps in a row return, without shuffling."""
    tok = tiny.word_tokenizer("abcdefgh")
    tok.model_input_names = ["input_ids", "attention_mask"]
    settings = {"batch_size": 4, "mini_batch_size": 2, "ppo_epochs": 2, "learning_rate": 1e-3, **CASES[case]}
    reference = None if case in ("plain", "lora") else build(trl, case, tok, salt="reference")
    trainer = (kind or trl.PPOTrainer)(trl.PPOConfig(**settings), build(trl, case, tok), reference, tok)
    queries, responses, masks = batch(case, original=trl.__name__ == "trl")
    with patch("numpy.random.permutation", np.arange):
        return [trainer.step(queries, responses, list(torch.tensor(row)), masks) for row in SCORES]


if __name__ == "__main__":
    import trl

    def rounded(stats):
        return {key: np.asarray(value, float).round(6).tolist() for key, value in stats.items()}

    lines = (f'"{case}": {json.dumps([rounded(step) for step in statistics(trl, case)])}' for case in CASES)
    print("{\n" + ",\n".join(lines) + "\n}")
