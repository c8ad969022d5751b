import pytest
import tiny
import torch
from fake_wandb import fake_wandb  # noqa: F401

from sayso.compat import trl


@pytest.fixture
def tok():
    """Ids 0 to 7 are words, and 9 both ends and pads."""
    return tiny.word_tokenizer("abcdefgh")


@pytest.fixture
def build(tok):
    def trainer(body=None, *, peft_config=None, ref_model=None, given=(), kind=trl.PPOTrainer, **settings):
        body = body or tiny.gpt2(tok, initializer_range=0.2)
        family = "Seq2SeqLM" if body.config.is_encoder_decoder else "CausalLM"
        model = getattr(trl, f"AutoModelFor{family}WithValueHead").from_pretrained(
            body, peft_config=peft_config
        )
        config = trl.PPOConfig(**{"batch_size": 2, "mini_batch_size": 2, "ppo_epochs": 1, **settings})
        extra = given(model) if callable(given) else dict(given)
        return kind(config, model, ref_model, tok, **extra)

    return trainer


@pytest.fixture
def batch():
    queries, responses = [[1, 2, 3], [4]], [[0, 9], [5, 6, 7]]
    return [[torch.tensor(row) for row in rows] for rows in (queries, responses, [1.0, -2.0])]
