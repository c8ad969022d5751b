"""The distribution over candidate actions.

B counts decisions and C is the longest list of candidates. `legal` is [B, C] bool, and False on padding.
"""

from torch import Tensor

from sayso.functional.statistics import as_float

# Its exponential is exactly 0, and unlike -inf it survives a subtraction or a product with 0.
IMPOSSIBLE = -1e30


def choice_logprobs(logits: Tensor, legal: Tensor) -> Tensor:
    """The log-probability of choosing each candidate: [B, C] to [B, C]. Padding gets `IMPOSSIBLE`."""
    return as_float(logits).where(legal, IMPOSSIBLE).log_softmax(-1).where(legal, IMPOSSIBLE)


def _expectation(logprobs: Tensor, values: Tensor, legal: Tensor) -> Tensor:
    return (logprobs.where(legal, 0).exp() * values.where(legal, 0)).sum(-1)


def entropy(logprobs: Tensor, legal: Tensor) -> Tensor:
    """The entropy of each decision: [B, C] to [B]."""
    return _expectation(logprobs, -logprobs, legal)


def choice_kl(logprobs: Tensor, reference: Tensor, legal: Tensor) -> Tensor:
    """KL(policy || reference) of each decision, from both log-probabilities: [B, C] to [B]."""
    return _expectation(logprobs, logprobs - reference, legal)


def token_entropy(logprobs: Tensor) -> Tensor:
    """The entropy over a vocabulary: [..., V] log-probabilities to [...]."""
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
