"""A policy whose workers all bring the same batch, do a share each, and all get the whole result."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sayso.distributed.balance import CacheAffinity, divide
from sayso.distributed.pickling import pack_result
from sayso.distributed.replica import Replica
from sayso.model import Generation, LanguageModel, Output
from sayso.model.sampling import Seed
from sayso.model.types import Candidates, Encoded, LossFunction, Text

# Set while a worker is at its own share. A loss that calls a model then asks for its own rows alone.
_APART = ContextVar("apart", default=False)


class Dividing(Replica):
    """Each call checks the whole batch first, so that bad input is refused by all workers alike."""

    _homes: CacheAffinity | None = None

    @contextmanager
    def frozen(self) -> Iterator[LanguageModel]:
        outer = self._homes
        self._homes = outer or CacheAffinity(continues=self.layout == "tree")
        try:
            with super().frozen():
                yield self
        finally:
            self._homes = outer

    def forward(
        self, contexts: Sequence[Text], candidates: Candidates, *, add_eos: bool = False, **options: Any
    ) -> Output:
        """With gradients nothing is divided, since a graph cannot be sent. `backward` divides."""
        if torch.is_grad_enabled() or _APART.get() or not len(contexts):
            return super().forward(contexts, candidates, add_eos=add_eos, **options)
        batch = self.token_rules.encode_batch(contexts, candidates, add_eos)
        shares = self._divide(batch)
        with _apart():
            own = super().forward(*_columns(batch, shares[self.group.rank]), **options)
        outputs = self._gather(own)
        whole = Output.join([outputs[worker].select(row) for worker, row in _in_order(shares)])
        if self.device.type == "cpu":
            return whole
        return Output(**tree_map_only(Tensor, lambda tensor: tensor.to(self.device), vars(whole)))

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
        if _APART.get():
            return super().generate(contexts, max_new_tokens, n, temperature, seed, *args, **options)
        seeds = self.seeds(contexts, seed, max_new_tokens)
        if seed is None:  # drawn from each worker's own generator
            seeds = self.group.broadcast(seeds)
        prompts = [(prompt, ()) for prompt in self._prompts(contexts, max_new_tokens)]
        shares = self._divide(prompts, each=max(n * max_new_tokens, 1))
        share = shares[self.group.rank]
        own_contexts, own_seeds = [contexts[i] for i in share], [seeds[i] for i in share]
        with _apart():
            own = super().generate(own_contexts, max_new_tokens, n, temperature, own_seeds, *args, **options)
        samples = self._gather(own)
        return [samples[worker][row] for worker, row in _in_order(shares)]

    def _backward(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        *args: Any,
        add_eos: bool = False,
        **options: Any,
    ) -> dict[str, float]:
        batch = self.token_rules.encode_batch(contexts, candidates, add_eos)
        share = divide(batch, self.group.size, self.token_cost)[self.group.rank]

        def loss_of_share(out: Output, rows: list[int]) -> Any:
            return loss(out, [share[row] for row in rows])

        with _apart():
            return super()._backward(*_columns(batch, share), loss_of_share, *args, **options)

    def _divide(self, batch: Sequence[Encoded], each: int = 0) -> list[list[int]]:
        return divide(batch, self.group.size, self.token_cost, each, self._homes)

    def _gather(self, result: Any) -> list[Any]:
        return [pickle.loads(packed) for packed in self.group.gather(pack_result(result))]


@contextmanager
def _apart() -> Iterator[None]:
    token = _APART.set(True)
    try:
        yield
    finally:
        _APART.reset(token)


def _columns(batch: Sequence[Encoded], share: Sequence[int]) -> tuple[list[Any], list[Any]]:
    return [batch[index][0] for index in share], [batch[index][1] for index in share]


def _in_order(shares: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """For each position in the batch, its worker and its row in that worker's result."""
    places = {index: (worker, row) for worker, share in enumerate(shares) for row, index in enumerate(share)}
    return [places[index] for index in range(len(places))]
