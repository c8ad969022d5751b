"""The distribution over candidate actions.

B counts decisions and C is the longest list of candidates. `legal` is [B, C] bool, and False on padding.
"""

from torch import Tensor

from sayso.functional.statistics import as_float

# Its exponential is exactly 0, and unlike -inf it survives a subtraction or a product with 0.
IMPOSSIBLE = -1e30


def choice_logprobs(scores: Tensor, legal: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The log-probability of choosing each candidate, [B, C]. Padding gets `IMPOSSIBLE`.

    Args:
        scores: [B, C] summed token log-probabilities.
        lengths: [B, C] counts of tokens or words. Dividing by them stops short candidates being favoured.
    """
    scores = as_float(scores)
    if lengths is not None:
        scores = scores / lengths.where(legal, 1).clamp(min=1)
    return scores.where(legal, IMPOSSIBLE).log_softmax(-1).where(legal, IMPOSSIBLE)


def _expectation(logprobs: Tensor, values: Tensor, legal: Tensor) -> Tensor:
    return (logprobs.where(legal, 0).exp() * values.where(legal, 0)).sum(-1)


def entropy(logprobs: Tensor, legal: Tensor) -> Tensor:
    """The entropy of each decision: [B, C] to [B]."""
    return _expectation(logprobs, -logprobs, legal)


def choice_kl(logprobs: Tensor, reference: Tensor, legal: Tensor) -> Tensor:
    """KL(policy || reference) of each decision, from both log-probabilities: [B, C] to [B]."""
    return _expectation(logprobs, logprobs - reference, legal)
