import pytest
import tiny
import torch
from transformers import GPT2ForSequenceClassification

from sayso.envs.reward_model import as_classifier


def test_a_model_that_is_saved_again_gives_its_new_rewards(tmp_path):
    tokenizer = tiny.tokenizer()
    config = tiny.gpt2(tokenizer).config
    config.num_labels, config.pad_token_id = 1, tokenizer.eos_token_id
    model, rewards = GPT2ForSequenceClassification(config), []
    for _ in range(2):
        with torch.no_grad():
            model.score.weight *= -2
        tiny.save(tmp_path, model, tokenizer)
        rewards += as_classifier(tmp_path)(["go"], [" left"])
    assert rewards[0] != 0
    assert rewards[1] == pytest.approx(-2 * rewards[0])
