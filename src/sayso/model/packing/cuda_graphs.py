"""Replaying decoding steps as CUDA graphs, which spares the host a call for each of a step's kernels."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sayso.model.packing.gpu_kernels import are_close, first_line
from sayso.model.packing.packed import Packed

log = logging.getLogger("sayso")
Step = Callable[[Tensor], Tensor]
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_FAILED: set[type] = set()  # by family, so that a copy of a model does not try and warn again


def _family(layout: Packed) -> type:
    return type(layout.runner.model_parts.base)


def can_replay(layout: Packed) -> bool:
    """Whether the whole model is on one GPU, and no graph of its family has failed."""
    devices = {parameter.device for parameter in layout.runner.model.parameters()}
    return [device.type for device in devices] == ["cuda"] and _family(layout) not in _FAILED


class StepGraphs:
    """A graph for each shape that comes twice. The first is compared with a plain step on new inputs."""

    def __init__(self, layout: Packed) -> None:
        self._family = _family(layout)
        self._recorder = Recorder()
        self._replays: dict[Hashable, Step | None] = {}
        self._checked = False

    def clear(self) -> None:
        self._replays.clear()
        self._recorder = Recorder()  # a pool of memory ends with its last graph

    def step(self, shape: Hashable, run: Step, inputs: Tensor, states: Sequence[Tensor]) -> Tensor:
        """`run(inputs)`. Running it twice must do no harm, except to `states`."""
        if self._family in _FAILED or shape not in self._replays:
            self._replays[shape] = None
            return run(inputs)  # libraries set themselves up in a first call, which a graph cannot hold
        if (replay := self._replays[shape]) is None:
            try:
                replay = self._replays[shape] = self._recorder.record(run, inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._give_up(f"a step cannot be recorded ({first_line(error)})")
            if replay is None or not self._checked:
                return run(inputs)
        if self._checked:
            return replay(inputs)
        before = [state.clone() for state in states]
        replayed = replay(inputs)
        for state, old in zip(states, before, strict=True):
            state.copy_(old)
        plain = run(inputs)
        self._checked = are_close(replayed, plain)
        if not self._checked:
            self._give_up("a replayed step gave other numbers")
        return plain

    def _give_up(self, reason: str) -> None:
        log.warning("Sampling runs without CUDA graphs, which is slower: %s.", reason)
        _FAILED.add(self._family)
        self.clear()


class Recorder:
    """Records graphs that share their working memory, since only one runs at a time."""

    @cached_property
    def _pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def record(self, run: Step, example: Tensor) -> Step:
        """A function that does what `run` does, on inputs shaped like `example`. Nothing is computed yet."""
        graph, inputs = torch.cuda.CUDAGraph(), example.clone()
        with torch.cuda.device(example.device), torch.cuda.stream(_side_stream(example.device)):
            torch.cuda.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                with NoTransfers():
                    output = run(inputs)
            finally:
                graph.capture_end()

        def replay(given: Tensor) -> Tensor:
            inputs.copy_(given)
            graph.replay()
            return output.clone()

        return replay


@cache
def _side_stream(device: torch.device) -> Any:
    """The stream to record on. There is one, since cuBLAS keeps a workspace for each, made here."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, device=device)
        torch.nn.functional.linear(square @ square, square, square[0])
    return stream


class NoTransfers(TorchDispatchMode):
    """Refuses the operations that a graph cannot hold: those that read a tensor's values or move them.

    If CUDA refused one, the recording could not be ended cleanly. Unlike torch's sync debug mode, this
    leaves other threads alone.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, kwargs = torch.ops.aten, kwargs or {}
        if func.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten._to_copy.default:
            waits = kwargs.get("device", args[0].device).type != args[0].device.type
        else:
            waits = bool(_WAITING_TAGS.intersection(func.tags)) and kwargs.get("output_size") is None
        if waits:
            raise NotImplementedError(f"it waits for the GPU in {func}")
        return func(*args, **kwargs)
