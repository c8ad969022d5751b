import json
import statistics

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from sayso.compat import trlx
from sayso.compat.trlx.data.configs import OptimizerConfig

PROMPTS = ["a b c", "d", "e f", "g"]


def count_a(outputs, **_):
    return [float(output.replace("</s>", "").split().count("a")) for output in outputs]


@pytest.fixture
def run(configure, tmp_path):
    """Train, and return the trainer and its last epoch's rollouts."""

    def train(reward_fn=count_a, prompts=PROMPTS, stop_sequences=(), **changes):
        config = configure("ppo", train__rollout_logging_dir=str(tmp_path), **changes)
        trainer = trlx.train(
            reward_fn=reward_fn, prompts=prompts, config=config, stop_sequences=stop_sequences
        )
        return trainer, json.loads(max(tmp_path.glob("epoch-*.json")).read_text())

    return train


def plain_logprobs(model, rollout):
    query, response = rollout["query_tensor"], rollout["response_tensor"]
    logits = model(torch.tensor([query + response])).logits[0, len(query) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response]


@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
@pytest.mark.slow
def test_ppo_learns(configure, logged, kind):
    changes = {
        "train__batch_size": 32,
        "method__num_rollouts": 32,
        "method__ppo_epochs": 2,
        "train__total_steps": 16,
    }
    trlx.train(reward_fn=count_a, prompts=PROMPTS * 8, config=configure("ppo", kind, **changes))
    assert logged["reward/mean"][0] < 0.8
    assert logged["reward/mean"][-1] > 1.5
    assert logged["ratio"][0] == pytest.approx(1, abs=1e-5)
    assert logged["policy/sqrt_kl"][0] == pytest.approx(0, abs=1e-3)


def test_the_first_step_by_hand_with_eos_trained_and_padding_left_out(run, logged):
    settings = {
        "train__total_steps": 1,
        "train__batch_size": 16,
        "method__num_rollouts": 16,
        "method__lam": 1,
    }
    _, rollouts = run(lambda samples, **_: [2.0] * len(samples), **settings)

    assert any(each["response_tensor"][-1] == 9 and len(each["response_tensor"]) < 3 for each in rollouts)
    for each in rollouts:
        assert 9 not in each["response_tensor"][:-1]
        assert each["rewards"] == pytest.approx([0] * (len(each["response_tensor"]) - 1) + [2], abs=1e-6)
    errors = [(2 - value) ** 2 for each in rollouts for value in each["values"]]
    assert logged["losses/value_loss"] == pytest.approx([statistics.mean(errors) / 2], abs=1e-5)
    assert logged["losses/policy_loss"] == pytest.approx([0], abs=1e-5)  # the mean of whitened advantages
    assert logged["padding_percentage"] == pytest.approx([1 - len(errors) / 48])


@pytest.mark.parametrize("unfrozen", [-1, 0, 1])
def test_the_reference_is_the_initial_model_and_the_kl_counts_responses(run, logged, folders, unfrozen):
    changes = {"method__init_kl_coef": 0.5, "method__ppo_epochs": 1, "model__num_layers_unfrozen": unfrozen}
    trainer, rollouts = run(lambda samples, **_: [0] * len(samples), **changes)

    initial = AutoModelForCausalLM.from_pretrained(folders["causal"])
    gaps = [torch.tensor(each["logprobs"]) - plain_logprobs(initial, each).detach() for each in rollouts]
    assert torch.cat(gaps).abs().max() > 1e-3
    for each, gap in zip(rollouts, gaps, strict=True):
        assert each["rewards"] == pytest.approx((-0.5 * gap).tolist(), abs=1e-5)
    kl = statistics.mean((gap.exp() - 1 - gap).sum().item() for gap in gaps)
    assert logged["policy/sqrt_kl"][-1] ** 2 == pytest.approx(kl, abs=1e-5)
    for name, weight in initial.named_parameters():
        trains = unfrozen == -1 or "ln_f" in name or (unfrozen == 1 and ".h.1." in name)
        assert torch.equal(trainer.model.base_model.get_parameter(name), weight) != trains, name


def test_another_architecture_trains_its_top_block_and_its_untied_output(run):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    trainer, _ = run(model__model_path=LlamaConfig(vocab_size=10, **sizes), model__num_layers_unfrozen=1)
    reference = trainer.engine.reference.model
    for name, weight in trainer.model.base_model.named_parameters():
        frozen = "embed" in name or ".layers.0." in name
        assert (weight is reference.get_parameter(name)) == frozen, name
        assert torch.equal(weight, reference.get_parameter(name)) == frozen, name


@pytest.mark.parametrize(
    ("changes", "deviation"),
    [
        ({}, 1),
        ({"method__scale_reward": "ref", "method__ref_std": 4}, 4),
        ({"method__scale_reward": "ref"}, statistics.stdev([10, -1])),
        ({"method__scale_reward": "running"}, statistics.stdev([10, -1, 10, -1])),
    ],
)
def test_scores_are_clipped_then_scaled(run, changes, deviation):
    fixed = {"method__gen_kwargs__min_new_tokens": 3, "method__chunk_size": 2}
    _, rollouts = run(lambda samples, **_: [12, [-2, 1]] * (len(samples) // 2), **fixed, **changes)
    found = [reward * deviation for each in rollouts[2:] for reward in each["rewards"]]
    assert found == pytest.approx([0, 0, 10, -2, 1, 0], abs=1e-4)


def test_a_reward_models_column_of_scores_joins_the_last_token(run):
    fixed = {"method__gen_kwargs__min_new_tokens": 3, "train__total_steps": 1}
    _, rollouts = run(lambda samples, **_: torch.ones(len(samples), 1), **fixed)
    assert rollouts[0]["rewards"] == pytest.approx([0, 0, 1], abs=1e-4)


def test_the_kl_weight_adapts_after_each_pass(run):
    settings = {"method__target": 6, "method__horizon": 8, "train__batch_size": 2, "train__total_steps": 5}
    assert run(**settings)[0].kl_ctl.value == pytest.approx(0.001 * (1 - 0.2 * 2 / 8) ** 2)


def test_callbacks_see_cut_outputs_and_extra_keys_and_the_sampled_ids_are_trained(
    run, gpt2_folder, monkeypatch
):
    tok = AutoTokenizer.from_pretrained(gpt2_folder)
    letters = [tok.convert_tokens_to_ids(letter) for letter in "redĠ!x"]  # not how "red" is tokenised
    monkeypatch.setattr("sayso.compat.classic.engine.write", lambda lm, jobs, guide: [letters] * len(jobs))
    prompts, calls = [{"prompt": "say:", "answer": 7}], []

    def reward_fn(tokenizer, **arguments):
        calls.append(arguments)
        return [1]

    paths = {"model__model_path": gpt2_folder, "tokenizer__tokenizer_path": gpt2_folder}
    _, rollouts = run(reward_fn, prompts, ["x", "!"], **paths)

    assert calls[0] == {"samples": ["say:red"], "prompts": ["say:"], "outputs": ["red"], "answer": [7]}
    assert calls[1]["outputs"] == ["red</s>"]
    assert rollouts[0]["response_tensor"] == letters[:3] != tok("red").input_ids
    assert prompts == [{"prompt": "say:", "answer": 7}]


def test_rollouts_can_have_their_own_generation_arguments_and_prompts_are_truncated(run):
    changes = {"method__gen_experience_kwargs": {"max_new_tokens": 1}, "tokenizer__truncation_side": "left"}
    _, rollouts = run(prompts=["a b c"], train__seq_length=5, **changes)
    assert {(*each["query_tensor"], len(each["response_tensor"])) for each in rollouts} == {(1, 2, 1)}
    with pytest.raises(ValueError, match="must exceed max_new_tokens"):
        run(train__seq_length=3)


def test_minibatch_gradients_are_averaged(configure, monkeypatch):
    """With equal rollouts, each minibatch has the gradient of the whole batch."""
    monkeypatch.setattr("sayso.compat.classic.engine.write", lambda lm, jobs, guide: [[0, 1]] * len(jobs))
    found = []
    for size in (None, 2):
        config = configure("ppo", train__minibatch_size=size, train__total_steps=1)
        config.optimizer = OptimizerConfig("sgd", {"lr": 0.1})
        trainer = trlx.train(reward_fn=count_a, prompts=["a"], config=config)
        found.append(parameters_to_vector(trainer.model.v_head.parameters()))
    torch.testing.assert_close(*found)


def test_the_value_head_can_have_blocks_of_its_own(run):
    trainer, _ = run(method__num_value_layers_unfrozen=1, method__vf_coef=1)
    policy, critic = (each.transformer.h for each in (trainer.model.base_model, trainer.model.value_branch))
    assert critic[0].mlp.c_fc.weight is policy[0].mlp.c_fc.weight
    initial = trainer.engine.reference.model.transformer.h
    tops = [blocks[1].mlp.c_fc.weight for blocks in (policy, critic, initial)]
    assert not any(torch.equal(tops[index], tops[index - 1]) for index in range(3))


def test_generate_ignores_padding_and_keeps_the_prompt(run):
    trainer, _ = run()
    inputs = trainer.tokenizer(PROMPTS, padding=True, return_tensors="pt")
    options = {"do_sample": False, "max_new_tokens": 4, "pad_token_id": 9}
    expected = trainer.model.base_model.generate(
        inputs.input_ids, attention_mask=inputs.attention_mask, **options
    )
    assert torch.equal(trainer.generate(inputs.input_ids, inputs.attention_mask, **options), expected)


@pytest.mark.parametrize("logged_in", [True, False])
def test_wandb_is_used_where_it_starts(run, fake_wandb, logged_in):
    fake_wandb.init.side_effect = None if logged_in else fake_wandb.errors.UsageError("no key")
    trainer, _ = run(train__tracker="wandb", train__run_name="first", train__project_name="mine")
    assert trainer.progress.step == 2
    assert {"name": "first", "project": "mine"}.items() <= fake_wandb.init.call_args.kwargs.items()
    assert fake_wandb.init.return_value.log.called == logged_in


def test_trlxs_keys_reach_tensorboard(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(train__tracker="tensorboard", train__logging_dir=str(tmp_path / "logs"))
    groups = {
        "": "learning_rate_group_0 ratio padding_percentage kl_ctl_value reward/mean",
        "time/": "forward backward generate",
        "losses/": "total_loss policy_loss value_loss",
        "policy/": "approx_kl clipfrac sqrt_kl kl_per_token",
        "values/": "mean min max std clipfrac values_error",
        "old_values/": "mean min max std",
        "returns/": "mean min max std",
        "rollout_scores/": "mean std running_mean running_std",
    }
    found = EventAccumulator(str(tmp_path / "logs" / "trlx")).Reload().Tags()["scalars"]
    assert set(found) == {prefix + name for prefix, names in groups.items() for name in names.split()}


@pytest.mark.slow
def test_each_loss_setting_and_the_seed_change_the_result(run):
    def weights(**changes):
        return parameters_to_vector(run(**changes)[0].model.parameters())

    plain = weights()
    assert torch.equal(weights(), plain)
    for name in ("gamma", "lam", "cliprange", "cliprange_value", "vf_coef"):
        assert not torch.equal(weights(**{f"method__{name}": 1e-3}), plain), name
    assert not torch.equal(weights(train__seed=1), plain)
