"""Sampling long replies beside transformers' `generate` and its continuous batching, in float32 on a CPU.

    OMP_NUM_THREADS=1 python benchmarks/sampling.py [smol] [small] [uneven] [hybrid] [options]

sayso samples first, and each peer then writes replies of the same lengths. A short call warms each side up.
sayso and `generate` take turns for some rounds, since other programs change a processor's speed.
"""

import argparse
import itertools
import math
import statistics
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from speed import keep_freed_memory, seconds

from sayso.model import load
from sayso.model.packing import kernels


class Work(NamedTuple):
    prompts: int
    prompt_tokens: int
    replies: int  # to each prompt
    new_tokens: int
    end_share: float = 0  # of the vocabulary, whose tokens end a reply

    def draw_prompts(self, model):
        shape, seeded = (self.prompts, self.prompt_tokens), torch.Generator().manual_seed(0)
        return torch.randint(3, model.config.vocab_size, shape, generator=seeded).tolist()


def by_sayso(lm, prompts, work):
    ends = range(int(work.end_share * lm.model.config.vocab_size))
    return lm.generate(prompts, work.new_tokens, n=work.replies, end_tokens=ends, seed=0)


def _settings(**more):
    return transformers.GenerationConfig(do_sample=True, top_k=0, top_p=1.0, temperature=1.0, **more)


def by_generate(model, prompts, lengths):
    """One batch, which runs until its longest reply has ended. `lengths` has a list for each prompt."""
    ids, longest = torch.tensor(prompts, device=model.device), max(map(max, lengths))
    settings = _settings(max_new_tokens=longest, min_new_tokens=longest, num_return_sequences=len(lengths[0]))
    model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings)


@contextmanager
def continuous_batching(model, work):
    """A function like `by_generate`, once transformers' engine has started and warmed up."""
    page, rows = 64, work.prompts * work.replies
    pages = 2 * rows * math.ceil((work.prompt_tokens + work.new_tokens) / page)
    sizes = (
        {"page_size": page, "num_blocks": pages, "max_batch_tokens": 512}
        if model.device.type == "cpu"
        else {}
    )
    with model.continuous_batching_context_manager(
        _settings(eos_token_id=-1), continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes)
    ) as engine:

        def sample(prompts, lengths):
            waiting = {
                engine.add_request(prompt, max_new_tokens=length): length
                for prompt, own in zip(prompts, lengths, strict=True)
                for length in own
            }
            while waiting:
                result = engine.get_result(timeout=1)
                if (result and result.error) or not engine.is_running():
                    raise RuntimeError(result.error if result else "the engine has stopped")
                if result and result.is_finished():
                    assert len(result.generated_tokens) == waiting.pop(result.request_id)

        sample([[3, 4]], [[2]])
        yield sample


def plain_logprobs(model, context, tokens):
    """Plain transformers on one unpadded sequence."""
    context, tokens = (torch.tensor([ids], device=model.device) for ids in (context, tokens))
    if model.config.is_encoder_decoder:
        logits = model(input_ids=context, labels=tokens, use_cache=False).logits
    else:
        logits = model(torch.cat([context, tokens], 1), use_cache=False).logits[:, context.shape[1] - 1 : -1]
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None]).flatten()


@contextmanager
def timing_products(lm):
    """Gives a function that returns the share of a decoding step's time that goes to the weights' products.

    Reading the clock takes time too, so only every sixteenth step is timed.
    """
    hooks, totals, passes = ExitStack(), {"products": 0.0, "steps": 0.0}, itertools.count()

    @contextmanager
    def adding_to(name):
        start = time.process_time()
        yield
        totals[name] += time.process_time() - start

    def before_pass(*_):
        hooks.close()
        if next(passes) % 16 == 8:
            for owner, name in ((torch.nn.functional, "linear"), (kernels, "product")):
                hooks.enter_context(
                    mock.patch.object(owner, name, adding_to("products")(getattr(owner, name)))
                )
            hooks.enter_context(adding_to("steps"))

    with hooks, lm.network.register_forward_pre_hook(before_pass):
        yield lambda: totals["products"] / totals["steps"]


@torch.no_grad()
def compare(label, model, work, rounds, with_batching):
    lm, times = load(model, precision="float32", device="cpu"), []
    prompts = work.draw_prompts(lm.model)
    by_sayso(lm, [[3, 4]], work._replace(new_tokens=2))
    by_generate(lm.model, [[3, 4]], [[2]])
    for _ in range(rounds):
        groups = []
        with timing_products(lm) as share:
            ours = seconds(lambda groups=groups: groups.extend(by_sayso(lm, prompts, work)))
        lengths = [[len(sample.tokens) for sample in group] for group in groups]
        times.append((ours, seconds(by_generate, lm.model, prompts, lengths)))
    error = max(
        (group[0].logprobs - plain_logprobs(lm.model, prompt, group[0].tokens)).abs().max()
        for prompt, group in zip(prompts, groups, strict=True)
    )
    assert error < 1e-4
    ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
    ratios = sorted(b / a for a, b in times)
    cells = [f"{theirs:.1f} s, {statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})", ""]
    if with_batching:
        with continuous_batching(lm.model, work) as sample:
            batched = seconds(sample, prompts, lengths)
        cells[1] = f"{batched:.1f} s, {batched / ours:.1f}×"
    size = f"{min(map(min, lengths))} to {max(map(max, lengths))}" if work.end_share else work.new_tokens
    case = f"{label}, {work.prompts} × {work.replies} × {size} tokens"
    print(f"| {case} | {ours:.1f} s | {' | '.join(cells)} | {share():.0%} | {error:.0e} |", flush=True)


def small(family, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.AutoConfig.for_model(family, **sizes, num_attention_heads=4, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def hybrid():
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "num_key_value_heads": 2}
    return small("qwen3_5_text", **heads, head_dim=32, linear_key_head_dim=32, linear_value_head_dim=32)


CASES = {
    "smol": ("SmolLM2-135M", lambda: "HuggingFaceTB/SmolLM2-135M-Instruct", Work(2, 64, 8, 256)),
    "small": ("Llama of 4 layers and width 128", lambda: small("llama"), Work(4, 64, 8, 640)),
    "uneven": ("The same Llama", lambda: small("llama"), Work(4, 64, 8, 640, end_share=1 / 128)),
    "hybrid": ("Qwen3.5 of that size", hybrid, Work(4, 64, 8, 256)),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-batching", action="store_true", help="leave out the slower peer")
    parser.add_argument("--default-allocator", action="store_true", help="let glibc return freed memory")
    arguments = parser.parse_args()
    if not set(arguments.cases) <= set(CASES) or arguments.rounds < 1:
        parser.error(f"choose among {', '.join(CASES)}, with at least one round")
    transformers.logging.set_verbosity_error()
    if not arguments.default_allocator:
        keep_freed_memory()
    print("| Prompts × replies × length | sayso | `generate` | Continuous batching | Products | Error |")
    print("| --- " * 6 + "|")
    for name in arguments.cases:
        label, build, work = CASES[name]
        with_batching = name != "hybrid" and not arguments.without_batching
        compare(label, build(), work, arguments.rounds, with_batching)


if __name__ == "__main__":
    main()
