"""A transformers model as a policy: loading, scoring, sampling and updating."""

from sayso.model.adapters import Lora
from sayso.model.gradients import GradientStep
from sayso.model.heads import ValueHead
from sayso.model.hub import check_source
from sayso.model.language_model import LanguageModel
from sayso.model.loading import load
from sayso.model.types import Generation, Loss, Output

__all__ = [
    "Generation",
    "GradientStep",
    "LanguageModel",
    "Lora",
    "Loss",
    "Output",
    "ValueHead",
    "check_source",
    "load",
]
