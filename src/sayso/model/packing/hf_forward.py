"""Calling a transformers model in two steps: its layers on all tokens, then its vocabulary head on a few.

Changes to the model last for one pass, so that it is a plain transformers model in between.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sayso.model.packing.kernels import faster_kernels, vocabulary_head
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.model_parts import ModelParts
from sayso.model.packing.patching import Patch, patched

Setting = Callable[[], AbstractContextManager[Any]]
# Each GPU's backward pass has a thread of its own, and two passes' patches must not overlap.
_RECOMPUTING = threading.RLock()


class _Decoded(BaseException):
    """Raised to leave the model's forward once the decoder has run."""


class Runner:
    """Runs a model without dropout, in the chosen precision."""

    def __init__(self, model: Any, precision: str) -> None:
        self.model = model
        self.model_parts = ModelParts(model)
        self.precision = precision
        self._kernels = faster_kernels(model.modules())
        self._in_blocks = {module for block in self.model_parts.blocks for module in block.modules()}
        self._outer_modules = [module for module in model.modules() if module not in self._in_blocks]
        self._outer_kernels = [pair for pair in self._kernels if pair[0] not in self._in_blocks]
        self._output_type: Any = None
        self._blank: Any = None

    @property
    def device(self) -> torch.device:
        """Where inputs go. A model that is offloaded to disk moves them itself."""
        device = self.model_parts.embedding.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def _lowers_head(self) -> bool:
        return self.precision == "bfloat16" and self.device.type == "cuda"

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @contextmanager
    def _within(self, setting: Setting, cache: KVCache | None) -> Iterator[None]:
        with patched(_eval_patches(_modules_of(self.model), self._kernels, cache)), _WITHOUT_CUDNN, setting():
            yield

    @contextmanager
    def running(self, setting: Setting, recompute: bool, cache: KVCache | None) -> Iterator[None]:
        """Prepare the model for a pass. With `recompute`, the backward pass runs each block again."""
        again = partial(self._within, setting, cache)
        blocks = self.model_parts.blocks if recompute else []
        patches = [(block, "forward", partial(_recomputed, block.forward, again)) for block in blocks]
        lowered = torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")
        encoder = self.model_parts.encoder
        watch = nullcontext() if encoder is None else encoder.register_forward_hook(self._note_encoding)
        with watch, again(), patched(patches), lowered:
            yield

    def _note_encoding(self, module: Any, args: Any, output: Any) -> None:
        self._blank = type(output)(last_hidden_state=torch.zeros_like(output[0][:1, :1]))

    def blank_encoding(self) -> Any:
        """An output like the encoder's, for a call that will not look at it."""
        return self._blank

    def decode(self, **inputs: Any) -> Any:
        """The decoder's output, which starts with the last hidden states, [rows, positions, hidden size]."""
        outputs = []

        def stop(module: Any, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _Decoded

        with self.model_parts.decoder.register_forward_hook(stop), suppress(_Decoded):
            self.model(**{"use_cache": False, **inputs}, return_dict=True)
        self._output_type = type(outputs[0])
        return outputs.pop()

    def logits(self, hidden: Tensor, cache: KVCache | None = None) -> Tensor:
        """[N, hidden size] to [N, vocabulary], in float32.

        The model's own forward runs, with a decoder that only hands these states over. That keeps
        whatever scale, cap or bias its family puts around the vocabulary head.
        """
        base = self.model_parts.base
        head = base.get_output_embeddings()
        output = self._output_type(last_hidden_state=hidden[None].to(_float_type(head)))
        ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
        inputs: dict[str, Any] = {"input_ids": ids}
        if self.model_parts.encoder is not None:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": self._blank}
        kernels, head = self._outer_kernels, getattr(head, "base_layer", head)
        if self._lowers_head and type(head) is nn.Linear:
            kernels = [*kernels, (head, vocabulary_head)]
        patches = _eval_patches(self._outer_modules, kernels, cache)
        patches.append((self.model_parts.decoder, "forward", lambda *_, **__: output))
        with patched(patches), torch.autocast(self.device.type, enabled=False):
            logits = base(**inputs, use_cache=False, return_dict=True).logits
        return logits.squeeze(0).to(hidden.device, torch.float32)


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """Like `modules()`, which builds every module's name and would take a twentieth of a decoding step."""
    found = [model]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def _eval_patches(modules: Any, kernels: list[tuple[Any, Any]], cache: KVCache | None) -> list[Patch]:
    """Patches that switch dropout off and the faster kernels on. Unlike eval(), they are undone exactly."""
    patches: list[Patch] = [(module, "training", False) for module in modules if module.training]
    # A forward that is already replaced belongs to a device map's hook.
    free = ((module, kernel) for module, kernel in kernels if "forward" not in vars(module))
    return patches + [(module, "forward", partial(kernel, module, cache)) for module, kernel in free]


class _WithoutCudnn:
    """Keeps attention off cuDNN, which builds a plan for each new shape. Tiles hardly repeat theirs.

    torch's switch is for the whole process, so it stays off until the last thread's pass has ended.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: list[bool] = []  # the switch as each running pass found it

    def __enter__(self) -> None:
        with self._lock:
            self._found.append(torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            torch.backends.cuda.enable_cudnn_sdp(self._found.pop())


_WITHOUT_CUDNN = _WithoutCudnn()


def _float_type(head: Any) -> torch.dtype:
    weight = getattr(head, "weight", None)
    return weight.dtype if isinstance(weight, Tensor) and weight.is_floating_point() else torch.float32


def _recomputed(forward: Callable[..., Any], again: Setting, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _Reusable(again)),
    )


class _Reusable:
    """Enters a fresh context each time, since a graph that is retained can be recomputed more than once."""

    def __init__(self, make: Setting) -> None:
        self._make = make

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(_RECOMPUTING)
            stack.enter_context(self._make())
            self._entered = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)
