"""Checks sayso on a GPU, with random weights in real shapes and no network.

    python benchmarks/gpu_check.py [0.6B] [8B] [hybrid] [T5]

Without a GPU, the same checks run on tiny shapes. Without names, each model gets a process and a time limit
of its own, since one CUDA error spoils a whole process. The exit status is 1 if any check has failed.
"""

import io
import json
import logging
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from sampling import Work, by_generate, by_sayso, continuous_batching, plain_logprobs
from tokenizers import Tokenizer, models, pre_tokenizers

import sayso
from sayso.model import hub, memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
WORK = Work(8, 128, 8, 256) if ON_GPU else Work(2, 8, 2, 4)
ALL_SECONDS, LEAST_SECONDS = 460, 80  # for all models, and for each


class Model(NamedTuple):
    family: str
    sizes: dict  # those that a CPU shrinks
    settings: dict
    lora: dict | None = None

    def config(self, **changes):
        sizes = self.sizes if ON_GPU else {name: TINY[name] for name in self.sizes}
        return transformers.AutoConfig.for_model(self.family, **sizes | self.settings | changes)

    def build(self, dtype, **changes):
        torch.manual_seed(0)
        config = self.config(**changes)
        with DEVICE:
            return hub.auto_class(config).from_config(config, dtype=dtype).eval()

    def load(self, precision):
        """As `load` would by name: in bfloat16, weights that an adapter freezes stay in 16 bits."""
        dtype = getattr(torch, precision) if self.lora else torch.float32
        return sayso.load(self.build(dtype), precision=precision, device=DEVICE, lora=self.lora)


def _decoder(vocabulary, width, inner, layers, heads, key_heads, head_size):
    return dict(
        zip(_DECODER_SIZES, (vocabulary, width, inner, layers, heads, key_heads, head_size), strict=True)
    )


_DECODER_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
_LINEAR = dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128)
_LINEAR |= dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 16)
_T5 = {"vocab_size": 32128, "d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "d_kv": 64}
TINY = _decoder(64, 32, 32, 2, 2, 1, 16) | {name: size // 8 for name, size in _LINEAR.items()}
TINY |= {"d_model": 32, "d_ff": 32, "num_layers": 2, "num_heads": 2, "d_kv": 16}
MODELS = {
    "0.6B": Model("qwen3", _decoder(151936, 1024, 3072, 28, 16, 8, 128), {"tie_word_embeddings": True}),
    "8B": Model("qwen3", _decoder(151936, 4096, 12288, 36, 32, 8, 128), {}, lora={"rank": 16}),
    "hybrid": Model(
        "qwen3_5_text",
        _decoder(248320, 1024, 3584, 24, 8, 2, 256) | _LINEAR,
        {"tie_word_embeddings": True, "full_attention_interval": 4 if ON_GPU else 2},
    ),
    "T5": Model("t5", _T5, {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}),
}


def timed(call, *args):
    """The seconds that a call takes, and its peak memory as text."""
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    call(*args)
    if ON_GPU:
        torch.cuda.synchronize()
    peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if ON_GPU else ""
    return time.perf_counter() - start, peak


@cache
def limits():
    """Operations a second in a large bfloat16 product, and bytes a second in a large copy."""
    side = 8192 if ON_GPU else 64
    square, long = (torch.randn(side, n * side, dtype=torch.bfloat16, device=DEVICE) for n in (1, 8))
    product, copy = (min(timed(call)[0] for _ in range(5)) for call in (lambda: square @ square, long.clone))
    return 2 * side**3 / product, 2 * long.nbytes / copy


def matrix_weights(lm):
    """How many weights multiply a token of a prompt, and how many a token of a reply."""
    blocks = {id(weight) for block in lm.network.model_parts.blocks for weight in block.parameters()}
    stacks = [
        sum(w.numel() for w in s.parameters() if id(w) in blocks) for s in lm.network.model_parts.stacks
    ]
    return stacks[0], stacks[-1] + lm.model.get_output_embeddings().weight.numel()


def total_score(out, indices):
    return torch.cat(out.scores).sum(), 1


@torch.no_grad()
def sampling_errors(lm):
    """How far sampled log-probabilities are from plain transformers', over enough steps for graphs."""
    prompts = [list(range(3, 3 + length)) for length in (5, 23)]
    groups = lm.generate(prompts, 48 if ON_GPU else 4, n=2, end_tokens=[], seed=0)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=lm.precision == "bfloat16"):
        errors = [s.logprobs - plain_logprobs(lm.model, s.context, s.tokens) for g in groups for s in g]
    return torch.cat(errors).abs()


def scoring_errors(lm):
    """The largest error of a token's score, and the gradient's error as a share of its norm."""
    contexts, candidates = [list(range(3, 40)), [3, 4, 9]], [[5, 6, 7], [5, 8], [9]]
    trained = [weight for weight in lm.parameters() if weight.requires_grad]
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=lm.precision == "bfloat16"):
        expected = torch.cat([plain_logprobs(lm.model, one, each) for one in contexts for each in candidates])
    found = torch.cat([part for row in lm.forward(contexts, [candidates] * 2).token_logprobs for part in row])
    ours, plain = (torch.autograd.grad(x.sum(), trained, materialize_grads=True) for x in (found, expected))
    norm = torch.nn.utils.get_total_norm
    gaps = [a - b for a, b in zip(ours, plain, strict=True)]
    return (found - expected).abs().max().item(), (norm(gaps) / norm(plain)).item()


def exact_in_float32(model):
    lm = model.load("float32")
    (score, gradient), sampled = scoring_errors(lm), sampling_errors(lm).max()
    text = f"scores {score:.0e}, gradient {gradient:.0e}, samples {sampled:.0e}"
    assert all([score <= 1e-4, sampled <= 1e-4, gradient <= 1e-3]), text
    return text


def close_in_bfloat16(model):
    """Both sides round here, so this finds faults of the fast paths and not small errors."""
    lm = model.load("bfloat16")
    (_, gradient), sampled = scoring_errors(lm), sampling_errors(lm).mean()
    text = f"gradient {gradient:.1%}, samples {sampled:.3f} on average"
    assert all([gradient <= 0.15, sampled <= 0.1]), text
    return text


def reward(replies):
    return [float(sum(reply.encode()) % 2) for reply in replies]


def train_and_resume(model):
    """GRPO for two updates, and the second again from the checkpoint of the first. It has few layers."""
    depth = {name: 4 for name in model.sizes if name.endswith("layers") and ON_GPU}
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        folder, run = Path(scratch, "model"), Path(scratch, "run")
        model.build(torch.bfloat16, **depth).save_pretrained(folder)
        words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(model.config().vocab_size)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
        prompts = [f"w{n} w{n + 1}" for n in range(2, 40)]
        recipe = {
            "updates": 2,
            "model": {"name": str(folder), "lora": model.lora},
            "env": {"id": "sayso/Prompts-v0", "kwargs": {"prompts": prompts, "reward": reward}, "count": 8},
            "policy": {"max_new_tokens": WORK.new_tokens // 4},
            "algorithm": {"name": "grpo", "group_size": 4, "epochs": 1, "minibatch": 8},
            "checkpoint": {"every": 1, "keep": 2},
        }
        unbroken = last_metrics(sayso.train(recipe, output=run))
        shutil.rmtree(max((run / "checkpoints").glob("update-*")))
        resumed = last_metrics(sayso.train(recipe, output=run))
    text = f"gradient norm {unbroken['grad_norm']:.4g}, resumed {resumed['grad_norm']:.4g}"
    assert abs(resumed["grad_norm"] - unbroken["grad_norm"]) < 0.01 * unbroken["grad_norm"], text
    return text


def last_metrics(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def update_speed(model):
    lm = model.load("bfloat16")
    prompts, optimizer = WORK.draw_prompts(lm.model), lm.optimizer(lr=1e-6)
    replies = [[[first] * WORK.new_tokens for first in range(WORK.replies)]] * WORK.prompts
    elapsed, peak = [timed(lm.update, prompts, replies, total_score, optimizer) for _ in range(2)][-1]
    tokens = WORK.prompts * WORK.prompt_tokens, WORK.prompts * WORK.replies * WORK.new_tokens
    # A weight takes two operations in the forward pass, two in the backward, and two more if it trains.
    operations = (4 if model.lora else 6) * sum(
        a * b for a, b in zip(tokens, matrix_weights(lm), strict=True)
    )
    share = operations / elapsed / limits()[0]
    return f"{sum(tokens) / elapsed:,.0f} tokens/s, {share:.0%} of the matrix rate{peak}"


SAMPLED_IN = {}  # sayso's seconds, by the model's id


def sampling_speed(model):
    lm = model.load("bfloat16")
    prompts = WORK.draw_prompts(lm.model)
    by_sayso(lm, prompts, WORK._replace(new_tokens=4))
    elapsed, peak = timed(by_sayso, lm, prompts, WORK)
    SAMPLED_IN[id(model)] = elapsed
    read = 2 * matrix_weights(lm)[1] * WORK.new_tokens  # each step must read each weight
    return f"{_rate(elapsed)}, {read / elapsed / limits()[1]:.0%} of the memory's rate{peak}"


def _rate(elapsed):
    return f"{WORK.prompts * WORK.replies * WORK.new_tokens / elapsed:,.0f} tokens/s"


def _beside_sayso(model, peer, sample):
    prompts = WORK.draw_prompts(peer)
    sample([[3, 4]], [[2]])
    elapsed, peak = timed(sample, prompts, [[WORK.new_tokens] * WORK.replies] * WORK.prompts)
    ratio = f"; sayso is {elapsed / SAMPLED_IN[id(model)]:.1f}× as fast" if id(model) in SAMPLED_IN else ""
    return _rate(elapsed) + peak + ratio


def transformers_generate(model):
    """The peers get plain bfloat16 weights, without an adapter."""
    peer = model.build(torch.bfloat16)
    return _beside_sayso(model, peer, partial(by_generate, peer))


def transformers_batching(model):
    if model.family != "qwen3":
        return "not compared for this family"
    peer = model.build(torch.bfloat16)
    with continuous_batching(peer, WORK) as sample:
        return _beside_sayso(model, peer, sample)


CHECKS = (
    *(exact_in_float32, close_in_bfloat16, sampling_speed, update_speed, train_and_resume),
    *(transformers_generate, transformers_batching),
)


class Fallbacks(logging.Handler):
    """Collects the lines that sayso logs when it gives up a fast path."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        if "slower" in record.getMessage():
            self.lines.append(record.getMessage())


def run_check(name, check):
    """Print a row of the table, and return whether the check passed."""
    fallbacks, start = Fallbacks(), time.perf_counter()
    logging.getLogger("sayso").addHandler(fallbacks)
    try:
        text = check(MODELS[name])
        text, passed = " ".join([text, *fallbacks.lines]), not fallbacks.lines
    except Exception as error:
        traceback.print_exc()
        text, passed = repr(error)[:200], False
    logging.getLogger("sayso").removeHandler(fallbacks)
    label, result = check.__name__.replace("_", " "), "ok" if passed else "FAILED"
    print(f"| {name} | {label} | {result} | {text} | {time.perf_counter() - start:.0f} s |", flush=True)
    if ON_GPU:
        memory.release()
    return passed


def run_apart(name, deadline):
    limit = deadline - time.monotonic() - LEAST_SECONDS * list(reversed(MODELS)).index(name)
    try:
        status = subprocess.run(
            [sys.executable, __file__, name], timeout=limit if ON_GPU else None
        ).returncode
    except subprocess.TimeoutExpired:
        status = f"no end within {limit:.0f} s"
    if status not in (0, 1):
        print(f"| {name} | the remaining checks | FAILED | {status} | |", flush=True)
    return status == 0


def main(names):
    if not set(names) <= set(MODELS):
        sys.exit(f"Choose among {', '.join(MODELS)}.")
    if names:
        results = [run_check(name, check) for name in names for check in CHECKS]
    else:
        device = (
            torch.cuda.get_device_name() if ON_GPU else "No GPU, so tiny shapes, whose speeds mean nothing"
        )
        print(f"{device}. torch {torch.__version__}, transformers {transformers.__version__}.")
        print("\n| Model | Check | Result | Figures | Time |\n" + "| --- " * 5 + "|", flush=True)
        deadline = time.monotonic() + ALL_SECONDS
        results = [run_apart(name, deadline) for name in MODELS]
    return int(not all(results))


if __name__ == "__main__":
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # by default, convolutions round to TF32
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(main(sys.argv[1:]))
