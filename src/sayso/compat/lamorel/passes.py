"""Running the model on a minibatch of rows, for heads that read transformers' whole output."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from sayso.compat.lamorel.rows import Minibatch, Padded, Rows, tensors
from sayso.model import LanguageModel
from sayso.model.packing.patches import Patch, patched

Passed = tuple[Any, dict[str, Any]]  # the model's output, and the inputs as heads see them
_CROSS_PROJECTION = re.compile(r"(EncDecAttention|encoder_attn)\.[kv](_proj)?$")


def choose_pass(policy: LanguageModel, rows: Rows, size: int) -> Callable[[Minibatch], Passed]:
    calls = Calls(policy)
    if not rows.causal and rows.pre_encoded and calls.prompted:
        return partial(_seq2seq_as_if_encoded, calls)
    if not rows.causal:
        encoded = Encodings(rows, size, partial(_encode_sources, calls)) if rows.pre_encoded else None
        return partial(_seq2seq, calls, encoded)
    if not rows.pre_encoded:
        return partial(_causal, calls)
    if rows.contexts[0].ids and not calls.prompted and _keeps_only_keys_and_values(policy):
        return partial(_causal_from_cache, calls, Encodings(rows, size, partial(_encode_prefixes, calls)))
    return partial(_causal_trimmed, calls)


class Calls:
    """Calls the model as the core does: without dropout, and with the checkpointing that was asked for."""

    def __init__(self, policy: LanguageModel) -> None:
        self.model = policy.model
        self.device = policy.device
        self.start = policy.network.start
        self.runner = policy.network.runner
        self.model_parts = policy.network.model_parts
        self.takes = inspect.signature(self.model_parts.base.forward).parameters
        adapters = getattr(self.model, "peft_config", {}).values()
        self.prompted = any(config.is_prompt_learning for config in adapters)  # it has virtual tokens

    def run(self, module: Any, patches: Sequence[Patch] = (), past: Any = None, **inputs: Any) -> Any:
        if past is not None:  # transformers is renaming the argument
            inputs["cache" if "cache" in self.takes else "past_key_values"] = past
        # A block that ran again would append to its cache again.
        recompute = self.model_parts.wants_checkpointing and torch.is_grad_enabled() and past is None
        with self.runner.running(partial(patched, patches), recompute, None):
            return module(**inputs, use_cache=past is not None, return_dict=True)

    def causal(self, ids: Tensor, mask: Tensor, **inputs: Any) -> Any:
        if "position_ids" in self.takes:  # padding must not count as distance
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


def _keeps_only_keys_and_values(policy: LanguageModel) -> bool:
    base = policy.network.model_parts.base
    recurrent = any(isinstance(module, torch.nn.Conv1d) for module in base.modules())
    if recurrent or not base._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=base.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def _causal(calls: Calls, minibatch: Minibatch) -> Passed:
    ids, mask = tensors(minibatch.lines, calls.device)
    shown = {"input_ids": ids, "attention_mask": mask}
    if not calls.prompted:
        return calls.causal(ids, mask, output_hidden_states=True), shown
    # Virtual tokens go in front, so left padding would part them from the context.
    padding = mask.argmax(1)
    fed: dict[str, Any] = {name: _rolled(tensor, padding) for name, tensor in shown.items()}
    outputs = _last(calls.run(calls.model, **fed, output_hidden_states=True), ids.shape[1])
    outputs["logits"] = _rolled(outputs["logits"], -padding)
    outputs["hidden_states"] = tuple(_rolled(states, -padding) for states in outputs["hidden_states"])
    return outputs, shown


def _rolled(rows: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([row.roll(-shift, 0) for row, shift in zip(rows, shifts.tolist(), strict=True)])


def _causal_trimmed(calls: Calls, minibatch: Minibatch) -> Passed:
    """Pre-encoded shapes from whole rows, where there is no prefix or its state cannot be shared."""
    outputs, shown = _causal(calls, minibatch)
    rest = shown["input_ids"][:, minibatch.firsts[0] :]
    return _last(outputs, rest.shape[1]), shown | {"input_ids": rest, "past_key_values": Past()}


def _last(outputs: Any, positions: int) -> Any:
    """Only the last positions. Prompt tuning, for one, puts its own in front."""
    if outputs["logits"].shape[1] != positions:
        outputs["logits"] = outputs["logits"][:, -positions:]
        outputs["hidden_states"] = tuple(states[:, -positions:] for states in outputs["hidden_states"])
    return outputs


def _encode_prefixes(calls: Calls, contexts: list[Padded]) -> list[Tensor]:
    past = DynamicCache()
    one_logit = {"logits_to_keep": 1} if "logits_to_keep" in calls.takes else {}
    ids, mask = tensors(contexts, calls.device)
    calls.causal(ids, mask, past=past, **one_logit)
    return [tensor for layer in past.layers for tensor in (layer.keys, layer.values)]


def _causal_from_cache(calls: Calls, encoded: Encodings, minibatch: Minibatch) -> Passed:
    ids, mask = tensors(minibatch.lines, calls.device)
    rest, flat = ids[:, minibatch.firsts[0] :].contiguous(), encoded.stacked(minibatch)
    outputs = calls.causal(rest, mask, past=Past.of(flat), output_hidden_states=True)
    return outputs, {"input_ids": rest, "attention_mask": mask, "past_key_values": Past.of(flat)}


def _encode_sources(calls: Calls, contexts: list[Padded]) -> list[Tensor]:
    ids, mask = tensors(contexts, calls.device)
    return [calls.run(calls.model_parts.encoder, input_ids=ids, attention_mask=mask)[0].to(calls.device)]


def _seq2seq(calls: Calls, encoded: Encodings | None, minibatch: Minibatch) -> Passed:
    ids, mask = tensors(minibatch.contexts, calls.device)
    line, line_mask = tensors(minibatch.lines, calls.device)
    shown: dict[str, Any] = {
        "decoder_input_ids": line,
        "decoder_attention_mask": line_mask,
        "attention_mask": mask,
    }
    fed: dict[str, Any] = shown | {"decoder_input_ids": line.clone(), "output_hidden_states": True}
    fed["decoder_input_ids"][:, 0] = calls.start  # heads see the pad id there, which only T5 starts from
    if encoded is None:
        return calls.run(calls.model, input_ids=ids, **fed), shown | {"input_ids": ids}
    (states,) = encoded.stacked(minibatch)
    patches = _projecting_once(calls, minibatch)
    outputs = calls.run(calls.model, patches, encoder_outputs=BaseModelOutput(states), **fed)
    return outputs, shown | {"encoder_outputs": (states,)}


def _seq2seq_as_if_encoded(calls: Calls, minibatch: Minibatch) -> Passed:
    """Pre-encoded inputs from whole rows, since PEFT adds its virtual tokens to the encoder's own input."""
    outputs, shown = _seq2seq(calls, None, minibatch)
    del shown["input_ids"]
    return outputs, shown | {"encoder_outputs": (outputs["encoder_last_hidden_state"],)}


def _projecting_once(calls: Calls, minibatch: Minibatch) -> list[Patch]:
    """Rows with one context have the same keys and values for cross-attention, so only one computes them."""
    row_of = {context: row for row, context in enumerate(minibatch.contexts)}
    place_of = {context: place for place, context in enumerate(row_of)}
    rows, places = list(row_of.values()), [place_of[context] for context in minibatch.contexts]

    def project(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        projected = forward(states.index_select(0, torch.tensor(rows, device=states.device)))
        return projected.index_select(0, torch.tensor(places, device=projected.device))

    found = [
        module for name, module in calls.model_parts.decoder.named_modules() if _CROSS_PROJECTION.search(name)
    ]
    return [
        (module, "forward", partial(project, module.forward)) for module in found if len(rows) < len(places)
    ]
