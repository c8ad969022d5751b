"""A language model as a policy."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sayso.errors import UsageError
from sayso.model import memory
from sayso.model.adapters import require_trainable_adapter
from sayso.model.generation import Generator
from sayso.model.gradients import GradientStep, make_optimizer
from sayso.model.packing import batching
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network
from sayso.model.packing.patching import patched
from sayso.model.parallel import Parallel, calls_are_local
from sayso.model.samples import Adjust, Sample, Sampler, Sampling, Writer
from sayso.model.sampling import Seed, check_temperature, check_whole, context_seeds
from sayso.model.scoring import Request, score_batch, score_with_reuse
from sayso.model.tokenization import TokenRules, check_contexts
from sayso.model.types import Candidates, Encoded, Generation, Ids, LossFunction, Output, Text

T = TypeVar("T")


class LanguageModel:
    """Scores, samples and trains continuations of contexts. `load` builds one.

    With several ranks, all make the same call, compute a share each, and get the whole result. The whole
    batch is checked first, so that all ranks refuse bad input alike.
    """

    def __init__(
        self,
        network: Network,
        token_rules: TokenRules,
        hidden_size: int,
        token_budget: int,
        cache_mb: float | None,
        parallel: Parallel | None = None,
        heads_only: bool = False,
    ) -> None:
        self.parallel = parallel or Parallel()
        self.heads_only = heads_only  # the user froze the whole model on purpose
        self.network = network
        self.token_rules = token_rules
        self.hidden_size = hidden_size
        self.token_budget = token_budget
        self.cache_mb = cache_mb
        self.model = network.model
        self.heads = network.heads
        self.tokenizer = token_rules.tokenizer
        self.layout = network.layout.name
        self.precision = network.runner.precision
        self.window = token_rules.window
        self.end_tokens = token_rules.end_tokens
        self.is_encoder_decoder = not token_rules.causal
        self._cache: KVCache | None = None

    @property
    def device(self) -> torch.device:
        """Where heads and results are."""
        return self.parallel.device or self.network.runner.device

    def running(self, network: Network, parallel: Parallel) -> "LanguageModel":
        """A model with this one's tokenizer and settings, which runs `network` on `parallel`."""
        sizes = (self.hidden_size, self.token_budget, self.cache_mb)
        return LanguageModel(network, self.token_rules, *sizes, parallel, self.heads_only)

    def add_head(self, name: str, module: nn.Module) -> None:
        """Add a module that maps [N, hidden_size] to [N, ...]."""
        if name in self.heads:
            raise UsageError(f"There is a head named {name!r} already.")
        try:
            self.heads[name] = module
        except (KeyError, TypeError) as error:
            raise UsageError(f"Cannot add the head {name!r}: {error.args[0]}.") from error
        self.parallel.replicate(module.to(self.device))

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.network.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return self.network.parameters()

    def encode(
        self, context: Text, candidates: Sequence[Text] = (), *, add_eos: bool = False, room: int = 0
    ) -> tuple[list[int], list[list[int]]]:
        """The ids that the model is given, with at least `room` tokens left in its window."""
        ids, endings = self.token_rules.encode(context, candidates, add_eos=add_eos, room=room)
        return list(ids), [list(ending) for ending in endings]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of token ids, without special tokens."""
        return self.token_rules.decode(ids)

    @contextmanager
    def frozen(self) -> Iterator["LanguageModel"]:
        """Promise not to change the weights in this block, so that calls without gradients can be cached."""
        outer = self._cache
        self._cache = outer or self._new_cache()
        try:
            with self.parallel.frozen(prefixes=self.layout == "tree"):
                yield self
        finally:
            self._cache = outer

    def forget(self) -> None:
        """Drop what `frozen()` has cached, so that the next calls do not depend on the earlier ones."""
        if self._cache is not None:
            self._cache.clear()
            self.parallel.forget()

    def _new_cache(self) -> KVCache:
        size = memory.cache_bytes(self.device) if self.cache_mb is None else self.cache_mb * 2**20
        return KVCache(size, memory.available(self.device) / 4)

    def score(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        *,
        temperature: float = 1.0,
        add_eos: bool = False,
    ) -> list[Tensor]:
        """For each context, log P(candidate | context) of its candidates."""
        with torch.no_grad():
            return self.forward(
                contexts, candidates, temperature=temperature, add_eos=add_eos, heads=()
            ).scores

    def forward(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        *,
        temperature: float = 1.0,
        add_eos: bool = False,
        heads: Iterable[str] | None = None,
        token_heads: Iterable[str] = (),
        reduce: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        kl_to: "LanguageModel | None" = None,
    ) -> Output:
        """Scores, heads and reductions, with gradients unless they are switched off.

        Args:
            heads: those to run on each context's last hidden state; by default all but `token_heads`.
            token_heads: those to run wherever a candidate's token is predicted, and after its last.
            reduce: functions from [N, V] log-probabilities to [N, ...], applied for each token.
            kl_to: adds `reduced["kl"]`, the full KL divergence from this model to that one.
        """
        request = self._request(temperature, heads, token_heads, reduce, kl_to)
        batch = self.token_rules.encode_batch(contexts, candidates, add_eos)
        # A graph cannot be sent to another rank, so a call with gradients is never divided.
        if torch.is_grad_enabled() or not batch or not self._divides():
            bounded = calls_are_local()
            with self.parallel.session():
                return self._score(batch, request, bounded)
        places = self._divided(batch, lambda share: self._score([batch[index] for index in share], request))
        whole = Output.join([output.select(row) for output, row in places])
        if self.device.type == "cpu":
            return whole
        return Output(**tree_map_only(Tensor, lambda tensor: tensor.to(self.device), vars(whole)))

    def _score(self, batch: Sequence[Encoded], request: Request, bounded: bool = False) -> Output:
        def attempt() -> Output:
            if self._cache is None or not self._cache.budget or torch.is_grad_enabled():
                return score_batch(self.network, batch, request, self.token_budget, bounded=bounded)
            return score_with_reuse(self.network, batch, request, self.token_budget, self._cache)

        return memory.retry(self, attempt, self._cache)

    def _divides(self) -> bool:
        return self.parallel.size > 1 and not calls_are_local()

    def _divided(
        self, batch: Sequence[Encoded], compute: Callable[[list[int]], T], each: int = 0
    ) -> list[tuple[T, int]]:
        """Let each rank compute its share. For each item, return its rank's result and its row there."""
        shares = self.parallel.split(batch, self.token_cost, each, cached=True)
        with self.parallel.session():
            own = compute(shares[self.parallel.rank])
        results = zip(self.parallel.gather(own), shares, strict=True)
        places = {index: (result, row) for result, share in results for row, index in enumerate(share)}
        return [places[index] for index in range(len(batch))]

    def _request(
        self,
        temperature: float = 1.0,
        heads: Iterable[str] | None = None,
        token_heads: Iterable[str] = (),
        reduce: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        kl_to: "LanguageModel | None" = None,
    ) -> Request:
        check_temperature(temperature)
        on_tokens = _names(token_heads)
        on_contexts = tuple(n for n in _names(self.heads if heads is None else heads) if n not in on_tokens)
        for name in on_tokens + on_contexts:
            if name not in self.heads:
                raise UsageError(f"There is no head named {name!r}. The heads are {list(self.heads)}.")
        if kl_to is not None:
            if not isinstance(kl_to, LanguageModel) or _token_space(kl_to) != _token_space(self):
                raise UsageError("kl_to needs a loaded policy of the same kind, with the same vocabulary.")
            if "kl" in (reduce or {}):
                raise UsageError("kl_to fills reduced['kl'], so reduce needs another name.")
        return Request(temperature, on_contexts, on_tokens, reduce or {}, kl_to.network if kl_to else None)

    def generate(
        self,
        contexts: Sequence[Text],
        max_new_tokens: int = 32,
        n: int = 1,
        temperature: float = 1.0,
        seed: Seed = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] | None = (),
        adjust: Adjust | None = None,
        *,
        end_tokens: Sequence[int] | None = None,
        min_new_tokens: int = 0,
        heads: Iterable[str] = (),
        repetition_penalty: float = 1.0,
        sampler: Sampler | None = None,
    ) -> list[list[Generation]]:
        """`n` samples for each context, from the whole distribution unless told otherwise.

        Args:
            seed: one for the call, or one for each context.
            adjust: maps logits [N, V] and hidden states [N, H] to the logits to sample from.
            end_tokens: in place of those that the model declares; empty for none.
            min_new_tokens: no end token can be drawn before a sample has this many tokens.
            heads: those to run wherever a token is predicted.
            repetition_penalty: transformers' rule, applied before `adjust`.
            sampler: draws in the model's place, as a server does. It gives one sample, and no heads.
        """
        ends = self.end_tokens if end_tokens is None else self.token_rules.checked(end_tokens)
        strings = _names(stop or ())
        sampling = Sampling(
            max_new_tokens,
            min_new_tokens,
            temperature,
            top_k,
            top_p,
            strings,
            ends,
            adjust,
            self._request(heads=heads).heads,
            repetition_penalty,
        )
        check_whole(n=n)
        if n < 1:
            raise UsageError(f"n must be at least 1, not {n}.")
        if strings and self.tokenizer is None:
            raise UsageError("Stop strings need a tokenizer. Pass tokenizer= to load.")
        prompts = self._prompts(contexts, max_new_tokens)
        seeds = context_seeds(prompts, seed)
        network = self.network if sampler else self.parallel.for_sampling(self.network)
        writer = Writer(network, self.token_rules, sampling, self._cache or self._new_cache())
        sharded = self.parallel.sharded and network is self.network

        def write(share: Sequence[int]) -> list[list[Generation]]:
            samples = [
                Sample(
                    prompts[i],
                    self.token_rules.trailing_spaces(contexts[i]),
                    np.random.default_rng([seeds[i], number]),
                )
                for i in share
                for number in range(n)
            ]
            if sampler is None:
                generator = Generator(writer, self.token_budget, self._cache is not None, sharded)
                written = generator.write(samples)
            else:
                drawn = sampler([prompts[i] for i in share], [seeds[i] for i in share], sampling)
                written = [writer.adopt(*pair) for pair in zip(samples, drawn, strict=True)]
            return [written[start : start + n] for start in range(0, len(written), n)]

        with torch.no_grad():
            if not self._divides():
                with self.parallel.session():
                    return write(range(len(prompts)))
            if seed is None:  # each rank has drawn its own
                seeds = self.parallel.gather(seeds)[0]
            places = self._divided([(prompt, ()) for prompt in prompts], write, max(n * max_new_tokens, 1))
        return [samples[row] for samples, row in places]

    def _prompts(self, contexts: Sequence[Text], max_new_tokens: int) -> list[Ids]:
        """Encode contexts for sampling. Truncation leaves up to half the window for the new tokens."""
        check_contexts(contexts)
        room = min(max_new_tokens, self.window // 2) if self.window and self.token_rules.truncate else 1
        return [self.token_rules.encode(context, room=room)[0] for context in contexts]

    def seeds(self, contexts: Sequence[Text], seed: Seed, max_new_tokens: int = 32) -> list[int]:
        """The seed that `generate` gives each context, for a caller that splits a call into several."""
        return context_seeds(self._prompts(contexts, max_new_tokens), seed)

    def token_cost(self, batch: Sequence[Encoded]) -> int:
        """About how many tokens the model computes for pairs of context ids and candidates' ids."""
        return batching.token_cost(batch, self.layout)

    def split(
        self,
        batch: Sequence[Encoded],
        together: Sequence[Hashable] | None = None,
        token_budget: int | None = None,
    ) -> list[list[int]]:
        """This rank's microbatches, as sorted positions in a batch of context ids and candidates' ids.

        Items with the same label in `together` are never split over microbatches or ranks.
        """
        batch = [(tuple(context), tuple(map(tuple, candidates))) for context, candidates in batch]
        budget, rank = token_budget or self.token_budget, self.parallel.rank
        labelled: dict[Hashable, list[int]] = {}
        labels = range(len(batch)) if together is None else together
        for index, label in zip(range(len(batch)), labels, strict=True):
            labelled.setdefault(label, []).append(index)
        members = list(labelled.values())
        groups = [tuple(sorted(batch[index] for index in indices)) for indices in members]
        share = self.parallel.split(groups, lambda some: self.token_cost(list(chain(*some))))[rank]
        if len(groups) == len(batch):
            parts = batching.cut([batch[index] for index in share], self.layout, budget)
        else:
            parts = batching.cut_groups([groups[index] for index in share], self.layout, budget)
        return [sorted(index for row in part for index in members[share[row]]) for part in parts]

    def gradient_step(
        self, optimizer: torch.optim.Optimizer | None, max_grad_norm: float | None = None
    ) -> GradientStep:
        """One optimiser step, as a `with` block. Inside it, `forward` computes on this rank alone."""
        if optimizer and self._cache is not None:
            raise UsageError("The weights cannot be updated inside frozen().")
        if optimizer and not self.heads_only:
            require_trainable_adapter(self.model)
        return GradientStep(
            optimizer, max_grad_norm, self.parallel, self.network, partial(memory.retry, self)
        )

    def update(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        optimizer: torch.optim.Optimizer | None,
        *,
        max_grad_norm: float | None = None,
        token_budget: int | None = None,
        add_eos: bool = False,
        **forward_options: Any,
    ) -> dict[str, float]:
        """Take one optimiser step on the batch's mean loss, computed a microbatch at a time.

        `loss(out, indices)` gets a microbatch's output and its contexts' positions in the batch.
        The result holds the means of "loss" and of each statistic, "grad_norm" and "skipped".
        """
        if token_budget is not None and token_budget < 1:
            raise UsageError(f"token_budget must be at least 1, not {token_budget}.")
        request = self._request(**forward_options)
        batch = self.token_rules.encode_batch(contexts, candidates, add_eos)

        def loss_of(indices: list[int]) -> Any:
            part = [batch[index] for index in indices]
            return loss(score_batch(self.network, part, request, self.token_budget, bounded=True), indices)

        own_budget = patched([(self, "token_budget", token_budget)] if token_budget else [])
        with own_budget, self.gradient_step(optimizer, max_grad_norm) as step:
            step.accumulate(partial(self.split, batch), loss_of)
        return step.stats

    def backward(
        self, contexts: Sequence[Text], candidates: Candidates, loss: LossFunction, **options: Any
    ) -> dict[str, float]:
        """Add the gradient that `update` would step on to the parameters, and return the means."""
        return self.update(contexts, candidates, loss, None, **options)

    def optimizer(
        self, kind: Callable[..., Any] = torch.optim.Adam, **settings: Any
    ) -> torch.optim.Optimizer:
        """An optimiser over the trainable parameters, with its fused kernel where it has one."""
        if not self.heads_only:
            require_trainable_adapter(self.model)
        return make_optimizer(self.parameters(), kind, **settings)

    def reference(self) -> "LanguageModel":
        """A frozen copy of the model as it is now, without heads. It shares the weights that are frozen."""
        return self.running(*self.parallel.reference(self.network))


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _token_space(lm: LanguageModel) -> tuple[bool, int]:
    return lm.is_encoder_decoder, lm.token_rules.vocabulary_size
