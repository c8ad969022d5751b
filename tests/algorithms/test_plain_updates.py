"""Whole updates, loss and gradient, against plain implementations."""

import statistics

import pytest
import runs
import torch
from plain_update import ENTROPY, KL, SETTINGS, PlainUpdate, regularisers

TURNS = [["chosen", "chosen"], ["written", "written"], ["chosen", "written"]]
CLIP = 0.05


def train(folder, model, turns, **algorithm):
    settings = {"env.kwargs.turns": turns, "algorithm": {"clip": CLIP, **algorithm}}
    return PlainUpdate(runs.train(folder, model, SETTINGS, settings), model)


@pytest.mark.parametrize("turns", TURNS, ids="-".join)
def test_ppo(turns, word_model, tmp_path):
    gamma, lam, token_lam, value_weight = 0.9, 0.7, 0.8, 0.4
    options = {"gamma": gamma, "lam": lam, "token_lam": token_lam, "value_weight": value_weight}
    plain = train(tmp_path, word_model, turns, name="ppo", cut_reply="end", **options)

    advantages, after = [], None
    for move in reversed(plain.old):
        advantage = move.reward - KL * (move.logprob - move.reference) - move.value
        if after is not None and after.episode == move.episode:
            discount, trace = (gamma, gamma * lam) if move.last else (1, token_lam)
            advantage += discount * after.value + trace * advantages[0]
        advantages, after = [float(advantage), *advantages], move
    mean, deviation = statistics.mean(advantages), statistics.stdev(advantages)

    def loss(moves):
        terms = [
            plain.clipped((new.logprob - old.logprob).exp(), (advantage - mean) / deviation, CLIP, CLIP)
            + value_weight * (new.value - (old.value + advantage)) ** 2 / 2
            - ENTROPY * new.entropy
            for new, old, advantage in zip(moves, plain.old, advantages, strict=True)
        ]
        return torch.stack(terms).mean()

    plain.assert_matches(loss)
    assert any(plain.clips)


@pytest.mark.parametrize("turns", TURNS, ids="-".join)
def test_grpo(turns, word_model, tmp_path):
    plain = train(tmp_path, word_model, turns, name="grpo")
    advantages = plain.group_advantages()

    def loss(moves):
        terms = [
            plain.clipped((new.logprob - old.logprob).exp(), advantages[new.episode], CLIP, CLIP)
            + regularisers(new)
            for new, old in zip(moves, plain.old, strict=True)
        ]
        return torch.stack(terms).mean()

    plain.assert_matches(loss)
    assert any(plain.clips)
