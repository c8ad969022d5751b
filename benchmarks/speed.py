"""Scoring, updating and sampling beside plain transformers, in float32 on a CPU.

    python benchmarks/speed.py [score] [update] [history] [sample] [scaling] [precision] [shortcuts]
        [compiled] [--rounds N]

Both sides are warm and take turns, each call gets new prompts, and no stored result answers.
"""

import argparse
import ctypes
import itertools
import json
import os
import platform
import statistics
import time
import weakref
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sayso.model import load
from sayso.model.packing import kernels
from sayso.model.packing.tree import Tree

DATA = json.loads(Path(__file__).with_name("glam_prompts.json").read_text())
PROMPTS, ACTIONS = DATA["prompts"], DATA["actions"]
GPT2, T5 = "distilbert/distilgpt2", "google/flan-t5-small"
_WORDS = (
    ["go to", "pick up", "open", "drop"],
    ["the red", "the blue", "a green", "a grey"],
    ["ball", "box", "key", "door"],
)
PHRASES = [" ".join(words) for words in itertools.product(*_WORDS)]


class PeakMemory(TorchDispatchMode):
    """The most that tensors made within it hold at once. The weights exist before, and do not count."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def seconds(call, *args):
    """With one thread, processor time, which other programs on the machine disturb less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    call(*args)
    return clock() - start


def keep_freed_memory():
    """glibc hands large blocks back at once. The baseline would then mostly time the kernel's page faults."""
    if platform.libc_ver()[0] == "glibc":
        mmap_max, trim_threshold = -4, -1
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def compare(name, first, second, rounds):
    """Each side takes a round's number. Round 0 warms it up and measures its memory."""
    peaks = []
    for side in (first, second):
        with PeakMemory() as memory:
            side(0)
        peaks.append(memory.peak / 2**20)
    times = [[seconds(side, number) for side in (first, second)] for number in range(1, rounds + 1)]
    ratio = statistics.median(a / b for a, b in times)
    a, b = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"| {name} | {a:.2f} s | {b:.2f} s | {ratio:.1f}× | {peaks[0]:,.0f} MB | {peaks[1]:,.0f} MB |",
        flush=True,
    )


def prompts(number, count):
    return [PROMPTS[(number * count + index) % len(PROMPTS)] for index in range(count)]


def padded(rows, prefix=""):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask.long()}


def plain_scores(lm, contexts, candidates):
    """One padded batch with a row for each pair. Only the positions that are read get a log-softmax."""
    encoded = [lm.encode(context, candidates) for context in contexts]
    pairs = [(context, candidate) for context, own in encoded for candidate in own]
    if lm.is_encoder_decoder:
        fed = [[lm.model.config.decoder_start_token_id, *candidate[:-1]] for _, candidate in pairs]
        inputs = padded([context for context, _ in pairs]) | padded(fed, "decoder_")
    else:
        fed = [context + candidate[:-1] for context, candidate in pairs]
        inputs = padded(fed)
    reads = [
        (row, len(fed[row]) - len(candidate) + offset, token)
        for row, (_, candidate) in enumerate(pairs)
        for offset, token in enumerate(candidate)
    ]
    rows, positions, tokens = torch.tensor(reads).T
    logprobs = lm.model(**inputs, use_cache=False).logits[rows, positions].log_softmax(-1)
    return torch.zeros(len(pairs)).index_add(0, rows, logprobs[range(len(tokens)), tokens])


def mean_score(out, indices):
    scores = torch.cat(out.scores)
    return -scores.sum(), len(scores)


def policy(name, precision="float32"):
    return load(name, precision=precision, device="cpu")


@torch.no_grad()
def score_case(label, lm, count, candidates, rounds):
    results = {}

    def plain(number):
        results["plain"] = plain_scores(lm, prompts(number, count), candidates)

    def ours(number):
        results["ours"] = torch.cat(lm.score(prompts(number, count), candidates))

    compare(label, plain, ours, rounds)
    torch.testing.assert_close(results["ours"], results["plain"], atol=1e-3, rtol=0)


def score(rounds):
    score_case("Score, flan-t5-small, 8 prompts × 6 actions", policy(T5), 8, ACTIONS, rounds)
    lm = policy(GPT2)
    score_case("Score, distilgpt2, 8 prompts × 6 actions", lm, 8, ACTIONS, rounds)
    score_case("Score, distilgpt2, 1 prompt × 64 candidates", lm, 1, PHRASES, rounds)
    return matrix_share(lm, 3 * rounds)


def needed_operations(lm, contexts):
    """Multiplications and additions in GPT-2's matrices, if each distinct token is computed once."""
    batch = lm.token_rules.encode_batch(contexts, ACTIONS)
    tree = Tree([lm.network.line(context, action[:-1]) for context, own in batch for action in own])
    width, layers = lm.hidden_size, lm.model.config.n_layer
    # The last layer needs only keys and values of a token that is not read.
    blocks = width**2 * ((12 * (layers - 1) + 2) * len(tree.tokens) + 10 * len(tree.read))
    attention = 2 * width * ((layers - 1) * (tree.depth + 1).sum() + (tree.depth[tree.read] + 1).sum())
    return 2 * (blocks + attention + width * lm.model.config.vocab_size * len(tree.read))


def matrix_share(lm, rounds):
    a, b = torch.randn(2048, 768), torch.randn(3072, 768)
    products = {"torch.mm": lambda: a @ b.T}
    if kernels.prefers_onednn():
        products["oneDNN"] = lambda: kernels.product(a, b)
    rates = {name: [] for name in ("scoring", *products)}
    for number in range(rounds):
        contexts = prompts(number, 8)
        rates["scoring"].append(needed_operations(lm, contexts) / seconds(lm.score, contexts, ACTIONS))
        for name, product in products.items():
            rates[name] += [2 * a.numel() * len(b) / seconds(product) for _ in range(3)]
    ours, *others = (statistics.median(values) / 1e9 for values in rates.values())
    shares = (
        f"{ours / rate:.0%} of {name}'s {rate:.0f}" for name, rate in zip(products, others, strict=True)
    )
    return f"distilgpt2 scores at {ours:.0f} GFLOP/s: {', '.join(shares)}."


def update_case(label, lm, rounds):
    optimizer = lm.optimizer(lr=1e-6)  # the same fused Adam for both

    def plain(number):
        (-plain_scores(lm, prompts(number, 4), ACTIONS).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def ours(number):
        lm.update(prompts(number, 4), ACTIONS, mean_score, optimizer)

    ours(0)  # makes the optimiser's state, which would otherwise count against one side
    compare(label, plain, ours, rounds)


def update(rounds):
    update_case("Update, flan-t5-small, 4 prompts × 6 actions", policy(T5), rounds)
    update_case("Update, distilgpt2, 4 prompts × 6 actions", policy(GPT2), rounds)


def episode(number):
    """The prompts of 20 steps, each of which adds an observation and an action to the one before."""
    seen = [line for prompt in prompts(number, 20) for line in prompt.split("\n") if "Observation 0" in line]
    text, steps = PROMPTS[number].split("\n")[1], []
    for step, line in enumerate(seen):
        text += "\n Observation:" + ",".join(line.split(":")[1].split(",")[:3]) + "\n Action:"
        steps.append(text + " ")
        text += " " + ACTIONS[step % len(ACTIONS)]
    return steps


def history(rounds):
    lm = policy(GPT2)

    def afresh(number):
        for step in episode(number):
            lm.score([step], ACTIONS)
        for step in episode(number):
            (-lm.forward([step], ACTIONS).scores[0].mean() / 20).backward()
        lm.model.zero_grad()

    def as_one_path(number):
        with lm.frozen():
            for step in episode(number):
                lm.score([step], ACTIONS)
        lm.backward(episode(number), ACTIONS, mean_score)
        lm.model.zero_grad()

    compare("Play and train 20 steps, against sayso on each prompt afresh", afresh, as_one_path, rounds)


def sample(rounds):
    lm = policy(GPT2)

    def contexts(number):
        return [lm.encode(" ".join(prompts(4 * number + index, 3)))[0][:200] for index in range(4)]

    def plain(number):
        settings = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "pad_token_id": 0}
        lm.model.generate(**padded(contexts(number)), max_new_tokens=16, min_new_tokens=16, **settings)

    def ours(number):
        lm.generate(contexts(number), max_new_tokens=16, min_new_tokens=16, n=8, seed=number)

    compare("Sample 8 × 16 tokens, distilgpt2, 4 prompts of 200 tokens", plain, ours, rounds)


def scaling(rounds):
    """In these rows, the first side has ten times the work of the second, which about fills a pass."""
    lm = load(GPT2, precision="float32", device="cpu", token_budget=1024)
    many = [f"{phrase} {number}" for number in range(100) for phrase in PHRASES[::3]]
    many = [" ".join(reversed(candidate.split())) for candidate in many[:2000]]
    cases = {
        "Score 40 prompts, against 4": lambda n, size: lm.score(prompts(n, 4 * size), ACTIONS),
        "Score 2,000 candidates, against 200": lambda n, size: lm.score(prompts(n, 1), many[: 200 * size]),
        "Gradient of 40 prompts, against 4": lambda n, size: (
            lm.backward(prompts(n, 4 * size), ACTIONS, mean_score),
            lm.model.zero_grad(),
        ),
    }
    for label, case in cases.items():
        compare(label, lambda n, case=case: case(n, 10), lambda n, case=case: case(n, 1), rounds)


def precision(rounds):
    notes = []
    for name in (T5, GPT2):
        both = [policy(name, kind) for kind in ("float32", "bfloat16")]
        sides = (lambda n, lm=lm: lm.score(prompts(n, 8), ACTIONS) for lm in both)
        compare(f"Score, {name}, float32 against bfloat16", *sides, rounds)
        exact, rough = (torch.stack(lm.score(PROMPTS[:24], ACTIONS)) for lm in both)
        for lm in both:
            lm.backward(PROMPTS[:4], ACTIONS, mean_score)
        wanted, found = (torch.cat([p.grad.flatten() for p in lm.parameters()]).double() for lm in both)
        errors, shifts = (rough - exact).abs(), (rough.softmax(-1) - exact.softmax(-1)).abs()
        notes.append(
            f"{name} in bfloat16: score error {errors.mean():.3f} (at most {errors.max():.3f}), "
            f"action probability at most {shifts.max():.3f}, "
            f"gradient {(found - wanted).norm() / wanted.norm():.1%}."
        )
    return "\n".join(notes)


def shortcuts(rounds):
    """In these rows, the first side runs with one shortcut switched off."""
    lm = policy(GPT2)
    runner = lm.network.runner
    linear = [pair for pair in runner._kernels if hasattr(pair[0], "weight")]
    switches = {
        "oneDNN's products": mock.patch.object(kernels, "prefers_onednn", return_value=False),
        "the fused GELU": mock.patch.object(runner, "_kernels", linear),
        "pruning the last block": mock.patch.object(lm.network.layout, "last_layers", []),
    }

    def ours(number):
        lm.score(prompts(number, 4), ACTIONS)

    for number in range(rounds + 1):
        ours(number)  # oneDNN compiles a kernel for each new shape
    for label, switch in switches.items():
        compare(f"Score without {label}", switch(lambda number, *_: ours(number)), ours, rounds)


def compiled(rounds):
    """Compiles the norms and feed-forward layers. Attention's tiles change with every pass.

    Compiled layers cannot use sayso's own kernels, so a third side shows what the compiler alone adds.
    """
    fused, bare, ours = sides = [policy(T5) for _ in range(3)]
    for lm in (fused, bare):
        lm.network.runner._kernels = []  # each pass would replace these forwards, and cause a new trace
    for module in fused.model.modules():
        if type(module).__name__.endswith(("LayerNorm", "ActDense")):
            module.compile(dynamic=True)

    def step(lm, number):
        lm.backward(prompts(number, 4), ACTIONS, mean_score)
        lm.model.zero_grad()

    start = sum(os.times()[:4])  # with the C++ compiler's processes
    step(fused, 0)
    waited = sum(os.times()[:4]) - start
    for lm in (bare, ours):
        step(lm, 0)
    times = [[seconds(step, lm, number) for lm in sides] for number in range(1, rounds + 1)]
    alone, overall = (statistics.median(row[side] / row[0] for row in times) for side in (1, 2))
    return (
        f"Compiled, flan-t5-small's gradient is {alone:.2f} times as fast as with torch's own kernels, "
        f"and {overall:.2f} times as fast as with sayso's. The first took {waited:.0f} s."
    )


def main():
    suites = {
        suite.__name__: suite
        for suite in (score, update, history, sample, scaling, precision, shortcuts, compiled)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["score", "update", "history", "sample"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.suites) <= set(suites) or arguments.rounds < 1:
        parser.error(f"choose among {', '.join(suites)}, with at least one round")
    transformers.logging.set_verbosity_error()
    keep_freed_memory()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Threads: {torch.get_num_threads()}\n")
    print("| Case | Baseline | sayso | Ratio | Baseline's peak | sayso's peak |\n" + "| --- " * 6 + "|")
    notes = [suites[name](arguments.rounds) for name in arguments.suites]
    print("", *filter(None, notes), sep="\n")


if __name__ == "__main__":
    main()
