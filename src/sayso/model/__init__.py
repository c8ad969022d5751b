"""A transformers model as a policy: loading, scoring, sampling and updating."""

from sayso.model.adapters import Lora
from sayso.model.heads import ValueHead
from sayso.model.loading import load
from sayso.model.policy import LanguageModel
from sayso.model.records import Generation, Loss, Output
from sayso.model.sources import check_source

__all__ = ["Generation", "LanguageModel", "Lora", "Loss", "Output", "ValueHead", "check_source", "load"]
