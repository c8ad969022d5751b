"""The small classes that scripts and subclasses use beside `PPOTrainer`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import set_seed

from sayso.compat.classic.engine import script_group
from sayso.functional import adapt_kl_weight
from sayso.functional.statistics import Moments

__all__ = [
    "AdaptiveKLController",
    "BestOfNSampler",
    "FixedKLController",
    "RunningMoments",
    "disable_dropout_in_model",
    "unwrap_model_for_generation",
]


class FixedKLController:
    def __init__(self, kl_coef: float) -> None:
        self.value = kl_coef

    def update(self, current: float, n_steps: int) -> None:
        """The weight stays as it is."""


class AdaptiveKLController:
    def __init__(self, init_kl_coef: float, target: float, horizon: float) -> None:
        self.value, self.target, self.horizon = init_kl_coef, target, horizon

    def update(self, current: float, n_steps: int) -> None:
        self.value = adapt_kl_weight(self.value, float(current), self.target, self.horizon, n_steps)


@dataclass
class RunningMoments:
    """The mean and the sample deviation of all the scores so far, in all processes."""

    accelerator: Any
    seen: Moments = Moments()  # noqa: RUF009 (it is frozen)

    mean = property(lambda self: self.seen.mean)
    std = property(lambda self: self.seen.deviation)
    var = property(lambda self: self.seen.squares / max(self.seen.count, 1))
    count = property(lambda self: self.seen.count)

    def update(self, xs: Tensor) -> tuple[float, float]:
        """Add a batch, and return its own mean and deviation. Every process must call it."""
        batch = sum(script_group().gather(Moments.of(xs)), Moments())
        self.seen += batch
        return batch.mean, batch.deviation


class BestOfNSampler:
    """Samples `sample_size` texts for each query, and keeps the `n_candidates` that score highest."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        queries_to_scores: Callable[[list[str]], Sequence[float]],
        length_sampler: Callable[[], int],
        sample_size: int = 4,
        seed: int | None = None,
        n_candidates: int = 1,
        generation_config: Any = None,
    ) -> None:
        if seed is not None:
            set_seed(seed)
        self.model, self.tokenizer, self.gen_config = model, tokenizer, generation_config
        self.queries_to_scores, self.length_sampler = queries_to_scores, length_sampler
        self.sample_size, self.n_candidates = sample_size, n_candidates

    def generate(
        self,
        tokenized_query: Any,
        skip_special_tokens: bool = True,
        device: Any = None,
        **generation_kwargs: Any,
    ) -> list[list[str]]:
        """The best texts of each query, best first. The argument is one query's ids, or a list of those."""
        is_one = torch.as_tensor(tokenized_query[0]).ndim == 0
        best = []
        for query in [tokenized_query] if is_one else tokenized_query:
            ids = torch.as_tensor(query, device=device or next(self.model.parameters()).device)
            ids = ids.view(1, -1).expand(self.sample_size, -1)
            options = {"attention_mask": torch.ones_like(ids), "generation_config": self.gen_config}
            written = self.model.generate(
                ids, max_new_tokens=self.length_sampler(), **options | generation_kwargs
            )
            texts = self.tokenizer.batch_decode(written, skip_special_tokens=skip_special_tokens)
            scores = torch.as_tensor(self.queries_to_scores(texts))
            best.append([texts[index] for index in scores.topk(self.n_candidates).indices])
        return best


def disable_dropout_in_model(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0


@contextmanager
def unwrap_model_for_generation(model: Any, accelerator: Any, is_peft_model: bool = False) -> Iterator[Any]:
    """The model, which the trainer never wraps. With `is_peft_model`, its adapter is off in the block."""
    with model.pretrained_model.disable_adapter() if is_peft_model else nullcontext():
        yield model
