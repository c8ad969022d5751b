"""The plain forward pass on padded rows, for the models and the outputs that the prefix tree cannot serve."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sayso.compat.hf_generate import has_virtual_tokens
from sayso.compat.lamorel.lazy import LazyDict
from sayso.compat.lamorel.rows import Minibatch, Rows, tensors
from sayso.model import LanguageModel


class Past(DynamicCache):
    """Keys and values that can also be indexed by layer, like the tuples that older scripts know."""

    @classmethod
    def of(cls, layers: Sequence[tuple[Tensor, Tensor]]) -> "Past":
        past = cls()
        for index, (keys, values) in enumerate(layers):
            past.update(keys[:, :, :0], values[:, :, :0], index)
            past.layers[index].keys, past.layers[index].values = keys, values  # without a copy
        return past

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.layers[index].keys, self.layers[index].values


class PaddedPass:
    """One minibatch. Nothing runs until it is read, and a context that can be pre-encoded runs once."""

    def __init__(self, lm: LanguageModel, rows: Rows, minibatch: Minibatch) -> None:
        self.lm, self.rows, self.minibatch = lm, rows, minibatch
        self.model_parts = lm.network.model_parts
        self.ids, self.mask = tensors(minibatch.lines, lm.device)
        self.skipped = rows.skipped(minibatch)
        self.trains = torch.is_grad_enabled()  # as in the call, whatever the head that reads first has set

    def head_inputs(self) -> LazyDict:
        """A head's `minibatch`."""
        if self.rows.causal:
            inputs: dict[str, Any] = {
                "input_ids": self.ids[:, self.skipped :].clone(),
                "attention_mask": self.mask,
            }
            return LazyDict(inputs | ({"past_key_values": self._past} if self.rows.pre_encoded else {}))
        ids, mask = tensors(self.minibatch.contexts, self.lm.device)
        inputs = {"decoder_input_ids": self.ids, "decoder_attention_mask": self.mask, "attention_mask": mask}
        if self.rows.pre_encoded:
            return LazyDict(inputs, encoder_outputs=lambda: (self.encoding["last_hidden_state"],))
        return LazyDict(inputs, input_ids=ids)

    @cached_property
    def outputs(self) -> Any:
        """transformers' output, with hidden states."""
        if not self.rows.causal:
            return self._seq2seq()
        if self._prefixes:
            return self._causal(
                self.ids[:, self.skipped :], self.mask, self._past(), output_hidden_states=True
            )
        if not has_virtual_tokens(self.lm.model):
            return self._mapped(self._causal(self.ids, self.mask, output_hidden_states=True), lambda x: x)
        # Virtual tokens go in front, so left padding would part them from the context.
        padding = self.mask.argmax(1)
        ids, mask = _rolled(self.ids, padding), _rolled(self.mask, padding)
        outputs = self._run(self.lm.model, input_ids=ids, attention_mask=mask, output_hidden_states=True)
        return self._mapped(outputs, lambda rows: _rolled(rows[:, -ids.shape[1] :], -padding))

    def _mapped(self, outputs: Any, change: Any) -> Any:
        """Change the logits and hidden states, and cut them to the positions that heads are shown."""
        with torch.set_grad_enabled(self.trains):
            found = [
                change(each)[:, self.skipped :] for each in (outputs["logits"], *outputs["hidden_states"])
            ]
        outputs["logits"], outputs["hidden_states"] = found[0], tuple(found[1:])
        return outputs

    def _seq2seq(self) -> Any:
        ids, mask = tensors(self.minibatch.contexts, self.lm.device)
        line = self.ids.clone()
        line[:, 0] = self.lm.network.start or 0  # heads see the pad id there, which only T5 starts from
        inputs = {"attention_mask": mask, "decoder_input_ids": line, "decoder_attention_mask": self.mask}
        # PEFT adds its virtual tokens as it runs the encoder.
        source = (
            {"input_ids": ids} if has_virtual_tokens(self.lm.model) else {"encoder_outputs": self.encoding}
        )
        return self._run(self.lm.model, **inputs, **source, output_hidden_states=True)

    @cached_property
    def encoding(self) -> Any:
        """The encoder's output, with an entry for each row."""
        if has_virtual_tokens(self.lm.model):
            return {"last_hidden_state": self.outputs["encoder_last_hidden_state"]}
        ids, mask, spread = self._distinct_contexts()
        layers = not self.rows.pre_encoded
        output = self._run(
            self.model_parts.encoder, input_ids=ids, attention_mask=mask, output_hidden_states=layers
        )
        states = tuple(spread(each.to(ids.device)) for each in output["hidden_states"]) if layers else None
        return type(output)(last_hidden_state=spread(output[0].to(ids.device)), hidden_states=states)

    @cached_property
    def _prefixes(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values of pre-encoded contexts, if the model can go on from those."""
        base = self.model_parts.base
        recurrent = any(isinstance(module, torch.nn.Conv1d) for module in base.modules())
        if not self.skipped or recurrent or has_virtual_tokens(self.lm.model):
            return []
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        if not base._supports_default_dynamic_cache() or any(
            type(layer) not in plain for layer in DynamicCache(config=base.config).layers
        ):
            return []
        ids, mask, spread = self._distinct_contexts()
        self._causal(
            ids,
            mask,
            past := DynamicCache(),
            **({"logits_to_keep": 1} if self._takes("logits_to_keep") else {}),
        )
        return [(spread(layer.keys), spread(layer.values)) for layer in past.layers]

    def _past(self) -> Past:
        return Past.of(self._prefixes)

    def _distinct_contexts(self) -> tuple[Tensor, Tensor, Any]:
        """Their ids and mask, and a function that gives each row its context's entry of a tensor."""
        slots = {context: slot for slot, context in enumerate(dict.fromkeys(self.minibatch.contexts))}
        rows = torch.tensor([slots[context] for context in self.minibatch.contexts])

        def spread(tensor: Tensor) -> Tensor:
            with torch.set_grad_enabled(self.trains):
                return tensor.index_select(0, rows.to(tensor.device))

        return *tensors(list(slots), self.lm.device), spread

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.model_parts.base.forward).parameters

    def _causal(self, ids: Tensor, mask: Tensor, past: Any = None, **inputs: Any) -> Any:
        if self._takes("position_ids"):  # padding must not count as distance
            inputs["position_ids"] = (mask.cumsum(-1) - 1).clamp_min(0)[:, -ids.shape[1] :]
        return self._run(self.lm.model, past, input_ids=ids.contiguous(), attention_mask=mask, **inputs)

    def _run(self, module: Any, past: Any = None, **inputs: Any) -> Any:
        """Call it as sayso does: without dropout, and with gradient checkpointing if that is on."""
        if past is not None:  # transformers is renaming the argument
            inputs["cache" if self._takes("cache") else "past_key_values"] = past
        # A block that ran again would append to its cache again.
        recompute = self.model_parts.wants_checkpointing and self.trains and past is None
        with (
            torch.set_grad_enabled(self.trains),
            self.lm.network.runner.running(nullcontext, recompute, None),
        ):
            return module(**inputs, use_cache=past is not None, return_dict=True)


def _rolled(rows: Tensor, shifts: Tensor) -> Tensor:
    return torch.stack([row.roll(-shift, 0) for row, shift in zip(rows, shifts.tolist(), strict=True)])
