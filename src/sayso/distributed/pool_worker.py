"""The workers' side of a pool: it holds the models and optimisers, and runs the pool's requests."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from sayso.distributed.failure import Failure, LostWorker, broke_exchange
from sayso.distributed.group import Group, join
from sayso.distributed.parallel import load_parallel
from sayso.distributed.pickling import pack, pack_result
from sayso.distributed.tensors import copy_into, full_tensor, local_part
from sayso.errors import UsageError
from sayso.model import LanguageModel, Loss, Output, gradients
from sayso.model.types import LossFunction

FACTS = ("tokenizer", "layout", "precision", "hidden_size", "window", "end_tokens", "is_encoder_decoder")


@dataclass(frozen=True)
class Held:
    """A handle to an object that lives in the workers."""

    number: int


class Server:
    def __init__(self, group: Group, resources: ExitStack) -> None:
        self.group = group
        self._resources = resources  # keeps the process group open for the life of the process
        self._objects: dict[Held, Any] = {}
        self._frozen: dict[Held, list[Any]] = {}

    def load(
        self, held: Held, model: Any, seed: int, /, device: Any = "auto", **options: Any
    ) -> dict[str, Any]:
        torch.manual_seed(seed)
        lm, _ = load_parallel(self.group, model, device=self.group.devices(device), **options)
        self._objects[held] = lm
        return {name: getattr(lm, name) for name in FACTS}

    def call(self, held: Held, method: str, /, *args: Any, **options: Any) -> Any:
        with torch.no_grad():
            return getattr(self._objects[held], method)(*args, **self._resolved(options))

    def keep(self, result: Held, held: Held, method: str, /, *args: Any, **options: Any) -> None:
        self._objects[result] = self.call(held, method, *args, **options)

    def drop(self, held: Held) -> None:
        self._objects.pop(held, None)

    def freeze(self, held: Held) -> None:
        self._frozen.setdefault(held, []).append(block := self._objects[held].frozen())
        block.__enter__()

    def thaw(self, held: Held) -> None:
        self._frozen[held].pop().__exit__(None, None, None)

    def adjust(self, held: Held, settings: dict[str, Any]) -> None:
        for group in self._objects[held].param_groups:
            if unknown := settings.keys() - (group.keys() - {"params"}):
                raise UsageError(f"The optimiser has no setting {min(unknown)!r}.")
            group.update(settings)

    def update(
        self, held: Held, contexts: Any, candidates: Any, loss: LossFunction, stepper: Held, **options: Any
    ) -> dict[str, float]:
        """Update the model. If the loss raises on any worker, no worker steps, and the pool stays usable."""
        failures: list[Failure] = []

        def guarded(out: Output, indices: list[int]) -> Loss:
            try:
                # As a pool's results are on the CPU, so are the tensors that a loss makes of them.
                on_cpu = Output(**tree_map_only(torch.Tensor, torch.Tensor.cpu, vars(out)))
                return gradients.as_loss(loss(on_cpu, indices))
            except Exception as error:
                if isinstance(error, LostWorker) or broke_exchange(error):
                    raise
                failures.append(Failure.of(error, f"Worker {self.group.rank}"))
                return Loss(torch.zeros(()), 0)

        def check(*_: Any) -> None:
            if found := [failure for own in self.group.gather(failures[:1]) for failure in own]:
                raise Refusal(found[0])

        optimizer = self._objects[stepper]
        with optimizer.register_step_pre_hook(check):
            stats = self._objects[held].update(
                contexts, candidates, guarded, optimizer, **self._resolved(options)
            )
        if stats["skipped"]:
            check()
        return stats

    def state_dict(self, held: Held) -> dict[str, torch.Tensor]:
        whole = ((name, full_tensor(weight)) for name, weight in self._objects[held].named_parameters())
        return {name: weight for name, weight in whole if self.group.is_main}

    def load_state_dict(self, held: Held, weights: dict[str, torch.Tensor]) -> None:
        own = dict(self._objects[held].named_parameters())
        if self._frozen.get(held):
            raise UsageError("The weights cannot be changed inside frozen().")
        for name, weight in weights.items():
            if name not in own or own[name].shape != weight.shape:
                raise UsageError(f"The model has no weight {name!r} of shape {list(weight.shape)}.")
        others = (lm for key, lm in self._objects.items() if key != held and isinstance(lm, LanguageModel))
        shared = {local_part(weight).data_ptr() for lm in others for weight in lm.parameters()} - {0}
        here = {name for name in weights if local_part(own[name]).data_ptr() in shared}
        anywhere = set().union(*self.group.gather(here))  # a worker's shard may be empty
        for name in filter(anywhere.__contains__, weights):
            if not torch.equal(full_tensor(own[name]).cpu(), weights[name].to("cpu", own[name].dtype)):
                raise UsageError(
                    f"A reference shares the frozen weight {name!r}. Load weights before making it."
                )
        for name, weight in weights.items():
            copy_into(own[name], weight)

    def copy_of_model(self, held: Held) -> bytes:
        from sayso.distributed.fsdp import fill, meta_copy

        lm: LanguageModel = self._objects[held]
        weights = self.state_dict(held)
        if not self.group.is_main:
            return b""
        if getattr(lm.model, "is_quantized", False):
            return pack(lm.model)
        model = meta_copy(getattr(lm.parallel, "meta_model", lm.model))
        fill(model, {name.removeprefix("model."): weight.cpu() for name, weight in weights.items()})
        return pack(model.cpu())

    def _resolved(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: self._objects[x] if isinstance(x, Held) else x for name, x in options.items()}


class Refusal(Exception):
    """A failure that all workers raise together, so that none is left waiting."""


@functools.cache
def _server(timeout: float) -> Server:
    resources = ExitStack()
    return Server(resources.enter_context(join(timeout)), resources)


def serve(timeout: float, request: str, args: tuple[Any, ...], options: dict[str, Any]) -> bytes | None:
    """Run one request of the pool. Worker 0 returns the result for all."""
    server = _server(timeout)
    method: Callable[..., Any] = getattr(server, request)
    try:
        with server.group.exchange():
            result = method(*args, **options)
    except Refusal as refusal:
        result = refusal.args[0]
    return pack_result(result) if server.group.is_main else None
