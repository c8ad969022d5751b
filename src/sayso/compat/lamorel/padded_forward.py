"""The forward pass for a script's own heads, which read transformers' whole output.

Heads expect Lamorel's layout: one padded row for each pair of context and candidate, in minibatches.
`Rows` builds those rows, and `choose_pass` picks the cheapest way to run the model on them.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from sayso.compat.hf_generate import has_virtual_tokens
from sayso.compat.lamorel.calls import Options
from sayso.errors import UsageError
from sayso.model import LanguageModel
from sayso.model.packing.hf_forward import Patch, patched
from sayso.model.sampling import log_softmax_with_temperature
from sayso.model.types import Encoded, Ids

PassResult = tuple[Any, dict[str, Any]]  # the model's output, and the inputs as heads see them
_CROSS_PROJECTION = re.compile(r"(EncDecAttention|encoder_attn)\.[kv](_proj)?$")


class Padded(NamedTuple):
    """Token ids, and 1 where they are real."""

    ids: Ids
    mask: Ids

    @classmethod
    def of(cls, ids: Ids) -> "Padded":
        return cls(ids, (1,) * len(ids))

    def widened(self, width: int, pad: int, left: bool = False) -> "Padded":
        ids, mask = (pad,) * (width - len(self.ids)), (0,) * (width - len(self.ids))
        return Padded(ids + self.ids, mask + self.mask) if left else Padded(self.ids + ids, self.mask + mask)

    def then(self, ids: Ids) -> "Padded":
        return Padded(self.ids + ids, self.mask + (1,) * len(ids))


def tensors(rows: Sequence[Padded], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and mask, [rows, width]."""
    ids, masks = zip(*rows, strict=True)
    return torch.tensor(ids, device=device).long(), torch.tensor(masks, device=device).long()


@dataclass(frozen=True)
class Minibatch:
    """Rows that run together. Each list has an entry for each row."""

    numbers: range  # of its rows, within this process's share of the call
    owners: list[int]  # the index of the row's context
    contexts: list[Padded]  # as heads see them: a causal one lacks its last token
    lines: list[Padded]  # whole causal rows, or the decoder's
    candidates: list[Ids]
    firsts: list[int]  # the position in each line that predicts its candidate's first token

    def tokenized_contexts(self) -> list[dict[str, list[int]]]:
        return [{"input_ids": list(ids), "attention_mask": list(mask)} for ids, mask in self.contexts]

    def scores(self, logits: Tensor) -> Tensor:
        """The built-in score, from the logits of the lines' last positions. It masks by length."""
        skipped = len(self.lines[0].ids) - logits.shape[1]
        targets = [
            (row, first - skipped + step, token)
            for row, (first, candidate) in enumerate(zip(self.firsts, self.candidates, strict=True))
            for step, token in enumerate(candidate)
        ]
        rows, positions, tokens = torch.tensor(targets, dtype=torch.long, device=logits.device).view(-1, 3).T
        logprobs = (
            log_softmax_with_temperature(logits[rows, positions].float(), 1)
            .gather(1, tokens[:, None])[:, 0]
            .cpu()
        )
        return torch.stack([own.sum() for own in logprobs.split([len(each) for each in self.candidates])])


class Rows:
    """One process's share of a call, as padded rows."""

    def __init__(
        self, batch: Sequence[Encoded], options: Options, pad: int, causal: bool, pre_encoded: bool
    ) -> None:
        self.pad = pad
        self.causal = causal
        self.pre_encoded = pre_encoded
        self.forced_width = options.forced_sequence_len
        if self.forced_width and not causal:
            raise UsageError("forced_sequence_len is for causal models. Use forced_context_len.")
        width = _width(
            max(len(context) for context, _ in batch), options.forced_context_len, "forced_context_len"
        )
        if causal and not (options.pad_contexts or pre_encoded or options.forced_context_len):
            width = 0
        self.whole = [Padded.of(context).widened(width, pad, left=causal) for context, _ in batch]
        self.contexts = [Padded(ids[:-1], mask[:-1]) for ids, mask in self.whole] if causal else self.whole
        self.pairs = [(owner, candidate) for owner, (_, own) in enumerate(batch) for candidate in own]

    def minibatches(self, size: int) -> Iterator[Minibatch]:
        for start in range(0, len(self.pairs), size):
            pairs = self.pairs[start : start + size]
            owners, candidates = [owner for owner, _ in pairs], [candidate for _, candidate in pairs]
            fronts = [self.whole[owner] if self.causal else Padded.of((self.pad,)) for owner in owners]
            lines = [front.then(candidate) for front, candidate in zip(fronts, candidates, strict=True)]
            width = _width(max(len(line.ids) for line in lines), self.forced_width, "forced_sequence_len")
            yield Minibatch(
                range(start, start + len(pairs)),
                owners,
                [self.contexts[owner] for owner in owners],
                [line.widened(width, self.pad) for line in lines],
                candidates,
                [len(front.ids) - 1 for front in fronts],
            )


def _width(needed: int, forced: int | None, name: str) -> int:
    if forced is not None and forced < needed:
        raise UsageError(f"{name} is {forced}, but there are {needed} tokens to hold.")
    return forced or needed


def choose_pass(lm: LanguageModel, rows: Rows, size: int) -> Callable[[Minibatch], PassResult]:
    """The function that runs a minibatch. With `pre_encode_inputs` it computes each context once."""
    forward = Forward(lm)
    if not rows.causal and rows.pre_encoded and forward.has_virtual_tokens:
        return partial(_seq2seq_as_if_encoded, forward)
    if not rows.causal:
        encoded = Encodings(rows, size, partial(_encode_sources, forward)) if rows.pre_encoded else None
        return partial(_seq2seq, forward, encoded)
    if not rows.pre_encoded:
        return partial(_causal, forward)
    if rows.contexts[0].ids and not forward.has_virtual_tokens and _keeps_only_keys_and_values(lm):
        return partial(_causal_from_cache, forward, Encodings(rows, size, partial(_encode_prefixes, forward)))
    return partial(_causal_trimmed, forward)


class Forward:
    """Calls the model as sayso does: without dropout, and with gradient checkpointing if it is on."""

    def __init__(self, lm: LanguageModel) -> None:
        self.model = lm.model
        self.device = lm.device
        self.start = lm.network.start
        self.runner = lm.network.runner
        self.model_parts = lm.network.model_parts
        self.parameters = inspect.signature(self.model_parts.base.forward).parameters
        self.has_virtual_tokens = has_virtual_tokens(self.model)

    def run(self, module: Any, patches: Sequence[Patch] = (), past: Any = None, **inputs: Any) -> Any:
        if past is not None:  # transformers is renaming the argument
            inputs["cache" if "cache" in self.parameters else "past_key_values"] = past
        # A block that ran again would append to its cache again.
        recompute = self.model_parts.wants_checkpointing and torch.is_grad_enabled() and past is None
        with self.runner.running(partial(patched, patches), recompute, None):
            return module(**inputs, use_cache=past is not None, return_dict=True)

    def causal(self, ids: Tensor, mask: Tensor, **inputs: Any) -> Any:
        if "position_ids" in self.parameters:  # padding must not count as distance
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0)[:, -ids.shape[1] :]
        return self.run(self.model, input_ids=ids, attention_mask=mask, **inputs)


class Encodings:
    """Each distinct context's encoding, computed when a row first needs it and dropped after the last."""

    def __init__(self, rows: Rows, size: int, encode: Callable[[list[Padded]], list[Tensor]]) -> None:
        self._last_row = {rows.contexts[owner]: number for number, (owner, _) in enumerate(rows.pairs)}
        self._waiting = list(self._last_row)  # in the order of first use
        self._held: dict[Padded, tuple[Tensor, ...]] = {}
        self._size = size
        self._encode = encode

    def stacked(self, minibatch: Minibatch) -> list[Tensor]:
        """The encoding's tensors, with an entry for each row. Each stays on the device of its layer."""
        while any(context not in self._held for context in minibatch.contexts):
            next_up, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
            parts = zip(*(tensor.unbind() for tensor in self._encode(next_up)), strict=True)
            self._held.update(zip(next_up, parts, strict=True))
        columns = zip(*(self._held[context] for context in minibatch.contexts), strict=True)
        stop = minibatch.numbers.stop
        self._held = {
            context: held for context, held in self._held.items() if self._last_row[context] >= stop
        }
        return [torch.stack(column) for column in columns]


class Past(DynamicCache):
    """Keys and values that can also be indexed by layer, like the tuples that older scripts know."""

    @classmethod
    def of(cls, flat: Sequence[Tensor]) -> "Past":
        past = cls()
        for index, (keys, values) in enumerate(zip(flat[::2], flat[1::2], strict=True)):
            past.update(keys[:, :, :0], values[:, :, :0], index)
            past.layers[index].keys, past.layers[index].values = keys, values  # without a copy
        return past

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.layers[index].keys, self.layers[index].values


def _keeps_only_keys_and_values(lm: LanguageModel) -> bool:
    base = lm.network.model_parts.base
    recurrent = any(isinstance(module, torch.nn.Conv1d) for module in base.modules())
    if recurrent or not base._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=base.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _causal(forward: Forward, minibatch: Minibatch) -> PassResult:
    ids, mask = tensors(minibatch.lines, forward.device)
    head_inputs = {"input_ids": ids, "attention_mask": mask}
    if not forward.has_virtual_tokens:
        return forward.causal(ids, mask, output_hidden_states=True), head_inputs
    # Virtual tokens go in front, so left padding would part them from the context.
    padding = mask.argmax(1)
    inputs: dict[str, Any] = {name: _rolled(tensor, padding) for name, tensor in head_inputs.items()}
    outputs = _last(forward.run(forward.model, **inputs, output_hidden_states=True), ids.shape[1])
    outputs["logits"] = _rolled(outputs["logits"], -padding)
    outputs["hidden_states"] = tuple(_rolled(states, -padding) for states in outputs["hidden_states"])
    return outputs, head_inputs


def _rolled(rows: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([row.roll(-shift, 0) for row, shift in zip(rows, shifts.tolist(), strict=True)])


def _causal_trimmed(forward: Forward, minibatch: Minibatch) -> PassResult:
    """Run whole rows, and cut the outputs to pre-encoded shapes. For a prefix that cannot be cached."""
    outputs, head_inputs = _causal(forward, minibatch)
    rest = head_inputs["input_ids"][:, minibatch.firsts[0] :]
    return _last(outputs, rest.shape[1]), head_inputs | {"input_ids": rest, "past_key_values": Past()}


def _last(outputs: Any, positions: int) -> Any:
    """Keep only the outputs' last positions. Prompt tuning, for one, adds its own in front."""
    if outputs["logits"].shape[1] != positions:
        outputs["logits"] = outputs["logits"][:, -positions:]
        outputs["hidden_states"] = tuple(states[:, -positions:] for states in outputs["hidden_states"])
    return outputs


def _encode_prefixes(forward: Forward, contexts: list[Padded]) -> list[Tensor]:
    past = DynamicCache()
    one_logit = {"logits_to_keep": 1} if "logits_to_keep" in forward.parameters else {}
    ids, mask = tensors(contexts, forward.device)
    forward.causal(ids, mask, past=past, **one_logit)
    return [tensor for layer in past.layers for tensor in (layer.keys, layer.values)]


def _causal_from_cache(forward: Forward, encoded: Encodings, minibatch: Minibatch) -> PassResult:
    ids, mask = tensors(minibatch.lines, forward.device)
    rest, flat = ids[:, minibatch.firsts[0] :].contiguous(), encoded.stacked(minibatch)
    outputs = forward.causal(rest, mask, past=Past.of(flat), output_hidden_states=True)
    return outputs, {"input_ids": rest, "attention_mask": mask, "past_key_values": Past.of(flat)}


def _encode_sources(forward: Forward, contexts: list[Padded]) -> list[Tensor]:
    ids, mask = tensors(contexts, forward.device)
    return [
        forward.run(forward.model_parts.encoder, input_ids=ids, attention_mask=mask)[0].to(forward.device)
    ]


def _seq2seq(forward: Forward, encoded: Encodings | None, minibatch: Minibatch) -> PassResult:
    ids, mask = tensors(minibatch.contexts, forward.device)
    line, line_mask = tensors(minibatch.lines, forward.device)
    head_inputs: dict[str, Any] = {
        "decoder_input_ids": line,
        "decoder_attention_mask": line_mask,
        "attention_mask": mask,
    }
    inputs: dict[str, Any] = head_inputs | {"decoder_input_ids": line.clone(), "output_hidden_states": True}
    inputs["decoder_input_ids"][:, 0] = forward.start  # heads see the pad id there, which only T5 starts from
    if encoded is None:
        return forward.run(forward.model, input_ids=ids, **inputs), head_inputs | {"input_ids": ids}
    (states,) = encoded.stacked(minibatch)
    patches = _projecting_once(forward, minibatch)
    outputs = forward.run(forward.model, patches, encoder_outputs=BaseModelOutput(states), **inputs)
    return outputs, head_inputs | {"encoder_outputs": (states,)}


def _seq2seq_as_if_encoded(forward: Forward, minibatch: Minibatch) -> PassResult:
    """Run whole rows, and show heads pre-encoded inputs. PEFT's virtual tokens need the encoder to run."""
    outputs, head_inputs = _seq2seq(forward, None, minibatch)
    del head_inputs["input_ids"]
    return outputs, head_inputs | {"encoder_outputs": (outputs["encoder_last_hidden_state"],)}


def _projecting_once(forward: Forward, minibatch: Minibatch) -> list[Patch]:
    """Patches that compute cross-attention's keys and values once for all the rows of a context."""
    row_of = {context: row for row, context in enumerate(minibatch.contexts)}
    slot_of = {context: slot for slot, context in enumerate(row_of)}
    rows, slots = list(row_of.values()), [slot_of[context] for context in minibatch.contexts]

    def project(linear: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        projected = linear(states.index_select(0, torch.tensor(rows, device=states.device)))
        return projected.index_select(0, torch.tensor(slots, device=projected.device))

    found = [
        module
        for name, module in forward.model_parts.decoder.named_modules()
        if _CROSS_PROJECTION.search(name)
    ]
    return [
        (module, "forward", partial(project, module.forward)) for module in found if len(rows) < len(slots)
    ]
