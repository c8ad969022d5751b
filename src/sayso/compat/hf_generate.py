"""Calls transformers' `generate`, for scripts whose options sayso's own sampler lacks, such as beams."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, GenerationMixin

from sayso.errors import UsageError
from sayso.model import LanguageModel
from sayso.model.sampling import log_softmax_with_temperature

MAX_ROWS = 16  # each row keeps a whole vocabulary of scores for each new token

# With any other option, such as max_length or a repetition penalty, padding would change the result.
_SAFE_WITH_PADDING = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("num_return_sequences", "num_beams", "early_stopping", "use_cache", "output_attentions"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "output_hidden_states"),
    *("_from_model_config", "transformers_version"),
}


class Generated(NamedTuple):
    """One sequence, on the CPU."""

    tokens: Tensor  # the new ones, through the first end token
    logprobs: Tensor  # of each token, under the distribution that it was drawn from
    beam_score: Tensor | None


def configured(*configs: GenerationConfig | None) -> dict[str, Any]:
    """The options that these generation configs set. A later config wins."""
    return {name: value for each in configs if each for name, value in each.to_diff_dict().items()}


def has_virtual_tokens(model: Any) -> bool:
    """Whether an adapter puts tokens of its own before the prompt, as prompt and prefix tuning do."""
    return any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values())


def has_own_generate(model: Any) -> bool:
    """Whether a script or the model's class has replaced `generate`, which sayso's sampler would pass by."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    found = (vars(model).get("generate"), inspect.getattr_static(base, "generate", None))
    return any(callable(each) and each is not GenerationMixin.generate for each in found)


@torch.no_grad()
def hf_generate(
    lm: LanguageModel, prompts: Sequence[Sequence[int]], options: Mapping[str, Any], max_rows: int = MAX_ROWS
) -> list[list[Generated]]:
    """Generate each prompt's sequences as if that prompt were alone. Sampling uses torch's global generator.

    Prompts are batched, up to `max_rows` rows, only where padding cannot change the result.
    """
    defaults = configured(lm.model.generation_config, options.get("generation_config"))
    settings = {name: value for name, value in {**defaults, **options}.items() if value is not None}
    options = {**options, "pad_token_id": settings.get("pad_token_id", 0)}
    if "stop_strings" in settings:
        options.setdefault("tokenizer", lm.tokenizer)
    per_prompt, beams, repeats = settings.get("num_return_sequences", 1), settings.get("num_beams", 1), 1
    size = max(min(max_rows, MAX_ROWS) // max(per_prompt, beams), 1)
    padding_counts = has_virtual_tokens(lm.model) or "max_new_tokens" not in settings
    if (padding_counts and not lm.is_encoder_decoder) or settings.keys() - _SAFE_WITH_PADDING:
        size = 1
    if beams == 1 and settings.keys() & {"stop_strings", "stopping_criteria"}:
        # In a batch, a sequence that such a rule has stopped could not be told from its padding.
        per_prompt, repeats, options["num_return_sequences"] = 1, per_prompt, 1

    order = sorted(list(range(len(prompts))) * repeats, key=lambda index: len(prompts[index]))
    results: list[list[Generated]] = [[] for _ in prompts]
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        rows = _generate(lm, [prompts[index] for index in batch], options, settings.get("eos_token_id", []))
        for row, generated in enumerate(rows):
            results[batch[row // per_prompt]].append(generated)
    return results


def _generate(
    lm: LanguageModel, prompts: list[Sequence[int]], options: dict[str, Any], end_tokens: Any
) -> list[Generated]:
    side = "right" if lm.is_encoder_decoder else "left"
    rows = [torch.tensor(prompt, device=lm.device) for prompt in prompts]
    ids = pad_sequence(rows, True, options["pad_token_id"], side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, 0, side)
    options = options | {"return_dict_in_generate": True, "output_scores": True}
    try:
        with lm.network.runner.running(nullcontext, False, None):
            out = lm.model.generate(input_ids=ids, attention_mask=mask, **options)
    except ValueError as error:
        raise UsageError(f"The generation arguments were refused: {error}") from error
    beams = out.get("beam_indices")
    # transformers' own normalize_logits is off by 1e-4 a token, with a large vocabulary.
    steps = tuple(log_softmax_with_temperature(scores.float(), 1) for scores in out.scores)
    logprobs = lm.model.compute_transition_scores(out.sequences, steps, beams).float().cpu()
    generated = []
    for row, tokens in enumerate(out.sequences[:, 1 if lm.is_encoder_decoder else ids.shape[1] :].cpu()):
        ends = torch.isin(tokens, torch.as_tensor(end_tokens, dtype=torch.long)).nonzero()
        length, beam_score = int(ends[0]) + 1 if len(ends) else len(tokens), None
        if beams is not None:
            length, beam_score = min(length, int((beams[row] >= 0).sum())), out.sequences_scores[row].cpu()
        generated.append(Generated(tokens[:length].clone(), logprobs[row, :length], beam_score))
    return generated
