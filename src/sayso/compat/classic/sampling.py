"""transformers' generation arguments, translated for sayso's sampler."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, GenerationMixin

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.hf_generate import Generated, configured, has_own_generate, has_virtual_tokens, hf_generate
from sayso.errors import UsageError
from sayso.model.types import Generation

Ids = list[int]

_TRANSLATED = {
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "eos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
}
_WITHOUT_EFFECT = {
    *("pad_token_id", "bos_token_id", "use_cache", "synced_gpus", "cache_implementation"),
    *("transformers_version", "_from_model_config"),
}
_OFF_AT_ONE = {"num_beams", "num_return_sequences", "length_penalty", "typical_p"}
_CHANGE_THE_RESULT_TYPE = ("num_return_sequences", "return_dict_in_generate")


@dataclass(frozen=True)
class Sampling:
    """Arguments of `LanguageModel.generate`. Prompts with equal ones are sampled together."""

    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    end_tokens: tuple[int, ...]
    repetition_penalty: float

    def is_over(self, tokens: Ids) -> bool:
        return len(tokens) == self.max_new_tokens or tokens[-1] in self.end_tokens


@dataclass(frozen=True)
class Job:
    prompt: Ids
    sampling: Sampling
    seed: int


@dataclass(frozen=True)
class Guide:
    """A change to the logits before they are sampled."""

    adjust: Callable[[Tensor, Tensor], Tensor]  # of the logits and the hidden states
    forbidden: Tensor | None = None  # [previous token, next token], bool

    def after(self, previous: int) -> "Guide":
        def adjust(logits: Tensor, hidden: Tensor) -> Tensor:
            assert self.forbidden is not None
            logits = logits.clone()
            logits[:, self.forbidden[previous].nonzero()[:, 0]] = -torch.inf
            return self.adjust(logits, hidden)

        return Guide(adjust if self.forbidden is not None and previous < len(self.forbidden) else self.adjust)


class Settings:
    """One call's arguments, over the model's generation config, over transformers' defaults."""

    def __init__(self, lm: Any, options: Mapping[str, Any], inherit: bool = True) -> None:
        options = dict(options)
        config = options.pop("generation_config", None)
        given = configured(lm.model.generation_config if inherit else None, config)
        given.pop("decoder_start_token_id", None)
        self.lm = lm
        self.given = {**given, **options}
        self.untranslated = {k: v for k, v in self.given.items() if k not in _TRANSLATED | _WITHOUT_EFFECT}
        refuse_unknown(sorted(options.keys() & self.untranslated.keys()), _argument_names(), "generate")
        # What only transformers' own `generate` can do, such as beam search.
        self.needs_transformers = [
            name for name, value in self.untranslated.items() if not _is_off(name, value)
        ] + (["custom_generate"] if has_own_generate(lm.model) else [])
        for name in _CHANGE_THE_RESULT_TYPE:
            if name in self.needs_transformers:
                raise UsageError(f"The generation argument {name} is not supported here.")

    def sampling(self, prompt: Ids, most: int | None = None) -> Sampling:
        given, start = self.given, 1 if self.lm.is_encoder_decoder else len(prompt)
        most = given.get("max_new_tokens") if most is None else most
        if most is None:
            most = given["max_length"] - start if given.get("max_length") else 20
        if most < 1:
            raise UsageError(
                f"max_new_tokens or max_length leaves no room after {len(prompt)} prompt tokens."
            )
        least = given.get("min_new_tokens") or (given.get("min_length") or 0) - start
        temperature = given.get("temperature")
        # Scripts switch the end token off with an id that no token has.
        ends = np.ravel([] if given.get("eos_token_id") is None else given["eos_token_id"]).tolist()
        return Sampling(
            max_new_tokens=int(most),
            min_new_tokens=int(np.clip(least, 0, most)),
            temperature=(1.0 if temperature is None else temperature) if given.get("do_sample") else 0.0,
            top_k=int(given.get("top_k", 50) or 0),
            top_p=given.get("top_p") or 1.0,
            end_tokens=tuple(end for end in ends if 0 <= end < self.lm.token_rules.vocabulary_size),
            repetition_penalty=given.get("repetition_penalty") or 1.0,
        )


@functools.cache
def _argument_names() -> list[str]:
    names = [*vars(GenerationConfig()), *inspect.signature(GenerationMixin.generate).parameters, "tokenizer"]
    return sorted(name for name in names if name[0] != "_" and name not in ("self", "inputs", "kwargs"))


def _is_off(name: str, value: Any) -> bool:
    if name in _OFF_AT_ONE:
        return value in (None, 1)
    return value is None or (not name.endswith("_id") and isinstance(value, int | float) and not value)


def _alike(jobs: Sequence[Job]) -> dict[Sampling, list[int]]:
    groups = defaultdict(list)
    for index, job in enumerate(jobs):
        groups[job.sampling].append(index)
    return groups


def write(lm: Any, jobs: Sequence[Job], guide: Guide | None = None) -> list[Ids]:
    """The new tokens of each job, through its first end token."""
    if guide and guide.forbidden is not None:
        return _write_stepwise(lm, jobs, guide)
    return [generation.tokens for generation in _sample(lm, jobs, guide)]


def _sample(lm: Any, jobs: Sequence[Job], guide: Guide | None = None) -> list[Generation]:
    written: dict[int, Generation] = {}
    for sampling, members in _alike(jobs).items():
        prompts, seeds = [jobs[index].prompt for index in members], [jobs[index].seed for index in members]
        found = lm.generate(prompts, seed=seeds, adjust=guide and guide.adjust, **asdict(sampling))
        written.update(zip(members, (sample for (sample,) in found), strict=True))
    return [written[index] for index in range(len(jobs))]


@torch.no_grad()
def generate(
    lm: Any, prompts: Sequence[Any], options: Mapping[str, Any], max_rows: int
) -> list[list[Generated]]:
    """`hf_generate`'s results, from sayso's own sampler where that has all the options."""
    given = configured(lm.model.generation_config, options.get("generation_config")) | dict(options)
    count, is_greedy = given.pop("num_return_sequences", None) or 1, not given.get("do_sample")
    others = given.keys() - _TRANSLATED - _WITHOUT_EFFECT - {"generation_config"}
    others -= set() if "decoder_start_token_id" in options else {"decoder_start_token_id"}
    # A greedy token's probability is scored afterwards, which would miss what these do to it.
    others |= given.keys() & {"repetition_penalty", "min_length", "min_new_tokens"} if is_greedy else set()
    is_unusual = any(name not in _argument_names() or not _is_off(name, given[name]) for name in others)
    if is_unusual or has_virtual_tokens(lm.model) or has_own_generate(lm.model):
        return hf_generate(lm, prompts, options, max_rows)
    settings = Settings(lm, {**options, "num_return_sequences": 1})
    repeated = [list(prompt) for prompt in prompts for _ in range(count)]
    seeds = torch.randint(2**62, (len(repeated),)).tolist()
    samples = _sample(
        lm, [Job(p, settings.sampling(p), seed) for p, seed in zip(repeated, seeds, strict=True)]
    )
    logprobs = [each.logprobs for each in samples]
    if is_greedy:
        logprobs = [
            row for (row,) in lm.forward(repeated, [[each.tokens] for each in samples]).token_logprobs
        ]
    rows = [
        Generated(torch.tensor(s.tokens), own.cpu(), None) for s, own in zip(samples, logprobs, strict=True)
    ]
    return [rows[start : start + count] for start in range(0, len(rows), count)]


def _write_stepwise(lm: Any, jobs: Sequence[Job], guide: Guide) -> list[Ids]:
    """Sample a token at a time, in groups by the previous token, which the sampler's hook cannot see."""
    if lm.is_encoder_decoder:
        raise UsageError("logit_mask is supported for causal models only.")
    written: list[Ids] = [[] for _ in jobs]
    live = list(range(len(jobs)))
    with lm.frozen():
        while live:
            groups: dict[int, dict[int, Job]] = defaultdict(dict)
            for index in live:
                job, done = jobs[index], len(written[index])
                one = replace(
                    job.sampling, max_new_tokens=1, min_new_tokens=int(done < job.sampling.min_new_tokens)
                )
                prompt = job.prompt + written[index]
                groups[prompt[-1]][index] = Job(prompt, one, hash((job.seed, done)))
            for previous, group in groups.items():
                for index, token in zip(
                    group, write(lm, [*group.values()], guide.after(previous)), strict=True
                ):
                    written[index] += token
            live = [index for index in live if not jobs[index].sampling.is_over(written[index])]
    return written


def write_with_transformers(lm: Any, jobs: Sequence[Job], untranslated: Mapping[str, Any]) -> list[Ids]:
    """Like `write`, but through transformers' `generate`, a row at a time so that each has its own seed."""
    written = []
    for job in jobs:
        options = asdict(job.sampling)
        options["eos_token_id"] = list(options.pop("end_tokens")) or None
        options["repetition_penalty"] = float(options["repetition_penalty"])
        if not job.sampling.temperature:
            del options["temperature"], options["top_k"], options["top_p"]
        options |= {"do_sample": bool(job.sampling.temperature), **untranslated}
        with torch.random.fork_rng([lm.device] if lm.device.type == "cuda" else []):
            torch.manual_seed(job.seed)
            ((row,),) = hf_generate(lm, [job.prompt], options)
        written.append(row.tokens.tolist())
    return written


def mixed_precision(model: Any) -> torch.autocast:
    """Autocast for a plain call of a half-precision model, whose trained weights have become float32."""
    halves = {parameter.dtype for parameter in model.parameters()} & {torch.float16, torch.bfloat16}
    return torch.autocast(model.device.type, next(iter(halves), None), enabled=bool(halves))


def through_first(tokens: Ids, end: int | None) -> Ids:
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens


def padded(rows: Sequence[Ids], pad: int) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, pad)
