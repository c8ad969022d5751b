"""Uneven shards: three workers against plain transformers, one unpadded sequence at a time.

The workers start once, and run every case.
"""

import copy
from collections import ChainMap
from functools import partial
from unittest import mock

import families
import oracle
import pytest
import tiny
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import sayso
from sayso.distributed.group import join
from sayso.distributed.launch import run_workers
from sayso.distributed.parallel import load_parallel, parallelize
from sayso.distributed.tensors import copy_into, full_tensor, local_part
from sayso.model import memory, scoring

pytestmark = pytest.mark.slow
WORKERS = 3
CONTEXTS = [[5, 6, 7, 8], [9], [5, 6, 7, 8, 1, 2], [0] * 23, [4, 4, 3], [9], [7, 1, 7, 1, 7]]
CANDIDATES = [[[1, 2], [0]], [[3]], [[4, 5, 6]] + [[n, n, n] for n in range(9)], [[2]], [], [[3]], [[8]]]
COUNTS = [1, 1, 2, 0, 1, 1, 3]  # one context counts for nothing, and is a microbatch of its own
LOADING = {"precision": "float32", "token_budget": 12}
SHARD = {"shard": True, "precision": "float32"}
CASES = {
    "gpt2 lora": {"lora": {"rank": 2}},
    "t5 sharded": SHARD,
    "t5 sharded rows": {**SHARD, "layout": "rows", "gradient_checkpointing": True},
    "t5 sharded lora": {**SHARD, "lora": {"rank": 2}},
    "llama sharded offloaded": {**SHARD, "offload": True},
    "llama sharded top block": {**SHARD, "train_blocks": 1},
}


def model_of(case, seed=0):
    tok = tiny.tokenizer()
    if not case.startswith("llama"):
        return getattr(tiny, case.split()[0])(tok, seed).eval()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tok), **sizes)).eval()


def loss_of(out, indices):
    terms = [
        COUNTS[index] * (out.scores[row].sum() * (index - 2) + out.heads["value"][row].square().sum())
        for row, index in enumerate(indices)
    ]
    return sayso.Loss(sum(terms), sum(COUNTS[i] for i in indices), {"index": (sum(indices), len(indices))})


def plain_scores(model, count=None):
    pairs = list(zip(CONTEXTS, CANDIDATES, strict=True))[:count]
    return [
        oracle.scores(model, [one], [options])[0] if options else torch.zeros(0) for one, options in pairs
    ]


def plain_gradient(twin, count):
    values = [twin.heads["value"](oracle.run(twin.model, context, [])[1][0]) for context in CONTEXTS[:count]]
    out = sayso.model.Output(plain_scores(twin.model, count), [], {"value": values}, {})
    loss = loss_of(out, range(count))
    twin.network.zero_grad()
    (loss.total / loss.count).backward()
    return (loss.total / loss.count).item(), gradients(twin)


def gradients(lm):
    return {name: full_tensor(p.grad).clone() for name, p in lm.named_parameters() if p.grad is not None}


def weights(lm):
    return {name: full_tensor(p).clone() for name, p in lm.named_parameters()}


def head():
    return {"value": torch.nn.Linear(32, 1), "idle": torch.nn.Linear(32, 2)}


def sample_and_update(lm):
    with lm.frozen():
        lm.score(CONTEXTS[:2], CANDIDATES[:2])
        rows = lm.generate(CONTEXTS[:4], 6, n=2, seed=3, end_tokens=range(60))
    samples = [(torch.tensor(sample.tokens), sample.logprobs) for row in rows for sample in row]
    optimizer = lm.optimizer(lr=0.01, eps=0.01)
    stats = [lm.update(CONTEXTS, CANDIDATES, loss_of, optimizer, max_grad_norm=0.5) for _ in range(2)]
    return {"samples": samples, "updates": (stats, weights(lm))}


def in_a_group(group, case):
    model = model_of(case, seed=group.rank if "shard" in case else 0)
    torch.manual_seed(group.rank)
    lm, reference = load_parallel(group, model, reference=True, heads=head(), **LOADING | CASES[case])
    found = {"start": weights(lm), "scores": [lm.score(CONTEXTS[:n], CANDIDATES[:n]) for n in (0, 1, 7)]}
    for count in (1, 7):
        found[f"gradient of {count}"] = (
            lm.backward(CONTEXTS[:count], CANDIDATES[:count], loss_of),
            gradients(lm),
        )
        lm.network.zero_grad()
    found |= sample_and_update(lm)
    held = sum(local_part(p).numel() for p in lm.model.parameters()) / lm.model.num_parameters()
    return {**found, "reference": reference.score(CONTEXTS, CANDIDATES), "held": held}


def alone(case, start):
    """Starts from worker 0's model, with the group's new heads and adapters."""
    options = {key: value for key, value in CASES[case].items() if key not in ("shard", "offload")}
    lm = sayso.load(model_of(case), heads=head(), **LOADING | options)
    for name, weight in lm.named_parameters():
        if name.startswith("heads.") or "lora_" in name:
            copy_into(weight, start[name])
    first = [scores.detach() for scores in plain_scores(lm.model)]
    found = {"scores": [[], first[:1], first], "reference": first}
    for count in (1, 7):
        loss, expected = plain_gradient(lm, count)
        found[f"gradient of {count}"] = {"loss": loss, "index": (count - 1) / 2}, expected
    trainable = {name for name, p in lm.named_parameters() if p.requires_grad and "idle" not in name}
    return {**found, **sample_and_update(lm), "trainable": trainable}


def expert_gradients(group):
    """Each of these experts is a module, and only the workers that route a token to it give it a gradient."""
    build = partial(families.build, "switch_transformers", num_sparse_decoder_layers=1, num_experts=8)
    batch, found = ([[5], [9], [20]], [[[1]], [[2, 3]], [[30, 40, 50]]]), []
    for lm in (load_parallel(group, build(), **SHARD)[0], sayso.load(build(), precision="float32")):
        lm.backward(*batch, lambda out, indices: (torch.cat(out.scores).sum(), len(indices)))
        found.append({name: gradient for name, gradient in gradients(lm).items() if gradient.any()})
    return tuple(found)


@mock.patch.object(scoring, "CHUNK_LOGITS", 1000)  # so that backward passes compute logits again
def run_details(group):
    """Ways of calling in which sharded workers' passes could fall out of step."""
    found, twin = {}, sayso.load(model_of("llama"), precision="float32")
    lm = sayso.load(model_of("llama"), precision="float32")
    optimizers = [torch.optim.SGD(policy.parameters(), lr=0.1) for policy in (lm, twin)]  # before sharding
    lm = parallelize(lm, group, shard=True, reshard=False)
    batch, labels, results = list(zip(CONTEXTS, CANDIDATES, strict=True)), list("abababa"), []
    for policy, optimizer in zip((lm, twin), optimizers, strict=True):
        reference, stats = policy.reference(), []
        for _ in range(2):
            with policy.gradient_step(optimizer, 2.0) as step:
                for indices in policy.split(batch, labels):  # two groups leave one worker idle
                    rows = [CONTEXTS[i] for i in indices], [CANDIDATES[i] for i in indices]
                    out, before = policy.forward(*rows, kl_to=reference), reference.score(*rows)
                    kl = sum(part.sum() for row in out.reduced["kl"] for part in row)
                    ratios = (torch.cat(out.scores) - torch.cat(before)).exp()
                    step.backward(sayso.Loss(ratios.sum() + kl, len(indices)))
            stats.append(step.stats)
        results.append((stats, weights(policy)))
    found["gradient step"] = tuple(results)
    shares = group.gather(lm.split(batch, labels))
    found["whole groups"] = sorted(part for share in shares for part in share), [[0, 2, 4, 6], [1, 3, 5]]

    lm, reference = load_parallel(group, model_of("llama"), reference=True, heads=head(), **SHARD)
    twin = sayso.load(model_of("llama"), heads=copy.deepcopy(dict(lm.heads)), precision="float32")
    for policy, other in ((lm, reference), (twin, twin.reference())):

        def value_only(out, indices, other=other):
            targets = torch.cat(other.score([CONTEXTS[i] for i in indices], [[[1]]] * len(indices)))
            return (out.heads["value"][:, 0] - targets).square().sum(), len(indices)

        policy.backward(CONTEXTS, CANDIDATES, value_only)
    found["unused weights"] = gradients(lm), gradients(twin)
    found["experts"] = expert_gradients(group)

    lm, reference = load_parallel(group, model_of("gpt2"), reference=True, lora={"rank": 2}, **SHARD)
    blocks = [dict(policy.network.model_parts.blocks[0].named_parameters()) for policy in (lm, reference)]
    places = [local_part(block["attn.c_attn.base_layer.bias"]).data_ptr() for block in blocks]
    found["shared frozen shards"] = tuple(places)

    lm, _ = load_parallel(group, model_of("gpt2"), precision="bfloat16", heads=head(), shard=True)
    stats = lm.update(CONTEXTS, CANDIDATES, loss_of, lm.optimizer(lr=0))
    rough = torch.cat(lm.score(CONTEXTS, CANDIDATES)) - torch.cat(plain_scores(model_of("gpt2"))).detach()
    found["bfloat16"] = rough.abs().max().item(), stats["skipped"], {p.dtype for p in lm.parameters()}
    return found | sharded_sampling(group)


def sharded_sampling(group):
    """With room for a whole copy and without: the samples, the copies made, and the passes over shards."""
    found = {}
    for name, model in {"t5": partial(model_of, "t5"), "hybrid": partial(families.build, "lfm2")}.items():
        lm, twin = load_parallel(group, model(), **SHARD)[0], sayso.load(model(), precision="float32")

        def sample(policy, calls):
            with policy.frozen():
                policy.score(CONTEXTS[:2], CANDIDATES[:2])
                rows = [policy.generate(CONTEXTS[:2], 3, n=2, seed=3, end_tokens=[]) for _ in range(calls)]
            return [sample.logprobs for row in rows[-1] for sample in row]

        for room in (1e9, 2e4):
            passes = []
            with (
                mock.patch.object(memory, "available", return_value=room),
                mock.patch.object(lm.network, "with_model", wraps=lm.network.with_model) as copies,
                lm.network.register_forward_hook(lambda *_, passes=passes: passes.append(1)),
            ):
                found["samples", name, room] = sample(lm, 2), sample(twin, 1)
            found["gathering", name, room] = copies.call_count, len(passes) > 2
    return found


def run_everything(_):
    with join(120) as group:
        found = {case: in_a_group(group, case) for case in CASES}
        # The workers have imported everything already, so they also share out the expected values.
        expected = {case: alone(case, found[case]["start"]) for case in list(CASES)[group.rank :: WORKERS]}
        return group.gather(found | {"details": run_details(group)}), dict(ChainMap(*group.gather(expected)))


@pytest.fixture(scope="module")
def everything():
    return run_workers(run_everything, None, workers=WORKERS)


@pytest.fixture
def results(everything):
    return everything[0]


@pytest.fixture
def expected(everything):
    return everything[1]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "what", ["scores", "samples", "gradient of 1", "gradient of 7", "updates", "reference"]
)
def test_every_worker_gets_the_numbers_of_one_process(results, expected, case, what):
    for worker in results:
        torch.testing.assert_close(worker[case][what], expected[case][what], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_all_workers_hold_the_same_weights_and_only_the_trainable_ones_moved(results, expected, case):
    for worker in results:
        torch.testing.assert_close(worker[case]["updates"], results[0][case]["updates"], atol=0, rtol=0)
        start, (_, end) = worker[case]["start"], worker[case]["updates"]
        assert {name for name in end if not torch.equal(end[name], start[name])} == expected[case][
            "trainable"
        ]


@pytest.mark.parametrize("case", CASES)
def test_shards_add_up_to_one_model(results, case):
    held = [worker[case]["held"] for worker in results]
    assert sum(held) == pytest.approx(1 if "sharded" in case else WORKERS)
    assert max(held) < (0.36 if "sharded" in case else 1.01)


@pytest.mark.parametrize(
    "what", ["gradient step", "whole groups", "unused weights", "experts", "shared frozen shards"]
)
def test_sharded_workers_stay_in_step(results, what):
    for worker in results:
        torch.testing.assert_close(*worker["details"][what], atol=1e-4, rtol=1e-4 * ("shards" not in what))


@pytest.mark.parametrize("name", ["t5", "hybrid"])
@pytest.mark.parametrize(("room", "gathering"), [(1e9, (1, False)), (2e4, (0, True))])
def test_shards_are_gathered_once_for_sampling_if_they_fit(results, name, room, gathering):
    for worker in results:
        torch.testing.assert_close(*worker["details"]["samples", name, room], atol=1e-4, rtol=0)
        assert worker["details"]["gathering", name, room] == gathering


def test_shards_compute_in_bfloat16_and_keep_float32(results):
    error, skipped, dtypes = results[0]["details"]["bfloat16"]
    assert 1e-5 < error < 0.1
    assert (skipped, dtypes) == (0, {torch.float32})
