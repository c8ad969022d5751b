import contextlib
import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import oracle
import pytest
import tiny
import torch

from sayso import UsageError
from sayso.model import GradientStep, Loss, ValueHead, load

CONTEXTS = [[1, 2, 3, 4], [9, 0], [1, 2, 3, 4, 5, 6, 7], [8, 8, 8], [1, 2, 3, 4]]
CANDIDATES = [[[5, 6], [5, 7, 8], [0]], [[4, 4, 4], [2]], [[3]], [[n, 1] for n in range(9)], [[9, 9]]]


def weighted(out, indices):
    total = sum((index + 1) * scores.sum() for index, scores in zip(indices, out.scores, strict=True))
    return Loss(total, sum(map(len, out.scores)), {"index": (sum(indices), len(indices))})


def expected_loss(lm):
    scores = oracle.scores(lm.model, CONTEXTS, CANDIDATES)
    return sum((index + 1) * own.sum() for index, own in enumerate(scores)) / 16


def weights(lm):
    return torch.nn.utils.parameters_to_vector(lm.parameters()).detach()


@pytest.mark.parametrize("budget", [1, 12, 500])
def test_microbatches_give_the_whole_batchs_gradient(build, budget):
    lm, parts = build(), []
    stats = lm.backward(
        CONTEXTS, CANDIDATES, lambda out, at: parts.append(at) or weighted(out, at), token_budget=budget
    )
    expected = expected_loss(lm)
    oracle.assert_same_gradient(
        oracle.stored_gradient(lm.parameters()), oracle.gradient(expected, lm.parameters())
    )
    assert stats == pytest.approx({"loss": expected.item(), "index": 2})
    assert sorted(index for part in parts for index in part) == [0, 1, 2, 3, 4]
    assert (len(parts) == 1) == (budget == 500)


def test_backward_adds_to_a_gradient_that_is_there(gpt2):
    for _ in range(2):
        gpt2.backward(CONTEXTS, CANDIDATES, weighted)
    expected = oracle.gradient(2 * expected_loss(gpt2), gpt2.parameters())
    oracle.assert_same_gradient(oracle.stored_gradient(gpt2.parameters()), expected)


def test_an_episode_and_a_group_each_stay_one_path(gpt2, fed):
    episode = [list(range(length)) for length in range(10, 101, 10)]
    contexts, counts = [*episode, *[[200] * 30] * 4], fed(gpt2)
    candidates = [[[250, 1]]] * 10 + [[[n, 1]] for n in range(4)]
    gpt2.backward(contexts[::-1], candidates[::-1], weighted, token_budget=40)
    assert counts == [100 + 10, 30 + 4]


@pytest.mark.parametrize("limit", [None, 0.5])
def test_an_update_steps_on_the_clipped_gradient_and_leaves_none(gpt2, limit):
    gradient, before = oracle.gradient(expected_loss(gpt2), gpt2.parameters()), weights(gpt2)
    gpt2.backward([[1]], [[[2]]], weighted)  # left over, and must not count
    optimizer = gpt2.optimizer(torch.optim.SGD, lr=1.0)
    stats = gpt2.update(CONTEXTS, CANDIDATES, weighted, optimizer, max_grad_norm=limit, token_budget=12)
    oracle.assert_same_gradient(before - weights(gpt2), gradient * (limit / gradient.norm() if limit else 1))
    assert (stats["grad_norm"], stats["skipped"]) == pytest.approx((gradient.norm().item(), 0), rel=1e-3)
    assert all(parameter.grad is None for parameter in gpt2.parameters())


@pytest.mark.parametrize(("factor", "count", "skipped"), [(torch.nan, 1, 1), (torch.inf, 1, 1), (0.0, 0, 0)])
def test_a_broken_or_fully_masked_batch_moves_nothing(gpt2, factor, count, skipped):
    before, optimizer = weights(gpt2), gpt2.optimizer(torch.optim.AdamW, lr=0.1)
    stats = gpt2.update([[1]], [[[2]]], lambda out, _: (out.scores[0].sum() * factor, count), optimizer)
    assert stats["skipped"] == skipped
    assert skipped or stats["loss"] == 0
    assert torch.equal(weights(gpt2), before)


def test_mistakes_are_named(gpt2):
    optimizer = gpt2.optimizer(lr=0.1)
    with gpt2.frozen(), pytest.raises(UsageError, match="frozen"):
        gpt2.update(CONTEXTS, CANDIDATES, weighted, optimizer)
    with pytest.raises(UsageError, match="not its mean"):
        gpt2.update(CONTEXTS, CANDIDATES, lambda out, _: out.scores[0].mean(), optimizer)


def saved_bytes(call):
    """What autograd holds for the backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        call()
    return sum(sizes)


@pytest.mark.parametrize("lora", [None, {"dropout": 0.5}])
@pytest.mark.slow
def test_checkpointing_saves_memory_and_changes_no_result(build, lora):
    plain, asked, preset = build(lora=lora), build(lora=lora, gradient_checkpointing=True), build(lora=lora)
    preset.model.gradient_checkpointing_enable()
    batch = [list(range(30))], [[list(range(9))]]
    for lm in (asked, preset):
        assert saved_bytes(lambda lm=lm: lm.forward(*batch)) < 0.6 * saved_bytes(
            lambda: plain.forward(*batch)
        )
        lm.model.train()
        total = lm.forward(*batch).scores[0].sum()
        total.backward(retain_graph=True)
        total.backward()
        expected = oracle.gradient(2 * oracle.scores(plain.model, *batch)[0].sum(), plain.parameters())
        oracle.assert_same_gradient(oracle.stored_gradient(lm.parameters()), expected)


@pytest.mark.slow
def test_live_tensors_stay_flat_over_many_steps(gpt2):
    gpt2.add_head("value", ValueHead(32))
    optimizer, kept = gpt2.optimizer(lr=1e-3), []

    def live_after(steps):
        for step in steps:
            with gpt2.frozen():
                reply = gpt2.generate([[step, 1]], 2, seed=step)[0][0].tokens
            kept.append(gpt2.update([[step, 1]], [[reply]], weighted, optimizer))
        return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())

    gc.collect()
    gc.disable()  # so that a cycle which holds tensors counts as a leak
    try:
        assert live_after(range(5)) == live_after(range(5, 200))
    finally:
        gc.enable()


RESIDENT_MEMORY = """
import psutil, tiny
from sayso.model import load

lm = load(tiny.gpt2(tiny.tokenizer(), n_embd=256, n_layer=1), device="cpu")
optimizer = lm.optimizer(lr=1e-4)
for step in range(200):
    lm.update([[1] * (1 + 67 * step % 200)], [[[3]]], lambda out, _: (out.scores[0].sum(), 1), optimizer)
    if step in (49, 199):
        print(psutil.Process().memory_info().rss // 2**20)
"""


@pytest.mark.slow
def test_resident_memory_stays_flat_although_every_pass_has_a_new_length():
    command = [sys.executable, "-c", RESIDENT_MEMORY]
    warm, last = map(int, subprocess.check_output(command, cwd=Path(oracle.__file__).parent).split())
    assert last - warm < 60


def test_threads_can_recompute_blocks_at_once_as_those_of_two_gpus_do(tok):
    model = tiny.gpt2(tok)
    lm = load(model, precision="float32", gradient_checkpointing=True)
    batches = [([[1, 2, 3, 4, 5]], [[[6]]]), ([[7, 8, 9]], [[[1, 2], [3]]])]
    gradient = partial(oracle.gradient, parameters=list(model.parameters()))
    expected = [gradient(oracle.scores(model, *batch)[0].sum()) for batch in batches]
    totals = [lm.forward(*batch).scores[0].sum() for batch in batches]
    model.transformer.h[-1].ln_1.register_forward_pre_hook(lambda *_: time.sleep(0.05))
    with ThreadPoolExecutor(2) as threads:
        for found, wanted in zip(threads.map(gradient, totals), expected, strict=True):
            oracle.assert_same_gradient(found, wanted)


@pytest.mark.parametrize("count", [None, -1, torch.ones(2)])
def test_a_count_must_be_one_number_that_is_not_negative(gpt2, count):
    with pytest.raises(UsageError, match="count must be"):
        gpt2.backward(CONTEXTS, CANDIDATES, lambda out, _: (out.scores[0].sum(), count))


def test_a_head_that_the_optimiser_lacks_draws_a_warning(gpt2):
    optimizer = gpt2.optimizer()
    gpt2.add_head("value", ValueHead(32))
    with pytest.warns(UserWarning, match="the optimiser lacks"):
        gpt2.update(CONTEXTS, CANDIDATES, lambda out, rows: (out.heads["value"].sum(), len(rows)), optimizer)


def test_items_with_one_label_share_a_microbatch(gpt2):
    batch = [([index % 3, index, 7, 7], [[1, 2]]) for index in range(9)]
    assert sorted(gpt2.split(batch, token_budget=1)) == [[index] for index in range(9)]
    assert sorted(gpt2.split(batch, "aabbbcdda", token_budget=1)) == [[0, 1, 8], [2, 3, 4], [5], [6, 7]]
    assert gpt2.split(batch, "aabbbcdda") == [list(range(9))]


def test_a_gradient_step_divides_once_clips_and_survives_an_error():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1.0)
    with GradientStep(optimizer, max_norm=2.5) as step:
        step.backward((weight[0] * 12 + 2, 1, {"size": (5, 1)}))
        step.backward((weight[1] * 16, 3, {"size": (1, 2)}))
    assert step.stats == pytest.approx({"loss": 0.5, "size": 2, "grad_norm": 5, "skipped": 0})
    assert weight.tolist() == pytest.approx([-1.5, -2])
    with contextlib.suppress(KeyError), GradientStep(optimizer) as step:
        step.backward((weight.sum(), 1))
        raise KeyError
    assert (weight.grad, weight.tolist()) == (None, pytest.approx([-1.5, -2]))
