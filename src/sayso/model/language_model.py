"""A language model as a policy."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sayso.errors import UsageError
from sayso.model import gradients
from sayso.model.adapters import frozen_copy
from sayso.model.generation import Adjust, Generator, Sample, Sampling
from sayso.model.packing import batching
from sayso.model.packing.kv_cache import KVCache
from sayso.model.packing.network import Network
from sayso.model.sampling import Seed, check_temperature, check_whole, context_seeds
from sayso.model.scoring import Request, score_batch, score_with_reuse
from sayso.model.tokenization import TokenRules, check_contexts
from sayso.model.types import Candidates, Encoded, Generation, Ids, LossFunction, Output, Text


class LanguageModel:
    """Scores, samples and trains continuations of contexts. `load` builds one."""

    def __init__(
        self, network: Network, token_rules: TokenRules, hidden_size: int, token_budget: int, cache_mb: float
    ) -> None:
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
        return self.network.runner.device

    def add_head(self, name: str, module: nn.Module) -> None:
        """Add a module that maps [N, hidden_size] to [N, ...]."""
        if name in self.heads:
            raise UsageError(f"There is a head named {name!r} already.")
        try:
            self.heads[name] = module
        except (KeyError, TypeError) as error:
            raise UsageError(f"Cannot add the head {name!r}: {error.args[0]}.") from error
        module.to(self.device)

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
        """Promise that the weights stand still, so that calls without gradients reuse earlier work."""
        outer = self._cache
        self._cache = outer or KVCache(self.cache_mb * 2**20)
        try:
            yield self
        finally:
            self._cache = outer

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
        if self._cache is None or not self.cache_mb or torch.is_grad_enabled():
            return score_batch(self.network, batch, request, self.token_budget)
        return score_with_reuse(self.network, batch, request, self.token_budget, self._cache)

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
    ) -> list[list[Generation]]:
        """`n` samples for each context, from the whole distribution unless told otherwise.

        Args:
            seed: one for the call, or one for each context.
            adjust: maps logits [N, V] and hidden states [N, H] to the logits to sample from.
            end_tokens: in place of those that the model declares; empty for none.
            min_new_tokens: no end token can be drawn before a sample has this many tokens.
            heads: those to run wherever a token is predicted.
            repetition_penalty: transformers' rule, applied before `adjust`.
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
        samples = [
            Sample(
                prompt, self.token_rules.trailing_spaces(context), np.random.default_rng([own_seed, index])
            )
            for context, prompt, own_seed in zip(contexts, prompts, context_seeds(prompts, seed), strict=True)
            for index in range(n)
        ]
        cache = self._cache or KVCache(self.cache_mb * 2**20)
        with torch.no_grad():
            written = Generator(self.network, self.token_rules, sampling, self.token_budget, cache).write(
                samples
            )
        return [written[start : start + n] for start in range(0, len(written), n)]

    def _prompts(self, contexts: Sequence[Text], max_new_tokens: int) -> list[Ids]:
        """Truncation, where it is chosen, makes room for the new tokens in up to half the window."""
        check_contexts(contexts)
        room = min(max_new_tokens, self.window // 2) if self.window and self.token_rules.truncate else 1
        return [self.token_rules.encode(context, room=room)[0] for context in contexts]

    def seeds(self, contexts: Sequence[Text], seed: Seed, max_new_tokens: int = 32) -> list[int]:
        """The seed that `generate` gives each context, for whoever splits a call into several."""
        return context_seeds(self._prompts(contexts, max_new_tokens), seed)

    def token_cost(self, batch: Sequence[Encoded]) -> int:
        """About how many tokens the model computes for `codec.encode_batch`'s result."""
        return batching.token_cost(batch, self.layout)

    def microbatches(self, batch: Sequence[Encoded], token_budget: int | None = None) -> list[list[int]]:
        """Positions in `codec.encode_batch`'s result, cut by distinct tokens."""
        return batching.cut(batch, self.layout, token_budget or self.token_budget)

    def backward(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        *,
        token_budget: int | None = None,
        **forward_options: Any,
    ) -> dict[str, float]:
        """Add the gradient of the whole batch's mean loss to the parameters, a microbatch at a time.

        `loss(out, indices)` gets a microbatch's output and its contexts' positions in the batch.
        The result holds the means of "loss" and of each statistic.
        """
        parameters = list(self.parameters())
        earlier = gradients.take_gradients(parameters)
        try:
            return self._backward(contexts, candidates, loss, parameters, token_budget, **forward_options)
        except BaseException:
            gradients.take_gradients(parameters)
            raise
        finally:
            gradients.add_gradients(parameters, earlier)

    def _backward(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        parameters: Sequence[Tensor],
        token_budget: int | None = None,
        add_eos: bool = False,
        **options: Any,
    ) -> dict[str, float]:
        if token_budget is not None and token_budget < 1:
            raise UsageError(f"token_budget must be at least 1, not {token_budget}.")
        budget = token_budget or self.token_budget
        request = self._request(**options)
        batch = self.token_rules.encode_batch(contexts, candidates, add_eos)
        sums: gradients.Sums = {"loss": (0.0, 0.0)}
        with torch.enable_grad():
            for indices in map(sorted, self.microbatches(batch, budget)):
                part = [batch[index] for index in indices]
                gradients.accumulate(
                    loss(score_batch(self.network, part, request, budget, bounded=True), indices), sums
                )
        gradients.normalise(parameters, sums["loss"][1])
        return gradients.means(sums)

    def optimizer(
        self, kind: Callable[..., Any] = torch.optim.Adam, **settings: Any
    ) -> torch.optim.Optimizer:
        """An optimiser over the trainable parameters, with its fused kernel where it has one."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            raise UsageError("Nothing can be trained: the model is frozen and has no trainable head.")
        if kind in (torch.optim.Adam, torch.optim.AdamW) and not {"foreach", "differentiable"} & set(
            settings
        ):
            settings = {"fused": True, **settings}
        return kind(trainable, **settings)

    def update(
        self,
        contexts: Sequence[Text],
        candidates: Candidates,
        loss: LossFunction,
        optimizer: torch.optim.Optimizer,
        *,
        max_grad_norm: float | None = None,
        **options: Any,
    ) -> dict[str, float]:
        """One optimiser step on `backward`'s gradient. The result also holds "grad_norm" and "skipped"."""
        if self._cache is not None:
            raise UsageError("The weights cannot be updated inside frozen().")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise UsageError(f"max_grad_norm must be above 0, or None, not {max_grad_norm}.")
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        touched = [*stepped, *self.parameters()]
        gradients.take_gradients(touched)
        try:
            stats = self._backward(contexts, candidates, loss, stepped, **options)
            self._warn_if_left_out(stepped)
            norm = self._gradient_norm(stepped)
            gradients.clip(stepped, norm, max_grad_norm)
            return stats | gradients.step(optimizer, norm)
        finally:
            gradients.take_gradients(touched)

    def _warn_if_left_out(self, stepped: Sequence[Tensor]) -> None:
        """A head that came after the optimiser, or another model's optimiser, would train nothing unseen."""
        known = set(map(id, stepped))
        missed = [p for p in self.parameters() if p.grad is not None and id(p) not in known]
        in_heads = set(map(id, self.heads.parameters()))
        if any(id(p) in in_heads for p in missed) or (missed and not gradients.gradients(stepped)):
            warnings.warn(
                "The loss trains weights that the optimiser lacks. Was it built before them?", stacklevel=3
            )

    def _gradient_norm(self, parameters: Sequence[Tensor]) -> float:
        return gradients.gradient_norm(parameters)

    def reference(self) -> "LanguageModel":
        """The policy as it is now, without heads. It never moves, and shares the weights that are frozen."""
        network = Network(
            frozen_copy(self.model), self.precision, self.layout, False, self.network.layout.stepwise
        )
        return LanguageModel(network, self.token_rules, self.hidden_size, self.token_budget, self.cache_mb)


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _token_space(lm: LanguageModel) -> tuple[bool, int]:
    return lm.is_encoder_decoder, lm.token_rules.vocabulary_size
