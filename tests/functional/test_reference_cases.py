"""Values that trl and trlx computed, reproduced from sayso's functions."""

import json

import pytest
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from sayso import functional
from sayso.functional.advantages import on_last_token, scale_scores
from sayso.functional.losses import policy_is_clipped, value_is_clipped
from sayso.functional.statistics import Moments, masked_mean, masked_variance


def trl_rewards(kl_penalty, kl_coef, scores, mask, **given):
    if kl_penalty == "full":
        own, reference = given["logits"].log_softmax(-1), given["ref_logits"].log_softmax(-1)
        kl = functional.choice_kl(own, reference, own.isfinite()) * mask
    else:
        kl = functional.kl_estimate(given["logprobs"], given["ref_logprobs"], kl_penalty) * mask
    return {
        "rewards": on_last_token(scores, mask) - kl_coef * kl,
        "kl": kl,
        "objective/kl": kl.sum(1).mean(),
        "ppo/mean_non_score_reward": masked_mean(-kl_coef * kl, mask),
    }


def adaptive_kl(init_kl_coef, target, horizon, n_steps, kl):
    weights = [init_kl_coef]
    for measured in kl.tolist():
        weights.append(functional.adapt_kl_weight(weights[-1], measured, target, horizon, n_steps))
    return {"kl_coef": weights[1:]}


def trl_scores(use_score_scaling, use_score_norm, score_clip, batches):
    assert use_score_scaling
    seen = [sum(map(Moments.of, batches[: end + 1]), Moments()) for end in range(len(batches))]
    scores = torch.stack([scale_scores(*each, use_score_norm) for each in zip(batches, seen, strict=True)])
    return {
        "scores": scores.clamp(-score_clip, score_clip) if score_clip else scores,
        "running_mean": [each.mean for each in seen],
        "running_std": [each.deviation for each in seen],
    }


def masked_whiten(values, mask):
    return {
        "mean": masked_mean(values, mask),
        "var": masked_variance(values, mask),
        "whitened": functional.whiten(values, mask),
        "whitened_keep_mean": functional.whiten(values, mask, keep_mean=True),
    }


def trlx_gae(gamma, lam, values, rewards):
    discounts = torch.full_like(values, gamma)
    raw = functional.gae(rewards, values, pad(values[:, 1:], (0, 1)), discounts, discounts * lam)
    return {"raw_advantages": raw, "advantages": functional.whiten(raw), "returns": raw + values}


def trl_gae(gamma, lam, whiten_rewards, values, rewards, mask):
    rewards = functional.whiten(rewards, mask, keep_mean=True) if whiten_rewards else rewards * mask
    found = trlx_gae(gamma, lam, values * mask, rewards)
    return {
        "advantages": functional.whiten(found["raw_advantages"], mask),
        "returns": found["returns"] * mask,
    }


def ppo_losses(given, scale=1.0):
    """The policy, value and total losses, the two clipped shares, and the gradients by name."""
    logprobs, values, mask = (
        given["logprobs"].requires_grad_(),
        given["values"].requires_grad_(),
        given["mask"],
    )
    acting = (logprobs, given["old_logprobs"], given["advantages"], given["cliprange"])
    judging = (values, given["old_values"], given["returns"], given["cliprange_value"])
    policy = scale * masked_mean(functional.clipped_policy_loss(*acting), mask)
    value = scale * masked_mean(functional.clipped_value_loss(*judging), mask)
    total = policy + given["vf_coef"] * value
    total.backward()
    shares = masked_mean(policy_is_clipped(*acting), mask), masked_mean(value_is_clipped(*judging), mask)
    return (policy, value, total, *shares), {"grad_logprobs": logprobs.grad, "grad_values": values.grad}


def trl_loss(**given):
    mask, new, old = given["mask"], given["logprobs"], given["old_logprobs"]
    losses, gradients = ppo_losses(given, masked_mean((new - old).exp(), mask) <= given["ratio_threshold"])
    names = ["ppo/loss/policy", "ppo/loss/value", "ppo/loss/total", "ppo/policy/clipfrac", "ppo/val/clipfrac"]
    vocabulary = given["logits"].log_softmax(-1)
    means = {
        "ppo/policy/entropy": functional.entropy(vocabulary, vocabulary.isfinite()),
        "ppo/policy/approxkl": functional.kl_estimate(old, new, "mse"),
        "ppo/policy/policykl": functional.kl_estimate(old, new, "kl"),
        "ppo/policy/advantages_mean": given["advantages"],
        "ppo/returns/mean": given["returns"],
        "ppo/val/vpred": given["values"],
        "ppo/val/error": 2 * functional.clipped_value_loss(given["values"], None, given["returns"], None),
        "ppo/val/mean": given["old_values"],
    }
    return {
        **dict(zip(names, losses, strict=True)),
        **gradients,
        **{name: masked_mean(values, mask) for name, values in means.items()},
        "ppo/returns/var": masked_variance(given["returns"], mask),
        "ppo/val/var": masked_variance(given["old_values"], mask),
    }


def trlx_loss(**given):
    mask, new, old = given["mask"], given["logprobs"], given["old_logprobs"]
    losses, gradients = ppo_losses(given)
    names = [
        "losses/policy_loss",
        "losses/value_loss",
        "losses/total_loss",
        "policy/clipfrac",
        "values/clipfrac",
    ]
    return {
        **dict(zip(names, losses, strict=True)),
        **gradients,
        "policy/approx_kl": (functional.kl_estimate(old, new, "k3") * mask).mean(),
        "values/values_error": masked_mean((given["values"] - given["returns"]).square(), mask),
        "ratio": masked_mean((new - old).exp(), mask),
        "padding_percentage": 1 - mask.float().mean(),
    }


def trlx_rewards(kl_coef, cliprange_reward, scale_reward, scores, logprobs, ref_logprobs):
    if isinstance(scores, list):
        rewards = pad_sequence([torch.tensor(row) for row in scores], batch_first=True)
    else:
        rewards = on_last_token(scores, torch.ones_like(logprobs))
    rewards = rewards.clamp(-cliprange_reward, cliprange_reward)
    if scale_reward == "running":
        rewards = scale_scores(rewards, Moments.of(rewards.sum(1)))
    return {"rewards": rewards - kl_coef * functional.kl_estimate(logprobs, ref_logprobs, "kl")}


def ilql_batch(dialogues, rewards):
    """sayso trains on flat tokens, so only the rewards are its work. The rest is the padded layout."""
    places = []
    for parts in dialogues:
        is_output = [index % 2 for index, part in enumerate(parts) for _ in part]
        places.append(torch.tensor(is_output).nonzero()[:, 0] - 1)
    ids = [torch.tensor([token for part in parts for token in part]) for parts in dialogues]
    states = [pad(before, (0, 1), value=len(row) - 1) for before, row in zip(places, ids, strict=True)]
    mask = pad_sequence([torch.ones_like(before) for before in places], batch_first=True)
    return {
        "input_ids": torch.stack(ids),
        "actions_ixs": pad_sequence(places, batch_first=True),
        "states_ixs": pad_sequence(states, batch_first=True),
        "dones": pad(mask, (0, 1)),
        "rewards": on_last_token(functional.whiten(rewards), mask),
    }


def ilql_loss(tau, gamma, cql_scale, awac_scale, beta, input_ids, actions_ixs, dones, vs, **given):
    vs.requires_grad_()
    real = dones[:, :-1].bool()
    actions = input_ids.gather(1, actions_ixs + 1)[real]
    logits = given["logits"].take_along_dim(actions_ixs[..., None], dim=1)[real]
    qs, targets = given["qs"][:, real], given["target_qs"][:, real]
    terms = functional.ilql_losses(
        qs[:, range(len(actions)), actions],
        qs.logsumexp(-1),
        logprobs=logits.log_softmax(-1)[range(len(actions)), actions],
        rewards=given["rewards"][real],
        discounts=gamma * dones[:, 1:][real],
        target_qs=targets[:, range(len(actions)), actions].amin(0),
        values=vs[:, :-1][real],
        next_values=vs[:, 1:][real],
        tau=tau,
        beta=beta,
    )
    total = terms.total(cql_scale, awac_scale).mean()
    total.backward()
    parts = {f"losses/loss_{name}": term.mean() for name, term in terms._asdict().items()}
    return {"losses/loss": total, "grad_vs": vs.grad, **parts}


def ilql_sampling(beta, top_k, temperature, logits, target_qs, vs):
    guided = functional.guided_logits(logits, target_qs, vs, beta)
    kept = guided >= guided.topk(top_k).values[:, -1:]
    return {"probs": functional.choice_logprobs(guided / temperature, kept).exp()}


def tensor_unless_ragged(rows):
    ragged = isinstance(rows[0], list) and len(set(map(len, rows))) > 1
    return rows if ragged else torch.tensor(rows)


@pytest.mark.parametrize("index", range(20))
def test_reference_case(shared_data, index):
    reference = json.loads(shared_data("rlhf_reference.json").read_text())
    assert len(reference["cases"]) == 20
    case = reference["cases"][index]
    inputs = {name: tensor_unless_ragged(rows) for name, rows in case["inputs"].items()}

    found = globals()[case["kind"]](**case["params"], **inputs)

    torch.testing.assert_close(
        {name: torch.as_tensor(value).double() for name, value in found.items()},
        {name: torch.tensor(value).double() for name, value in case["outputs"].items()},
        atol=reference["atol"],
        rtol=0,
    )
