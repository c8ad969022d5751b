"""Names and arguments that older programs use, and that have since left transformers, peft and the Hub."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sayso.compat.hub_names import add_dataset_owners, add_model_owners


def top_k_top_p_filtering(
    logits: Tensor,
    top_k: int = 0,
    top_p: float = 1.0,
    filter_value: float = -torch.inf,
    min_tokens_to_keep: int = 1,
) -> Tensor:
    """Set the logits [B, V] that top-k and then nucleus sampling leave out to `filter_value`."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    if top_k > 0:
        logits = TopKLogitsWarper(int(top_k), filter_value, min_tokens_to_keep)(None, logits)
    if 0 <= top_p < 1:
        logits = TopPLogitsWarper(top_p, filter_value, min_tokens_to_keep)(None, logits)
    return logits


def _restore_all_scores(pipeline: Any) -> None:
    """Make a classifier honour `return_all_scores` again: every label's score, in the order of the ids."""
    sanitize, postprocess = pipeline._sanitize_parameters, pipeline.postprocess

    @wraps(sanitize)
    def sanitize_old(self: Any, return_all_scores: bool | None = None, **options: Any) -> Any:
        before, during, after = sanitize(self, **options)
        return (
            before,
            during,
            after if return_all_scores is None else {**after, "by_label": return_all_scores},
        )

    @wraps(postprocess)
    def postprocess_old(self: Any, outputs: Any, by_label: bool = False, **options: Any) -> Any:
        if not by_label or "top_k" in options:
            return postprocess(self, outputs, **options)
        ranked = postprocess(self, outputs, **{**options, "top_k": None, "_legacy": False})
        labels = [name for _, name in sorted(self.model.config.id2label.items())]
        return sorted(ranked, key=lambda entry: labels.index(entry["label"]))

    pipeline._sanitize_parameters, pipeline.postprocess = sanitize_old, postprocess_old


class _AfterImport:
    """Patches a module when the script imports it, which may be after it has set that library's variables."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name, self.patch = name, patch
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is not None:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), self.patch(module))
        return spec


def _restore_peft_config(peft: Any) -> None:
    """`peft.utils.config` held these until peft 0.5."""
    old = sys.modules["peft.utils.config"] = peft.utils.config = ModuleType("peft.utils.config")
    vars(old).update(
        {name: getattr(peft, name) for name in ("PeftConfig", "PeftType", "PromptLearningConfig", "TaskType")}
    )
    vars(old).update(PeftConfigMixin=peft.config.PeftConfigMixin, CONFIG_NAME=peft.utils.CONFIG_NAME)


def restore_removed_apis() -> None:
    """Patch the removed names back into their libraries. Only launched scripts get this."""
    import peft
    from transformers import TextClassificationPipeline

    _restore_all_scores(TextClassificationPipeline)
    _restore_peft_config(peft)
    for home in (peft, peft.utils, peft.utils.other):
        home.prepare_model_for_int8_training = peft.prepare_model_for_kbit_training
    _AfterImport("huggingface_hub.utils._http", add_model_owners)
    _AfterImport("datasets.load", add_dataset_owners)
    # Loading a submodule can replace the lazy module in sys.modules, so the names go on its class.
    lazy_module = type(sys.modules["transformers"])
    lazy_module.top_k_top_p_filtering = staticmethod(top_k_top_p_filtering)  # type: ignore[attr-defined]
    lazy_module.AdamW = torch.optim.AdamW  # type: ignore[attr-defined]
