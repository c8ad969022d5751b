import math

import pytest
import torch

from sayso import functional
from sayso.errors import UsageError


def test_the_policy_loss_and_its_gradient_by_hand():
    logprobs = torch.tensor([1.0, 2.0, 2.0, 0.5, 0.5]).log().requires_grad_()
    loss = functional.clipped_policy_loss(logprobs, torch.zeros(5), torch.tensor([1, 1, -1, 1, -1]), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-1, -1.2, 2, -0.5, 0.8])
    assert logprobs.grad.tolist() == pytest.approx([-1, 0, 2, -0.5, 0])


@pytest.mark.parametrize(("clip", "expected"), [(None, [0.5, 4.5]), (0.5, [1.125, 4.5])])
def test_the_value_loss_by_hand(clip, expected):
    loss = functional.clipped_value_loss(torch.ones(2), torch.zeros(2), torch.tensor([2.0, -2.0]), clip)
    assert loss.tolist() == expected


def test_a_ratio_too_large_for_a_float_leaves_the_gradient_finite():
    logprobs = torch.tensor([0.0, 0.0, -200.0], requires_grad=True)
    other = torch.tensor([-200.0, -200.0, 0.0])
    loss = functional.clipped_policy_loss(logprobs, other, torch.tensor([1.0, -1.0, 1.0]), 0.2)
    (loss + functional.kl_estimate(logprobs, other, "k3")).sum().backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize("kind", ["kl", "k3"])
def test_unbiased_estimates_average_to_the_kl(kind):
    policy, reference = torch.tensor([0.9, 0.1]), torch.tensor([0.5, 0.5])
    estimates = functional.kl_estimate(policy.log(), reference.log(), kind)
    assert (policy @ estimates).item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2), abs=1e-6)


def test_an_unknown_estimate_is_named():
    with pytest.raises(UsageError, match="'k9'"):
        functional.kl_estimate(torch.zeros(1), torch.zeros(1), "k9")


@pytest.mark.parametrize("padding", [0.0, -torch.inf, torch.nan])
def test_choices_ignore_their_padding(padding):
    first = 0.9
    scores = torch.tensor([[0, -math.log(9), padding], [-3, padding, padding], [padding] * 3])
    legal = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()
    logprobs = functional.choice_logprobs(scores.requires_grad_(), legal)
    entropy = functional.entropy(logprobs, legal)
    kl = functional.choice_kl(logprobs, functional.choice_logprobs(torch.zeros(3, 3), legal), legal)
    (entropy + 2 * kl).sum().backward()

    spread = -first * math.log(first) - (1 - first) * math.log(1 - first)
    assert logprobs.isfinite().all()
    assert logprobs.exp().flatten().tolist() == pytest.approx([first, 1 - first, 0, 1, 0, 0, 0, 0, 0])
    assert entropy.tolist() == pytest.approx([spread, 0, 0])
    assert kl.tolist() == pytest.approx([math.log(2) - spread, 0, 0], abs=1e-6)
    assert scores.grad.isfinite().all()
    assert not scores.grad[~legal].any()
