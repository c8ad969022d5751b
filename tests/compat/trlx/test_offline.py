"""SFT, RFT and ILQL."""

import math
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from sayso.compat import trl, trlx
from sayso.compat.trlx.trainer.accelerate_rft_trainer import select

STILL = {"optimizer__kwargs__lr": 0.0, "scheduler__kwargs__eta_min": 0.0}


def surprise(folder, ids):
    """Minus the log-probability of each token but the first."""
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0, :-1]
    return (-logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]).tolist()


def share_of_a(outputs, **_):
    return {"reward": [output.startswith("a") for output in outputs]}


def test_sft_learns_all_of_a_string_and_the_outputs_of_a_dialogue(configure, logged, folders):
    trlx.train(samples=["a b c", ["d e", "f", "g", "h"], "a"], config=configure("sft", train__total_steps=30))
    turns = surprise(folders["causal"], [3, 4, 5, 6, 7, 9])
    expected = [*surprise(folders["causal"], [0, 1, 2]), turns[1], *turns[3:]]
    assert logged["loss"][0] == pytest.approx(statistics.mean(expected), abs=1e-5)
    assert logged["loss"][-1] < 0.3


@pytest.mark.parametrize(("side", "ids", "first"), [("right", [0, 1, 2], 1), ("left", [9, 4, 9], 0)])
def test_a_dialogue_is_truncated_as_a_whole(configure, logged, folders, side, ids, first):
    config = configure("sft", train__seq_length=3, tokenizer__truncation_side=side)
    config.method.gen_kwargs["max_new_tokens"] = 1
    trlx.train(samples=[["a b", "c d e"]], config=config)
    assert logged["loss"][0] == pytest.approx(
        statistics.mean(surprise(folders["causal"], ids)[first:]), abs=1e-5
    )


def test_sft_shuffles_each_epoch_and_stops_after_the_last(configure, logged):
    config = configure("sft", train__batch_size=1, train__epochs=2, train__total_steps=99, **STILL)
    trlx.train(samples=[f"a {word}" for word in "abcdefgh"], config=config)
    first, second = logged["loss"][:8], logged["loss"][8:]
    assert first != second
    assert sorted(first) == sorted(second)


def test_rft_selects_distinct_outputs_above_their_prompts_threshold():
    scores = {0: [0, 1, 2, 3, 3], 1: [0, 0, 0, 0, 1], 2: [9, 9, 9, 9, 9]}
    pool = [{"prompt": [p], "text": str(score), "score": score} for p, row in scores.items() for score in row]
    assert [(*each["prompt"], each["score"]) for each in select(pool, 0.4)] == [
        (0, 2),
        (0, 3),
        (1, 1),
        (2, 9),
    ]


def test_rft_learns_and_samples_once_every_round(configure, logged, folders):
    sizes = []

    def reward_fn(samples, prompts, outputs, **extra):
        sizes.append((len(samples), *extra))
        return [float(output.startswith("a")) for output in outputs]

    settings = {
        "method__n_improve_steps": 5,
        "method__n_generations_per_prompt": 24,
        "method__start_percentile": 0.99,
    }
    config = configure("rft", train__epochs=10, train__total_steps=99, method__end_percentile=1, **settings)
    arguments = {"prompts": ["b", "c"], "eval_prompts": ["b", "c"] * 16, "metric_fn": share_of_a}
    trlx.train(reward_fn=reward_fn, config=config, **arguments)
    assert sizes == [(32, "tokenizer"), (48,), (48,), (32, "tokenizer")]
    assert logged["metrics/reward"][0] < 0.3
    assert logged["metrics/reward"][-1] > 0.6


def test_rft_trains_on_the_prompt_and_output_without_padding(configure, logged, folders, monkeypatch):
    replies = {1: [2, 9], 3: [4, 5, 6]}
    monkeypatch.setattr(
        "sayso.compat.classic.engine.write", lambda _, jobs, __: [replies[j.prompt[-1]] for j in jobs]
    )
    trlx.train(
        reward_fn=lambda samples, **_: [1] * len(samples), prompts=["a b", "d"], config=configure("rft")
    )
    expected = surprise(folders["causal"], [0, 1, 2, 9]) + surprise(folders["causal"], [3, 4, 5, 6])
    assert logged["loss"][0] == pytest.approx(statistics.mean(expected), abs=1e-5)


@pytest.mark.parametrize("two_qs", [True, False])
def test_ilqls_losses_by_hand(configure, logged, two_qs):
    settings = {"method__two_qs": two_qs, "method__beta": 0.5, "method__gamma": 0.9, "method__awac_scale": 2}
    samples = ["a b", ["c", "d", "e", "f"]]
    model = trlx.train(samples=samples, rewards=[3, 1], config=configure("ilql", **settings, **STILL)).model

    heads, terms = model.ilql_heads, []
    assert len(heads.q_heads) == 1 + two_qs
    for ids, places, reward in ([9, 0, 1, 9], [0, 1, 2], 0.5**0.5), ([2, 3, 4, 5, 9], [0, 2, 3], -(0.5**0.5)):
        output = model.base_model(torch.tensor([ids]), output_hidden_states=True)
        hidden = output.hidden_states[-1][0]
        for place, after in zip(places, [*places[1:], None], strict=True):
            state, token = hidden[place], ids[place + 1]
            goal = reward if after is None else 0.9 * heads.v_head(hidden[after])
            gain = min(head(state)[token] for head in heads.target_q_heads) - heads.v_head(state)
            q = sum((head(state)[token] - goal) ** 2 for head in heads.q_heads)
            v = (0.7 if gain >= 0 else 0.3) * gain**2
            cql = -sum(head(state).log_softmax(-1)[token] for head in heads.q_heads)
            awac = -(0.5 * gain).exp() * output.logits[0, place].log_softmax(-1)[token]
            terms.append([each.item() for each in (q, v, cql, awac, q + v + 0.1 * cql + 2 * awac)])
    found = [logged[f"losses/loss{name}"][0] for name in ("_q", "_v", "_cql", "_awac", "")]
    assert found == pytest.approx(torch.tensor(terms).mean(0).tolist(), abs=1e-5)


@pytest.mark.parametrize(("steps", "synced"), [(2, True), (3, False)])
def test_targets_follow_within_an_epoch(configure, steps, synced):
    settings = {"method__alpha": 1, "method__steps_for_target_q_sync": 2, "train__total_steps": steps}
    heads = trlx.train(
        samples=["a"] * 40, rewards=range(40), config=configure("ilql", **settings)
    ).model.ilql_heads
    assert torch.equal(heads.q_heads[0][2].bias, heads.target_q_heads[0][2].bias) == synced


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
@pytest.mark.slow
def test_guidance_prefers_the_rewarded_output_in_a_sweep(configure, logged, kind):
    settings = {
        "method__alpha": 0.5,
        "method__steps_for_target_q_sync": 1,
        "method__gen_kwargs__beta": [0, 8],
    }
    config = configure("ilql", kind, train__total_steps=30, **settings)
    samples = [["h", word] for word in "abcd"]
    trainer = trlx.train(
        dataset=(samples, [1, 0, 0, 0]), eval_prompts=["h"] * 32, metric_fn=share_of_a, config=config
    )
    assert logged["metrics/reward@beta=0"][-1] < 0.5
    assert logged["metrics/reward@beta=8"][-1] > 0.9
    assert trainer.model.generate(torch.tensor([[7]]), beta=8, temperature=0, max_new_tokens=1)[0, 1] == 0


def test_ilql_computes_q_values_a_chunk_of_tokens_at_a_time(configure, logged, monkeypatch):
    data, rows, linear = {"samples": ["a b c d e f g"] * 4, "rewards": range(4)}, [], torch.nn.Linear.forward
    trlx.train(**data, config=configure("ilql"))

    def watched(layer, inputs):
        if layer.weight.shape == (10, 64) and torch.is_grad_enabled():  # a Q head's last layer
            rows.append(len(inputs))
        return linear(layer, inputs)

    monkeypatch.setattr(torch.nn.Linear, "forward", watched)
    monkeypatch.setattr("sayso.algorithms.ilql.CHUNK_Q_VALUES", 3 * 10)
    trlx.train(**data, config=configure("ilql"))
    assert max(rows) == 3
    assert logged["losses/loss"][2:] == pytest.approx(logged["losses/loss"][:2], abs=1e-5)


def test_a_logit_mask_forbids_tokens_after_tokens(configure):
    only_the_next = ~torch.eye(10, dtype=torch.bool).roll(1, dims=1)
    config = configure("ilql", train__trainer_kwargs={"logit_mask": only_the_next})
    trainer = trlx.train(samples=["a", "b"], rewards=[0, 1], config=config)
    assert trainer.generate(torch.tensor([[0], [7]])).tolist() == [[0, 1, 2, 3], [7, 8, 9, 9]]


def test_short_samples_an_empty_metric_and_a_folder_of_trls_all_train(configure, logged, folders, tmp_path):
    trl.AutoModelForCausalLMWithValueHead.from_pretrained(folders["causal"]).save_pretrained(tmp_path / "trl")
    config = configure("sft", train__seq_length=3, model__model_path=str(tmp_path / "trl"))
    trlx.train(samples=["a b c"], metric_fn=lambda **_: {"wins": []}, config=config)
    assert math.isnan(logged["metrics/wins"][0])
    config = configure("ppo", model__model_path=str(tmp_path / "trl"))
    assert trlx.train(reward_fn=lambda samples, **_: [1.0] * len(samples), config=config).progress.step == 2
