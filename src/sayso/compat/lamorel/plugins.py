"""The classes that scripts derive from. Lamorel's interface has their attributes set after construction."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from sayso.errors import UsageError

lamorel_logger = logging.getLogger("lamorel_logger")

SCORE = "__score"  # the key of the built-in head


class BaseModuleFunction(nn.Module):
    """A head. It has `device` and `llm_config`; in v0.3 also `model_config` and `current_process_config`."""

    def initialize(self) -> None:
        """Build the head's layers. The model is loaded by now, and the attributes are set."""

    def forward(self, forward_outputs: Any, minibatch: Any, tokenized_contexts: Any, **kwargs: Any) -> Any:
        """A tensor with an entry for each row of the minibatch, or a dict of such tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")


class BaseUpdater:
    """Trains the model. Scripts test for their own attributes with hasattr, so this class has none."""

    def set_llm_module(self, llm_module: nn.Module) -> None:
        self._llm_module = llm_module

    def perform_update(self, contexts: Any, candidates: Any, _current_batch_ids: Any, **kwargs: Any) -> Any:
        """Runs in every LLM process, on that process's share of the contexts."""
        raise NotImplementedError(f"{type(self).__name__} must define perform_update.")


class BaseModelInitializer:
    """Changes the model before the first call."""

    def initialize_model(self, model: nn.Module) -> nn.Module:
        """Return the module to use."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize_model.")


@dataclass(frozen=True)
class Plugins:
    """The updater, heads and initializer that a script gives one model."""

    updater: Any
    heads: Mapping[str, Any]
    initializer: Any

    def __post_init__(self) -> None:
        if self.updater is not None:
            _require("custom_updater", self.updater, BaseUpdater, "perform_update")
        if self.initializer is not None:
            _require("custom_model_initializer", self.initializer, BaseModelInitializer, "initialize_model")
        if not isinstance(self.heads, Mapping):
            raise UsageError(f"custom_module_functions must be a dict of heads by key, not {self.heads!r}.")
        for key, head in self.heads.items():
            _require(f"The head {key!r}", head, BaseModuleFunction, "initialize")
        if SCORE in self.heads:
            raise UsageError(f"The key {SCORE!r} belongs to the built-in score. Give your head another.")


def _require(what: str, given: Any, kind: type, method: str) -> None:
    if isinstance(given, type) or not hasattr(given, method):
        raise UsageError(f"{what} must be an instance of {kind.__name__}, not {given!r:.80}.")
