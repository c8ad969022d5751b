"""`sayso.pool`: a language model that worker processes serve, for users who write their own loop."""

import inspect
import itertools
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from sayso.distributed.failure import Failure
from sayso.distributed.group import TIMEOUT
from sayso.distributed.launch import WorkerGroup
from sayso.distributed.pickling import pack
from sayso.distributed.pool_worker import Held, serve
from sayso.errors import SaysoError, UsageError
from sayso.model import Generation, Output, check_source, load
from sayso.model.hub import at_revision
from sayso.model.sampling import Seed
from sayso.model.types import Candidates, LossFunction, Text


def pool(
    model: Any,
    workers: int = 2,
    *,
    shard: bool = False,
    offload: bool = False,
    timeout: float = TIMEOUT,
    **load_arguments: Any,
) -> "Pool":
    """Load a model in `workers` new processes. A model that is given as an object is copied to them.

    `timeout` is the longest that one worker waits for another during a call, in seconds.
    """
    if unknown := load_arguments.keys() - inspect.signature(load).parameters.keys():
        raise UsageError(f"pool takes load's arguments, and {min(unknown)!r} is not one of them.")
    if not timeout > 0:
        raise UsageError(f"timeout must be above 0 seconds, not {timeout}.")
    if not isinstance(workers, int):
        raise UsageError("pool's second argument is the number of workers. Pass a tokenizer by its keyword.")
    if isinstance(model, str | os.PathLike):
        if os.path.isfile(os.path.join(model, "episodes.jsonl")):
            raise UsageError(f"{model} is a run folder. Export it with `sayso export`, and pool the export.")
        name = at_revision(model, load_arguments.get("revision"))
        check_source(name, trust_remote_code=load_arguments.get("trust_remote_code", False))
    client = Client(workers, timeout)
    held = client.new_handle()
    try:
        facts = client.ask("load", held, model, _draw_seed(), shard=shard, offload=offload, **load_arguments)
    except BaseException:
        client.close()
        raise
    return Pool(client, held, facts)


class Client:
    """Sends requests to the workers. They stop when it is closed or garbage-collected, or Python exits."""

    def __init__(self, workers: int, timeout: float) -> None:
        self._workers = WorkerGroup(workers)
        self.close = weakref.finalize(self, self._workers.stop)
        self._timeout = timeout
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._to_drop: list[Held] = []

    def new_handle(self) -> Held:
        """A handle under which the workers can keep an object."""
        return Held(next(self._numbers))

    def ask(self, request: str, /, *args: Any, **options: Any) -> Any:
        """Call a method of the server in every worker, and return worker 0's result."""
        job = pack(partial(serve, self._timeout, request, args, options))
        with self._lock:
            while self._to_drop:
                self._run(pack(partial(serve, self._timeout, "drop", (self._to_drop.pop(),), {})))
            return self._run(job)

    def drop_with(self, owner: object, held: Held) -> None:
        """Make the workers free `held` at the first request after `owner` is garbage-collected."""
        weakref.finalize(owner, self._to_drop.append, held)

    def _run(self, job: bytes) -> Any:
        if not self.close.alive:
            raise UsageError("This pool is closed.")
        try:
            result = pickle.loads(self._workers.call(job, path=sys.path, last=False)[0])
        except SaysoError:
            if not self._workers.all_raised():
                self.close()
            raise
        if isinstance(result, Failure):
            raise result.error()
        return result


class PoolOptimizer:
    """A handle to an optimiser in the workers, where the weights are."""

    def __init__(self, client: Client, held: Held) -> None:
        self._client, self._held = client, held

    def set(self, **settings: Any) -> None:
        """Change settings such as `lr`."""
        self._client.ask("adjust", self._held, settings)


class Pool:
    """Has the methods of `LanguageModel`, and runs them in the workers. Results arrive on the CPU."""

    def __init__(self, client: Client, held: Held, facts: Mapping[str, Any]) -> None:
        self._client, self._held, self._facts = client, held, facts
        self.tokenizer = facts["tokenizer"]
        self.layout: str = facts["layout"]
        self.precision: str = facts["precision"]
        self.hidden_size: int = facts["hidden_size"]
        self.window: int | None = facts["window"]
        self.end_tokens: tuple[int, ...] = facts["end_tokens"]
        self.is_encoder_decoder: bool = facts["is_encoder_decoder"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    @property
    def model(self) -> Any:
        """A copy of the transformers (or PEFT) model as it is now, whole and on the CPU."""
        return pickle.loads(self._client.ask("copy_of_model", self._held))

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters, named "model...." and "heads....", whole and on the CPU."""
        return self._client.ask("state_dict", self._held)

    def load_state_dict(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the named parameters, and leave the others as they are."""
        self._client.ask("load_state_dict", self._held, dict(weights))

    def add_head(self, name: str, module: nn.Module) -> None:
        self._call("add_head", name, module)

    def encode(self, *args: Any, **options: Any) -> tuple[list[int], list[list[int]]]:
        return self._call("encode", *args, **options)

    def decode(self, ids: Sequence[int]) -> str:
        return self._call("decode", ids)

    @contextmanager
    def frozen(self) -> Iterator[Self]:
        self._client.ask("freeze", self._held)
        try:
            yield self
        finally:
            if self._client.close.alive:
                self._client.ask("thaw", self._held)

    def score(self, contexts: Sequence[Text], candidates: Candidates, **options: Any) -> list[Tensor]:
        return self._call("score", contexts, candidates, **options)

    def forward(self, contexts: Sequence[Text], candidates: Candidates, **options: Any) -> Output:
        if torch.is_grad_enabled():
            raise UsageError(
                "A pool cannot return gradients, since its graph is in other processes. "
                "Call forward under torch.no_grad(), or give the loss to update."
            )
        return self._call("forward", contexts, candidates, **self._sendable(options))

    def generate(
        self,
        contexts: Sequence[Text],
        max_new_tokens: int = 32,
        n: int = 1,
        temperature: float = 1.0,
        seed: Seed = None,
        *args: Any,
        **options: Any,
    ) -> list[list[Generation]]:
        seed = _draw_seed() if seed is None else seed
        return self._call("generate", contexts, max_new_tokens, n, temperature, seed, *args, **options)

    def optimizer(self, kind: Callable[..., Any] = torch.optim.Adam, **settings: Any) -> PoolOptimizer:
        optimizer = PoolOptimizer(self._client, self._keep("optimizer", kind, **settings))
        self._client.drop_with(optimizer, optimizer._held)
        return optimizer

    def update(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        optimizer: PoolOptimizer,
        **options: Any,
    ) -> dict[str, float]:
        """Take one optimiser step. `loss` runs in the workers, on a copy of whatever it refers to."""
        if not isinstance(optimizer, PoolOptimizer) or optimizer._client is not self._client:
            raise UsageError(
                "A pool's weights are in its workers, so it needs an optimiser from its own optimizer()."
            )
        batch = (contexts, candidates, loss, optimizer._held)
        return self._client.ask("update", self._held, *batch, **self._sendable(options))

    def reference(self) -> "Pool":
        """A frozen copy of the model as it is now. The same workers serve it."""
        reference = Pool(self._client, self._keep("reference"), self._facts)
        self._client.drop_with(reference, reference._held)
        return reference

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        return self._client.ask("call", self._held, method, *args, **options)

    def _keep(self, method: str, /, *args: Any, **options: Any) -> Held:
        held = self._client.new_handle()
        self._client.ask("keep", held, self._held, method, *args, **options)
        return held

    def _sendable(self, options: dict[str, Any]) -> dict[str, Any]:
        if (other := options.get("kl_to")) is None:
            return options
        if not isinstance(other, Pool) or other._client is not self._client:
            raise UsageError("In a pool, kl_to must come from the same pool's reference().")
        return {**options, "kl_to": other._held}


def _draw_seed() -> int:
    """Draw a seed from the caller's generator, so that torch.manual_seed also makes a pool repeatable."""
    return int(torch.randint(2**62, ()))
