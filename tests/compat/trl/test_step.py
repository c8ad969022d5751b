"""Where `step` differs from the original on purpose, and the options that its recorded cases leave out."""

import statistics
import warnings
from unittest.mock import MagicMock

import numpy as np
import pytest
import tiny
import torch
from torch.nn.utils import parameters_to_vector

from sayso.compat import trl
from sayso.errors import UsageError


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def sgd(model):
    return {"optimizer": torch.optim.SGD(model.parameters(), lr=1.0)}


def test_every_update_is_clipped_to_the_norm_that_the_config_has_then(build, batch):
    trainer = build(max_grad_norm=0.01, given=sgd)
    for norm in (0.01, 0.01, 0.03):
        before, trainer.config.max_grad_norm = weights(trainer.model), norm
        trainer.step(*batch)
        assert (weights(trainer.model) - before).norm().item() == pytest.approx(norm, rel=1e-2)


@pytest.mark.parametrize("centre", [False, True])
def test_scores_are_scaled_by_all_so_far(build, batch, centre):
    trainer = build(use_score_scaling=True, use_score_norm=centre)
    trainer.step(*batch)
    stats = trainer.step(*batch[:2], [torch.tensor([5]), torch.tensor(8.0, dtype=torch.bfloat16)])
    expected = (6.5 - 3 * centre) / statistics.stdev([1, -2, 5, 8])
    assert stats["ppo/mean_scores"] == pytest.approx(expected)


def test_momentum_moves_nothing_when_every_minibatch_is_rejected(build, batch):
    trainer = build(learning_rate=1e-2)
    trainer.step(*batch)
    before = weights(trainer.model)
    trainer.config.ratio_threshold = 0.5
    with pytest.warns(UserWarning, match="ratio_threshold"):
        stats = trainer.step(*batch)
    assert torch.equal(weights(trainer.model), before)
    assert stats["ppo/loss/total"] == stats["ppo/loss/policy"] == stats["ppo/loss/value"] == 0


def test_a_rejected_minibatch_adds_nothing_to_the_update_of_the_others(build, batch, monkeypatch):
    monkeypatch.setattr(np.random, "permutation", np.arange)
    settings = {"mini_batch_size": 1, "gradient_accumulation_steps": 2, "ppo_epochs": 2, "cliprange": 9}

    def second_update(threshold):
        optimizer = lambda model: {"optimizer": torch.optim.SGD(model.parameters(), lr=0.01)}  # noqa: E731
        trainer, gradients = build(**settings, ratio_threshold=threshold, given=optimizer), []
        bias = trainer.model.v_head.summary.bias
        trainer.optimizer.register_step_pre_hook(lambda *_: gradients.append(bias.grad.item()))
        with warnings.catch_warnings(action="ignore"):
            return trainer.step(*batch), gradients

    stats, _ = second_update(10)
    ratios = stats["ppo/policy/ratio"].reshape(2, 2, 4)[1]
    means = [ratios[0, 2:].mean(), ratios[1, :3].mean()]
    assert max(means) > 1.001 > min(means)
    both, one = (second_update(threshold)[1] for threshold in (10, 1.001))
    assert one[0] == both[0]
    assert one[1] not in (0, both[1])


def test_checkpointing_recomputes_with_dropout_off_and_changes_nothing(build, batch):
    runs = []
    for checkpointing in (False, True):
        trainer, modes = build(gradient_checkpointing=checkpointing, given=sgd), []
        trainer.model.train()
        block = trainer.model.pretrained_model.transformer.h[0]
        block.ln_1.register_forward_hook(lambda module, *_, modes=modes: modes.append(module.training))
        stats = trainer.step(*batch)
        runs.append((modes, weights(trainer.model)))
        np.testing.assert_allclose(stats["ppo/policy/ratio"], 1, atol=1e-5)
        assert stats["objective/kl"] == pytest.approx(0, abs=1e-5)
    assert [modes for modes, _ in runs] == [[False] * 2, [False] * 3]
    torch.testing.assert_close(runs[0][1], runs[1][1])


def test_the_first_token_of_a_seq2seq_response_is_trained(build, tok):
    trainer = build(tiny.t5(tok), batch_size=1, mini_batch_size=1)
    start = torch.tensor([[9]])
    expected = trainer.model.pretrained_model(
        torch.tensor([[1, 2]]), decoder_input_ids=start
    ).logits.log_softmax(-1)
    stats = trainer.step([torch.tensor([1, 2])], [torch.tensor([9, 3])], [torch.tensor(2.0)])
    assert stats["objective/entropy"] == pytest.approx(-expected[0, 0, 3].item(), abs=1e-5)
    assert stats["ppo/returns/mean"] == pytest.approx(2.0, abs=1e-5)
    assert stats["ppo/returns/var"] == 0  # of one token
    assert all(np.isfinite(value).all() for value in stats.values())


def test_padding_enters_neither_positions_nor_whitened_rewards(build, batch, tok):
    tok.padding_side = "left"
    trainer = build(whiten_rewards=True, lam=1.0)
    plain = trainer.model.pretrained_model(torch.tensor([[4, 5, 6, 7]])).logits[0].log_softmax(-1)
    stats = trainer.step(*batch)

    rewards = np.array([0, 1, 0, 0, -2])
    rewards = (rewards - rewards.mean()) / rewards.std(ddof=1) + rewards.mean()
    returns = [*rewards[1::-1].cumsum(), *rewards[:1:-1].cumsum()]
    assert stats["ppo/returns/mean"] == pytest.approx(np.mean(returns), abs=1e-4)
    assert stats["objective/logprobs"][1, 1:] == pytest.approx(plain[range(3), [5, 6, 7]].tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, [torch.tensor([1])], "queries holds 1 tensors, but batch_size is 2"),
        (0, torch.ones(2, 2), "queries must be a list"),
        (1, [torch.tensor([1]), torch.tensor([])], r"responses\[1\] is empty"),
        (1, [torch.tensor([[1]]), torch.tensor([1])], r"responses\[0\] has shape \[1, 1\]"),
        (2, [torch.tensor(1.0), torch.ones(2)], r"scores\[1\] must be a tensor of shape"),
        (2, [torch.tensor(1.0), torch.tensor(torch.nan)], r"index \[1\] is nan"),
        (3, [torch.ones(2), torch.ones(2)], r"response_masks\[1\] has 2 values for 3 tokens"),
    ],
)
def test_a_bad_batch_is_refused_by_name(build, batch, position, value, message):
    batch[position : position + 1] = [value]
    with pytest.raises(UsageError, match=message):
        build().step(*batch)


def test_the_schedule_advances_once_a_step(build, batch):
    def halving(model):
        given = sgd(model)
        return given | {"lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(given["optimizer"], 0.5)}

    trainer = build(given=halving, ppo_epochs=2, max_grad_norm=1e-3)
    assert [trainer.step(*batch)["ppo/learning_rate"] for _ in range(3)] == [1, 0.5, 0.25]


def test_a_launch_file_overrides_accumulation_and_clipping(build, batch, monkeypatch):
    monkeypatch.setenv("SAYSO_LAUNCH", '{"accumulation": 2, "clip": 0.01}')
    trainer = build(given=sgd)
    start, moves = weights(trainer.model), []
    for _ in range(2):
        trainer.step(*batch)
        moves.append((weights(trainer.model) - start).norm().item())
    assert moves == pytest.approx([0, 0.01], rel=1e-2)


def test_shared_layers_freeze_and_share_storage(build, batch):
    trainer = build(given={"num_shared_layers": 1}, learning_rate=1e-2)
    before = weights(trainer.ref_model)
    trainer.step(*batch)
    assert torch.equal(weights(trainer.ref_model), before)
    for name, weight in trainer.model.named_parameters():
        below = any(part in name for part in (".wte.", ".wpe.", ".h.0."))
        assert weight.requires_grad != below, name
        assert (weight.data_ptr() == trainer.ref_model.get_parameter(name).data_ptr()) == below, name


def test_only_a_better_model_is_uploaded(build, batch, monkeypatch):
    monkeypatch.setattr("huggingface_hub.HfApi", hub := MagicMock())
    trainer = build(push_to_hub_if_best_kwargs={"repo_id": "someone/model"}, compare_steps=2)
    uploads = []
    for score in (1.0, 9.0, 0.0, 9.0, 2.0):
        trainer.step(*batch[:2], [torch.tensor(score)] * 2)
        uploads.append(hub().upload_folder.call_count)
    assert uploads == [1, 1, 1, 1, 2]


def test_statistics_reach_tensorboard(build, batch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = build(
        log_with="tensorboard", project_kwargs={"logging_dir": tmp_path}, tracker_project_name="mine"
    )
    trainer.log_stats(trainer.step(*batch), {}, batch[2])
    events = EventAccumulator(str(tmp_path / "mine")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("env/reward_mean")] == [(1, -0.5)]
    assert events.Scalars("objective/kl_coef")[0].value == pytest.approx(0.2)


def test_wandb_gets_the_table_of_replies(build, batch, fake_wandb):
    trainer = build(log_with="wandb", tracker_kwargs={"wandb": {"name": "first"}})
    trainer.log_stats({}, {"query": ["a", "b"], "response": ["c", "d"]}, batch[2])
    assert fake_wandb.init.call_args.kwargs["name"] == "first"
    fake_wandb.Table.assert_called_with(
        columns=["query", "response", "reward"], rows=[["a", "c", 1], ["b", "d", -2]]
    )
    assert "game_log" in fake_wandb.init().log.call_args.args[0]


@pytest.mark.parametrize("name", ["accelerator_kwargs", "project_kwargs"])
def test_an_unknown_key_is_refused(build, name):
    with pytest.raises(UsageError, match=f"{name} does not support 'colour'"):
        build(**{name: {"colour": 1}})


def test_a_bare_model_is_refused(tok):
    with pytest.raises(UsageError, match="model must be a model with a value head"):
        trl.PPOTrainer(trl.PPOConfig(), tiny.gpt2(tok), None, tok)


@pytest.mark.parametrize("on", [False, True])
def test_unused_columns_and_the_device_cache_are_dropped_on_request(build, batch, monkeypatch, on):
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache := MagicMock())
    rows = pytest.importorskip("datasets").Dataset.from_dict({"query": list("abcde"), "note": list("vwxyz")})
    trainer = build(remove_unused_columns=on, optimize_device_cache=on, given={"dataset": rows})
    trainer.step(*batch)
    assert empty_cache.called == on
    assert [list(each) for each in trainer.dataloader] == [["query"] if on else ["query", "note"]] * 2


def test_the_accelerators_saved_state_holds_the_model_and_the_optimiser(build, batch, tmp_path):
    trainer, resumed = build(learning_rate=0.01), build(learning_rate=0.01)
    trainer.step(*batch)
    trainer.accelerator.save_state(tmp_path)
    resumed.accelerator.load_state(tmp_path)
    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    torch.testing.assert_close(*(each.optimizer.state_dict()["state"] for each in (resumed, trainer)))
