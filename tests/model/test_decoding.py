"""The decoding loop: what a step computes and transfers, and the kernels and graphs that a GPU would use."""

import copy
from collections import Counter
from unittest import mock

import families
import oracle
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from two_devices import SimulatedGpus

from sayso.model import generation, load
from sayso.model.packing import cuda_graphs, decoding, gpu_kernels, kernels, step_attention
from sayso.model.packing.hf_forward import Runner

PROMPTS = [[5, 9, 7, 3, 11, 8, 4], [17], [5, 9, 30]]
KINDS = ["llama", "t5", "qwen3_5_text"]


def policy(family, **options):
    return load(families.build(family), precision="float32", **options)


def assert_exact(lm, prompts, groups):
    for prompt, group in zip(prompts, groups, strict=True):
        expected = [oracle.token_logprobs(lm.model, prompt, sample.tokens) for sample in group]
        oracle.assert_same_scores([sample.logprobs for sample in group], expected)


def fed_to(lm):
    """A list that gets the number of tokens in each call of the decoder's first block."""
    counts, block = [], lm.network.model_parts.blocks[-2]
    block.register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2].numel()))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("family", [*KINDS, "gpt_oss"])
def test_a_waiting_sample_takes_a_finished_ones_place_and_no_sample_changes(family):
    lm, settings = policy(family), {"max_new_tokens": 40, "n": 4, "seed": 0, "end_tokens": range(4)}
    together = lm.generate(PROMPTS, **settings)
    lm.token_budget, counts = 4, fed_to(lm)
    queued = lm.generate(PROMPTS, **settings)
    assert [[s.tokens for s in group] for group in queued] == [[s.tokens for s in g] for g in together]
    steps = len(counts) - len(PROMPTS)
    assert steps < sum(max(len(sample.tokens) - 1 for sample in group) for group in queued)
    assert_exact(lm, PROMPTS, queued)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2", "mamba", "jamba", "bloom"])
def test_prompts_of_any_lengths_are_sampled_together(family):
    lm, prompts = policy(family), [list(range(3, 4 + length)) for length in range(8)]
    counts = fed_to(lm)
    groups = lm.generate(prompts, 4, seed=0, end_tokens=range(9))
    assert len(counts) == 4
    assert_exact(lm, prompts, groups)


def use_a_gpus_layout(monkeypatch):
    for module in (decoding, step_attention):
        monkeypatch.setattr(module, "is_paged", lambda _: False)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize("paged", [True, False])
def test_long_replies_are_exact_and_a_next_turn_goes_on_from_their_keys(monkeypatch, paged, family):
    if not paged:
        use_a_gpus_layout(monkeypatch)
    lm = policy(family)
    with lm.frozen():
        groups = lm.generate(PROMPTS[:2], 70, n=2, seed=0, end_tokens=[])
        turns, counts = [[*s.context, *s.tokens, 8] for group in groups for s in group], fed_to(lm)
        next_groups = lm.generate(turns, 2, seed=0, end_tokens=[])
    assert counts == [8, 4]
    assert_exact(lm, PROMPTS[:2] + turns, groups + next_groups)


def test_padding_does_not_use_up_a_short_prompts_window():
    lm = load(families.build("mpt", max_seq_len=16), precision="float32")
    prompts = [list(range(1, 14)), [3]]
    groups = lm.generate(prompts, 8, seed=0, end_tokens=[])
    assert [len(group[0].tokens) for group in groups] == [3, 8]
    assert_exact(lm, prompts, groups)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2", "llama4_text"])
def test_hybrids_compute_a_context_once(family):
    lm = policy(family)
    contexts = [list(range(3, 43)), list(range(50, 20, -1))]
    candidates = [[[first, 7, 9, 11, 13][: 1 + first % 5] for first in range(8)]] * 2
    pairs = [tuple(context + one) for context in contexts for one in candidates[0]]
    distinct = len({pair[:end] for pair in pairs for end in range(1, len(pair))})
    oracle.assert_exact(lm, contexts, candidates)
    tokens = Counter()
    for layer in lm.network.model_parts.blocks[0].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda m, args: tokens.update({m: args[0].shape[:-1].numel()}))
    lm.score(contexts, candidates)
    assert distinct <= max(tokens.values()) <= 1.3 * distinct
    tokens.clear()
    lm.backward(contexts, candidates, lambda out, _: (torch.cat(out.scores).sum(), 1))
    assert distinct <= max(tokens.values()) <= 1.3 * distinct


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2"])
def test_a_hybrid_goes_on_from_its_reply_and_trains_with_checkpointing(family):
    lm = policy(family, gradient_checkpointing=True)
    with lm.frozen():
        replies = [sample.tokens for sample in lm.generate(PROMPTS[:1], 4, n=2, seed=0, end_tokens=[])[0]]
        turns, counts = [[*PROMPTS[0], *reply, 8, 9] for reply in replies], fed_to(lm)
        groups = lm.generate(turns, 2, seed=0, end_tokens=[])
        assert counts == [6, 2]
    assert_exact(lm, turns, groups)
    oracle.assert_exact(lm, [PROMPTS[0], *turns], [replies] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "mamba2", "gpt_oss"])
def test_sampling_with_frozen_16_bit_weights_is_close_to_scoring(family):
    lm = load(families.build(family).bfloat16(), precision="bfloat16", lora={"rank": 1})
    samples = [group[0] for group in lm.generate(PROMPTS, 4, seed=0, end_tokens=[])]
    scored = lm.forward(PROMPTS, [[sample.tokens] for sample in samples]).token_logprobs
    gaps = torch.cat([sample.logprobs - row[0] for sample, row in zip(samples, scored, strict=True)])
    assert gaps.abs().median() < 0.02


class CountingGpu(SimulatedGpus):
    transfers = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ in ("to", "cpu"):
            self.transfers += self.home(args[0]) != self.home(result)
        elif func.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__", "__index__"):
            self.transfers += self.home(args[0]).type != "cpu"
        elif func.__name__ in ("tensor", "as_tensor"):
            self.transfers += self.home(result).type != "cpu"
        return result


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "samples", "length"), [(1, 1, 2), (6, 1, 2), (1, 8, 2), (1, 1, 70)])
def test_a_step_makes_four_transfers_whatever_the_depth_batch_and_length(
    monkeypatch, layers, samples, length
):
    lm = load(families.build("llama", num_hidden_layers=layers), precision="float32")
    monkeypatch.setattr(generation.memory, "available", lambda _: 1e9)
    monkeypatch.setattr(generation, "can_replay", lambda _: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.no_grad())
    counts = []
    with CountingGpu() as gpu:
        lm.model.to("cuda:0")
        lm.network.register_forward_pre_hook(lambda *_: counts.append(gpu.transfers))
        lm.generate(PROMPTS, length + 1, n=samples, end_tokens=[], seed=0)
    # Up go the inputs, the samples' rows and their random numbers, and down come the tokens.
    assert counts[-1] - counts[-2] == 4


class Shapes(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.steps, self.step = set(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "attention" in func.__name__ or func.__name__ in ("linear", "embedding_bag"):
            self.step.append((args[0].shape, args[1].shape))
        return func(*args, **(kwargs or {}))

    def end_step(self, *_):
        self.steps.add(tuple(self.step))
        self.step = []


@pytest.mark.slow
def test_ten_times_the_tokens_bring_few_new_shapes():
    lm, counts = policy("llama"), []
    for length in (20, 200):
        with Shapes() as shapes, lm.network.register_forward_hook(shapes.end_step):
            lm.generate(PROMPTS, length, n=2, end_tokens=[], seed=0)
        counts.append(len(shapes.steps))
    assert counts == [2, 5]  # with the pass for the prompts


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512"])
def test_products_that_stream_their_weights_are_exact(monkeypatch, instructions):
    monkeypatch.setattr(kernels, "_amd_instructions", lambda: instructions)
    lm = load(families.build("phi", intermediate_size=2**13), precision="float32")
    with mock.patch.object(kernels, "product", wraps=kernels.product) as product:
        groups = lm.generate(PROMPTS[:2], 2, n=8, seed=0, end_tokens=[])
    assert any(isinstance(call.args[0], torch.nn.Parameter) for call in product.call_args_list)
    assert_exact(lm, PROMPTS[:2], groups)


def test_a_copy_of_a_policy_samples_by_its_own_weights():
    lm = policy("qwen3_5_text")
    twin = copy.deepcopy(lm)
    with torch.no_grad():
        for weight in twin.parameters():
            weight.mul_(0.9)
    for each in (lm, twin):
        assert_exact(each, PROMPTS, each.generate(PROMPTS, 3, seed=0))


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded operations, and none of the Python around them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, (args, kwargs or {}), func(*args, **(kwargs or {}))))
        return self.calls[-1][2]

    def replay(self, now, output):
        for func, given, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda old: now.get(id(old), old), given)
            now.update(zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True))
        return now[id(output)]


class TapeRecorder:
    replays, factor = 0, 1

    def record(self, run, example):
        states = run.func.__self__._state_arrays()
        before = [state.clone() for state in states]
        capturing = mock.patch("transformers.utils.import_utils.is_cuda_stream_capturing", return_value=True)
        with capturing, Tape() as tape, cuda_graphs.NoTransfers():
            output = run(example)
        for state, old in zip(states, before, strict=True):  # a real recording computes nothing
            state.copy_(old)

        def replay(inputs):
            self.replays += 1
            return self.factor * tape.replay({id(example): inputs}, output)

        return replay


@pytest.fixture
def graphs(monkeypatch):
    stand_in = TapeRecorder()
    use_a_gpus_layout(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "_FAILED", set())
    monkeypatch.setattr(cuda_graphs, "Recorder", lambda: stand_in)
    monkeypatch.setattr(generation, "can_replay", lambda _: True)
    return stand_in


@pytest.mark.slow
@pytest.mark.parametrize("family", [*KINDS, "qwen3", "gemma3_text", "gpt2", "lfm2", "mamba2"])
def test_a_step_can_be_replayed_on_other_inputs_and_reads_nothing_from_the_device(graphs, caplog, family):
    lm = policy(family)
    groups = lm.generate(PROMPTS, 12, n=2, seed=0, end_tokens=range(4))
    assert_exact(lm, PROMPTS, groups)
    assert graphs.replays > 2
    assert "CUDA graphs" not in caplog.text


@pytest.mark.parametrize("fault", ["cannot be recorded", "gave other numbers"])
def test_a_graph_that_fails_is_given_up_with_one_line(graphs, caplog, fault):
    lm = policy("lfm2")
    graphs.factor = -1
    if fault == "cannot be recorded":
        graphs.record = refused
    for _ in range(2):
        assert_exact(lm, PROMPTS, lm.generate(PROMPTS, 6, seed=0, end_tokens=[]))
    assert [fault in record.message for record in caplog.records if record.name == "sayso"] == [True]


def refused(run, example):
    with cuda_graphs.NoTransfers():
        return example[0].item()


@pytest.mark.parametrize(
    ("fast", "lines"), [(lambda x: x + 1e-6, 0), (lambda x: 1.1 * x, 1), (lambda x: x.view(7), 1)]
)
def test_a_gpus_kernel_is_used_only_if_it_gives_the_plain_numbers(caplog, fast, lines):
    kernel, inputs = gpu_kernels.Checked("it", fast, lambda x: x), torch.ones(3)
    assert [kernel(inputs) is inputs for _ in range(2)] == [bool(lines)] * 2
    assert len(caplog.records) == lines


def test_cudas_fused_attention_takes_a_steps_arguments():
    query, keys, mask = (torch.empty(3, *s, device="meta") for s in ((2, 5, 8), (2, 16, 8), (1, 1, 16)))
    fast, plain = gpu_kernels.fused_attention.fast, gpu_kernels.fused_attention.plain
    found, expected = ([x.shape for x in attend(query, keys, keys, mask, 1.0)] for attend in (fast, plain))
    assert found == expected


def test_the_vocabulary_head_in_16_bits_is_close_in_scores_and_gradients(monkeypatch):
    lm, results = load(families.build("phi"), precision="bfloat16"), []
    monkeypatch.setattr(gpu_kernels, "wide_product", gpu_kernels.wide_product.plain)
    for lowers in (False, True):
        monkeypatch.setattr(Runner, "_lowers_head", lowers)
        scores = torch.cat(lm.forward(families.CONTEXTS, families.CANDIDATES).scores)
        results.append((scores, oracle.gradient(scores.sum(), lm.parameters())))
    (scores, gradient), (rough_scores, rough_gradient) = results
    assert 0 < (rough_scores - scores).abs().max() < 3e-3
    assert (rough_gradient - gradient).norm() < 0.02 * gradient.norm()


def test_trained_experts_multiply_in_bfloat16(monkeypatch):
    lm, types, grouped = (
        load(families.build("qwen3_moe"), precision="bfloat16"),
        set(),
        torch.nn.functional.grouped_mm,
    )
    lm.model.set_experts_implementation("grouped_mm")
    monkeypatch.setattr(
        torch.nn.functional, "grouped_mm", lambda a, b, **k: types.add(b.dtype) or grouped(a, b, **k)
    )
    lm.backward(families.CONTEXTS, families.CANDIDATES, lambda out, _: (torch.cat(out.scores).sum(), 1))
    assert types == {torch.bfloat16}
    assert lm.network.model_parts.blocks[-1].mlp.experts.down_proj.grad.any()


def test_attention_stays_off_cudnn_only_during_a_pass(gpt2):
    seen, enabled = set(), torch.backends.cuda.cudnn_sdp_enabled
    gpt2.network.model_parts.blocks[0].register_forward_pre_hook(lambda *_: seen.add(enabled()))
    gpt2.network.recompute = True
    gpt2.backward(PROMPTS, [[[1]]] * 3, lambda out, _: (torch.cat(out.scores).sum(), 1))
    assert (seen, enabled()) == ({False}, True)
