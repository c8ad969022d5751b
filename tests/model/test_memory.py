"""Sizes that follow from the memory, and running out of it."""

import families
import oracle
import pytest
import runs
import torch

from sayso import UsageError
from sayso.model import load, memory

BATCH = families.CONTEXTS, families.CANDIDATES
KINDS = ["llama", "t5", "lfm2", "bloom"]


def policy(family, **options):
    return load(families.build(family), precision="float32", **options)


def loss(out, indices):
    return sum(scores.sum() * (1 + index) for scores, index in zip(out.scores, indices, strict=True)), len(
        indices
    )


def failing(*numbers):
    """A hook that runs out of memory in these of its calls, which `hook.calls` counts."""

    def hook(*_):
        hook.calls += 1
        if hook.calls in numbers:
            raise torch.OutOfMemoryError("injected")

    hook.calls = 0
    return hook


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("passes", [(1,), (3, 5, 7, 9, 11)])
def test_running_out_in_sampling_changes_no_sample(family, passes):
    lm, hook = policy(family), failing(*passes)

    def sample():
        with lm.frozen():
            groups = lm.generate(families.CONTEXTS[1:], 5, n=2, seed=0, repetition_penalty=1.2)
        return [(torch.tensor(sample.tokens), sample.logprobs) for group in groups for sample in group]

    expected = sample()
    lm.network.model_parts.blocks[-1].register_forward_hook(hook)
    oracle.assert_same_scores(sample(), expected)
    assert hook.calls > max(passes)


@pytest.mark.parametrize("family", KINDS)
def test_running_out_halfway_through_a_backward_pass_changes_no_update(family):
    results, hook = [], failing(2)
    for fails in (False, True):
        lm = policy(family, token_budget=12)
        if fails:  # in the second microbatch, once the later blocks have their gradients
            next(lm.network.model_parts.blocks[0].parameters()).register_hook(hook)
        stats = lm.update(*BATCH, loss, torch.optim.SGD(lm.parameters(), lr=0.01))
        results.append((stats, list(lm.parameters())))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
    assert hook.calls > 2


@pytest.mark.slow
def test_running_out_in_a_runs_backward_pass_changes_no_metric(gpt2_folder, tmp_path, monkeypatch, no_report):
    def losses(name):
        run = runs.train(tmp_path / name, gpt2_folder, {"env.id": "toy_envs:Mixed", "updates": 2})
        return [(line["loss"], line["grad_norm"]) for line in runs.metrics(run)]

    expected, hook, backward = losses("plain"), failing(2), torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda total: backward(total) or hook())
    torch.testing.assert_close(losses("failing"), expected, atol=1e-5, rtol=1e-4)
    assert hook.calls > 2


def test_passes_shrink_until_they_fit(caplog):
    lm = policy("llama")
    expected = oracle.scores(lm.model, *BATCH)

    def limit(_, args):
        if args[0].shape[1] > 18:
            torch.empty(2**60, dtype=torch.uint8)

    lm.network.model_parts.blocks[0].register_forward_pre_hook(limit)
    oracle.assert_same_scores(lm.score(*BATCH), expected)
    assert "Out of memory" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda lm: lm.score(*BATCH),
        lambda lm: lm.generate(families.CONTEXTS, 3),
        lambda lm: lm.update(*BATCH, loss, lm.optimizer()),
    ],
)
def test_a_sequence_that_cannot_fit_gives_one_message_and_leaves_the_settings(call):
    lm = policy("llama")
    lm.network.model_parts.blocks[0].register_forward_hook(failing(*range(99)))
    with pytest.raises(UsageError, match=r"does not fit.*model\.gradient_checkpointing.*model\.lora"):
        call(lm)
    assert (lm.token_budget, lm.network.recompute) == (2048, False)


def test_an_optimiser_that_cannot_fit_is_named():
    lm = policy("llama")
    optimizer = lm.optimizer()
    optimizer.register_step_pre_hook(failing(1))
    with pytest.raises(UsageError, match="optimiser's state does not fit"):
        lm.update(*BATCH, loss, optimizer)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_estimate_of_activations_is_close_to_what_a_pass_keeps(precision):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
    model = families.build("qwen3", **sizes).to(getattr(torch, precision))
    lm = load(model, precision=precision, lora={"rank": 1})
    weights, kept = {weight.untyped_storage().data_ptr() for weight in lm.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        lm.forward([[1]], [[[2] * 64]])
    measured = sum(storage.nbytes() for place, storage in kept.items() if place not in weights) / 64
    assert 0.9 < memory.activation_bytes(lm.network) / measured < 1.6


def test_the_budget_and_the_batch_follow_the_free_memory(monkeypatch):
    per_token, rows = memory.activation_bytes(policy("llama").network), []
    monkeypatch.setattr(memory, "available", lambda _: 600 * per_token)
    lm = policy("llama")
    assert lm.token_budget == 512
    lm.network.model_parts.blocks[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
    # Half is for keys and values: a row's own page of 32, and the 8 places of its prompt.
    monkeypatch.setattr(memory, "available", lambda _: 2 * 3 * 40 * 4 * lm.network.footprint.token)
    lm.generate([[first] for first in range(12)], 8, end_tokens=[])
    assert max(rows) == 3


@pytest.mark.slow
def test_rounding_in_frozen_experts_does_not_cost_the_tree_layout():
    model = families.build("gpt_oss", num_local_experts=16).bfloat16()
    assert load(model, precision="bfloat16", lora={"rank": 1}).layout == "tree"
    assert any(weight.dtype == torch.bfloat16 for weight in model.parameters())
