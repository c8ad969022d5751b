"""`Caller.generate`. Scripts pass transformers' own options, beams included, so transformers generates."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sayso.compat.classic.sampling import configured
from sayso.compat.lamorel.calls import Text
from sayso.compat.lamorel.passes import Calls
from sayso.compat.lamorel.rows import Padded, tensors
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.model.sampling import log_softmax_with_temperature
from sayso.model.types import Ids

MOST_ROWS = 16  # each keeps a whole vocabulary of scores for each new token

# With other options, such as max_length or a repetition penalty, padding would change the result.
_BLIND_TO_PADDING = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("num_return_sequences", "num_beams", "early_stopping", "use_cache", "output_attentions"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "output_hidden_states"),
    *("_from_model_config", "transformers_version"),
}


@torch.no_grad()
def generate(
    wrapper: Wrapper,
    contexts: list[Text],
    return_logprobs: bool,
    adapter: str | None,
    options: dict[str, Any],
) -> list[list[dict[str, Any]]]:
    wrapper.activate(adapter)
    if not contexts:
        return []
    policy = wrapper.policy
    prompts = [policy.token_rules.encode(ids, room=1)[0] for ids in wrapper.context_ids(contexts)]
    defaults = configured(policy.model.generation_config, options.get("generation_config"))
    settings = {key: value for key, value in (defaults | options).items() if value is not None}
    writer = _Writer(wrapper, options, settings)
    results: list[list[dict[str, Any]]] = [[] for _ in prompts]
    for indices in writer.batches(prompts):
        for number, (tokens, logprobs, more) in enumerate(
            writer.write([prompts[index] for index in indices])
        ):
            text = wrapper._LLM_tokenizer.decode(tokens, skip_special_tokens=True)
            values = {"tokens_logprob": logprobs, "text_logprob": logprobs.sum()}
            if not return_logprobs:
                values = {"tokens_probability": logprobs.exp(), "text_probability": logprobs.sum().exp()}
            arrays = {key: value.numpy() for key, value in (values | more).items()}
            results[indices[number // writer.each]].append({"text": text, "tokens": tokens, **arrays})
    return results


class _Writer:
    def __init__(self, wrapper: Wrapper, options: dict[str, Any], settings: dict[str, Any]) -> None:
        """`settings` are the script's `options` over the model's defaults."""
        self.calls = Calls(wrapper.policy)
        self.causal = self.calls.model_parts.encoder is None
        self.pad = settings.get("pad_token_id", wrapper.pad_token)
        self.ends = torch.as_tensor(settings.get("eos_token_id", []), dtype=torch.long)
        self.options = options | {
            "pad_token_id": self.pad,
            "return_dict_in_generate": True,
            "output_scores": True,
        }
        if "stop_strings" in settings:
            self.options.setdefault("tokenizer", wrapper._LLM_tokenizer)
        self.each, self.repeats = settings.get("num_return_sequences", 1), 1
        beams = settings.get("num_beams", 1)
        self.size = max(min(wrapper.settings.minibatch_size, MOST_ROWS) // max(self.each, beams), 1)
        counts_padding = self.causal and (self.calls.prompted or "max_new_tokens" not in settings)
        if counts_padding or settings.keys() - _BLIND_TO_PADDING:
            self.size = 1
        if beams == 1 and settings.keys() & {"stop_strings", "stopping_criteria"}:
            # Among others, a sequence that such a rule has stopped could not be told from its padding.
            self.each, self.repeats = 1, self.each
            self.options["num_return_sequences"] = 1

    def batches(self, prompts: list[Ids]) -> list[list[int]]:
        order = sorted(list(range(len(prompts))) * self.repeats, key=lambda index: len(prompts[index]))
        return [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def write(self, prompts: list[Ids]) -> list[tuple[Tensor, Tensor, dict[str, Tensor]]]:
        """Each sequence's new tokens, their log-probabilities, and its beam score if it has one."""
        width, model = max(map(len, prompts)), self.calls.model
        rows = [Padded.of(prompt).widened(width, self.pad, left=self.causal) for prompt in prompts]
        ids, mask = tensors(rows, self.calls.device)
        with self.calls.runner.running(nullcontext, False, None):
            out = model.generate(input_ids=ids, attention_mask=mask, **self.options)
        beams = out.get("beam_indices")
        # transformers' own normalize_logits is off by 1e-4 a token, with a large vocabulary.
        steps = tuple(log_softmax_with_temperature(scores.float(), 1) for scores in out.scores)
        logprobs = model.compute_transition_scores(out.sequences, steps, beams)
        written = []
        for row, sequence in enumerate(out.sequences.cpu()):
            tokens = sequence[width if self.causal else 1 :]
            ended = torch.isin(tokens, self.ends).nonzero()
            length = int(ended[0]) + 1 if len(ended) else len(tokens)
            more = {}
            if beams is not None:
                length, more = (
                    min(length, int((beams[row] >= 0).sum())),
                    {"beam_score": out.sequences_scores[row].cpu()},
                )
            written.append((tokens[:length].clone(), logprobs[row, :length].float().cpu(), more))
        return written
