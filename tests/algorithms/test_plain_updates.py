"""Whole updates, loss and gradient, against plain implementations."""

import itertools
import statistics

import pytest
import runs
import torch
from plain_update import ENTROPY, KL, SETTINGS, PlainUpdate, regularisers

from sayso.distributed.launch import run_workers

TURNS = [["chosen", "chosen"], ["written", "written"], ["chosen", "written"]]
LOW, HIGH = 0.05, 0.02
GAMMA, LAM, TOKEN_LAM, VALUE_WEIGHT = 0.9, 0.7, 0.8, 0.4
OPTIONS = {
    "ppo": {"gamma": GAMMA, "lam": LAM, "token_lam": TOKEN_LAM, "value_weight": VALUE_WEIGHT},
    "gspo": {"kwargs": {"clip_low": LOW / 5, "clip_high": HIGH / 5}},
    "dapo": {"kwargs": {"clip_high": HIGH}},
    "cispo": {"kwargs": {"clip_high": 1 + HIGH}},
}


def ratio(new, old):
    return (new.logprob - old.logprob).exp()


def ppo(plain):
    advantages, after = [], None
    for move in reversed(plain.old):
        advantage = move.reward - KL * (move.logprob - move.reference) - move.value
        if after is not None and after.episode == move.episode:
            discount, trace = (GAMMA, GAMMA * LAM) if move.last else (1, TOKEN_LAM)
            advantage += discount * after.value + trace * advantages[0]
        advantages, after = [float(advantage), *advantages], move
    mean, deviation = statistics.mean(advantages), statistics.stdev(advantages)

    def loss(moves):
        terms = [
            plain.clipped(ratio(new, old), (advantage - mean) / deviation, LOW, LOW)
            + VALUE_WEIGHT * (new.value - (old.value + advantage)) ** 2 / 2
            - ENTROPY * new.entropy
            for new, old, advantage in zip(moves, plain.old, advantages, strict=True)
        ]
        return sum(terms) / len(terms)

    returns = [float(old.value) + advantage for old, advantage in zip(plain.old, advantages, strict=True)]
    explained = 1 - statistics.variance(advantages) / statistics.variance(returns)
    assert runs.metrics(plain.run)[1]["explained_variance"] == pytest.approx(explained, abs=1e-4)
    return loss


def clipped_terms(plain, moves, advantages, high):
    return [
        plain.clipped(ratio(new, old), advantages[new.episode], LOW, high) + regularisers(new)
        for new, old in zip(moves, plain.old, strict=True)
    ]


def grpo(plain):
    return lambda moves: sum(clipped_terms(plain, moves, plain.group_advantages(), LOW)) / len(moves)


def dapo(plain):
    plain.drop_flat_groups()
    return lambda moves: sum(clipped_terms(plain, moves, plain.group_advantages(), HIGH)) / len(moves)


def dr_grpo(plain):
    steps = [step for line in plain.episodes for step in line["steps"]]
    divisor = sum(1 if "candidates" in step else SETTINGS["policy.max_new_tokens"] for step in steps)
    return lambda moves: sum(clipped_terms(plain, moves, plain.group_advantages(scale=False), LOW)) / divisor


def gspo(plain):
    advantages = plain.group_advantages()

    def loss(moves):
        terms = []
        for _, pairs in itertools.groupby(zip(moves, plain.old, strict=True), lambda pair: pair[0].step):
            pairs = list(pairs)
            whole = torch.stack([ratio(*pair) for pair in pairs]).prod() ** (1 / len(pairs))
            clipped = plain.clipped(whole, advantages[pairs[0][0].episode], LOW / 5, HIGH / 5)
            terms.append(clipped + sum(regularisers(new) for new, _ in pairs) / len(pairs))
        return sum(terms) / len(terms)

    return loss


def cispo(plain):
    advantages = plain.group_advantages()

    def loss(moves):
        ratios = [ratio(new, old).item() for new, old in zip(moves, plain.old, strict=True)]
        plain.clips += [each > 1 + HIGH for each in ratios]
        terms = [
            -min(weight, 1 + HIGH) * advantages[new.episode] * new.logprob + regularisers(new)
            for new, weight in zip(moves, ratios, strict=True)
        ]
        return sum(terms) / len(terms)

    return loss


PLAIN = {each.__name__: each for each in (ppo, grpo, gspo, dapo, dr_grpo, cispo)}


def train(folder, model, name, turns, *more):
    algorithm = {"name": name, "clip": LOW, **OPTIONS.get(name, {})}
    kwargs = {"turns": turns, "flat_share": 0.5 if name == "dapo" else 0}
    return runs.train(folder, model, SETTINGS, {"env.kwargs": kwargs, "algorithm": algorithm}, *more)


def assert_matches(run, model, name):
    plain = PlainUpdate(run, model)
    plain.assert_matches(PLAIN[name](plain))
    assert any(plain.clips)


@pytest.mark.parametrize("turns", TURNS, ids="-".join)
@pytest.mark.parametrize("name", PLAIN)
def test_an_update_on_one_worker(name, turns, word_model, tmp_path):
    assert_matches(train(tmp_path, word_model, name, turns), word_model, name)


def test_the_clip_share_counts_the_ratios_outside_the_range(word_model, tmp_path):
    plain = PlainUpdate(train(tmp_path, word_model, "grpo", TURNS[1]), word_model)
    loss, shares = grpo(plain), []

    def counting(moves):
        pairs = zip(moves, plain.old, strict=True)
        shares.append(statistics.fmean(abs(ratio(*pair).item() - 1) > LOW for pair in pairs))
        return loss(moves)

    plain.assert_matches(counting)
    assert 0 < runs.metrics(tmp_path)[1]["clip_share"] == pytest.approx(statistics.mean(shares))


@pytest.mark.parametrize(("name", "turns"), [("grpo", TURNS[2]), ("grpo", TURNS[1]), ("ppo", TURNS[0])])
def test_an_update_with_a_lag(name, turns, word_model, tmp_path):
    cap, without_critic = 1.01, {"algorithm.value_weight": 0, "algorithm.gamma": 0, "algorithm.whiten": False}
    run = train(tmp_path, word_model, name, turns, {"rollout": {"lag": 1, "max_ratio": cap}}, without_critic)
    plain = PlainUpdate(run, word_model)
    # The starting weights played this batch, and they are the reference's.
    weights = [float((old.logprob - old.reference).exp()) for old in plain.old]
    if name == "ppo":
        advantages = [step["reward"] - step["value"] for line in plain.episodes for step in line["steps"]]
    else:
        advantages = [plain.group_advantages()[old.episode] for old in plain.old]

    def loss(moves):
        terms = [
            min(weight, cap) * plain.clipped(ratio(new, old), advantage, LOW, LOW)
            + (-ENTROPY * new.entropy if name == "ppo" else regularisers(new))
            for new, old, weight, advantage in zip(moves, plain.old, weights, advantages, strict=True)
        ]
        return sum(terms) / len(terms)

    plain.assert_matches(loss)
    share = statistics.fmean(weight > cap for weight in weights)
    assert 0 < runs.metrics(run)[1]["importance_clip_share"] == pytest.approx(share)


def test_the_log_has_the_advantage_of_each_episode(word_model, tmp_path):
    plain = PlainUpdate(train(tmp_path, word_model, "grpo", TURNS[2]), word_model)
    assert [line["advantage"] for line in plain.episodes] == pytest.approx(plain.group_advantages(), abs=1e-4)


def train_all(jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sayso.report.write_report", lambda runs: None)
        return [train(*job) for job in jobs]


@pytest.mark.slow
def test_updates_on_two_workers(word_model, tmp_path):
    jobs = [
        (tmp_path / f"{name}-{shard}", word_model, name, TURNS[1 + shard], {"distributed.shard": shard})
        for name in PLAIN
        for shard in (False, True)
    ]
    for run, job in zip(run_workers(train_all, jobs, workers=2), jobs, strict=True):
        assert_matches(run, word_model, job[2])
