"""Calling a model in two steps: its layers on all tokens, then its vocabulary head on those that are read."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput

from sayso.model.anatomy import Anatomy
from sayso.model.kernels import faster_kernels
from sayso.model.patches import patched

Setting = Callable[[], AbstractContextManager[Any]]


class _Decoded(BaseException):
    """Leaves the model's forward once the decoder has run."""


class Runner:
    """Runs a model without dropout, in the chosen precision."""

    def __init__(self, model: Any, precision: str) -> None:
        self.model = model
        self.anatomy = Anatomy(model)
        self.precision = precision
        self._modules = list(model.modules())
        self._kernels = faster_kernels(self._modules)
        self._embedding = self.anatomy.stacks[0].get_input_embeddings()
        takes_cache = "use_cache" in inspect.signature(self.anatomy.base.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        self._output_type: Any = None

    @property
    def device(self) -> torch.device:
        """Where inputs go. A model that is offloaded to disk moves them itself."""
        device = self._embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _prepared(self) -> AbstractContextManager[None]:
        modes = [(module, "training", False) for module in self._modules if module.training]
        # A forward that is already replaced belongs to a device map's hook.
        kernels = [
            (m, "forward", partial(kernel, m)) for m, kernel in self._kernels if "forward" not in vars(m)
        ]
        return patched([*modes, *kernels])

    @contextmanager
    def _within(self, setting: Setting) -> Iterator[None]:
        with self._prepared(), setting():
            yield

    @contextmanager
    def running(self, setting: Setting, recompute: bool) -> Iterator[None]:
        """The state in which layers run. With `recompute`, the backward pass runs each block again in it."""
        again = partial(self._within, setting)
        blocks = self.anatomy.blocks if recompute else []
        patches = [(block, "forward", partial(_recomputed, block.forward, again)) for block in blocks]
        lowered = self.precision == "bfloat16"
        with again(), patched(patches), torch.autocast(self.device.type, torch.bfloat16, enabled=lowered):
            yield

    def decode(self, **inputs: Any) -> Tensor:
        """The decoder's last hidden states, [rows, positions, hidden size]."""
        outputs = []

        def stop(module: Any, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _Decoded

        with self.anatomy.decoder.register_forward_hook(stop), suppress(_Decoded):
            self.model(**inputs, **self._options, return_dict=True)
        self._output_type = type(outputs[0])
        return outputs.pop()[0]

    def blank_encoding(self) -> BaseModelOutput:
        """An encoder's output for a call that will not look at it."""
        weight = self._embedding.weight
        config = self.anatomy.encoder.config
        return BaseModelOutput(torch.zeros(1, 1, config.hidden_size, dtype=weight.dtype, device=self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """[N, hidden size] to [N, vocabulary], in float32.

        The model's own forward runs, with a decoder that only hands these states over. That keeps
        whatever scale, cap or bias its family puts around the vocabulary head.
        """
        base = self.anatomy.base
        head = base.get_output_embeddings()
        output = self._output_type(last_hidden_state=hidden[None].to(_float_type(head)))
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        inputs: dict[str, Any] = {"input_ids": ids}
        if self.anatomy.encoder is not None:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": self.blank_encoding()}
        with self._prepared(), patched([(self.anatomy.decoder, "forward", lambda *_, **__: output)]):
            logits = base(**inputs, **self._options, return_dict=True).logits
        return logits.squeeze(0).to(hidden.device, torch.float32)


def _float_type(head: Any) -> torch.dtype:
    weight = getattr(head, "weight", None)
    return weight.dtype if isinstance(weight, Tensor) and weight.is_floating_point() else torch.float32


def _recomputed(forward: Callable[..., Any], again: Setting, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), again()),
    )
