"""A Hugging Face classifier as the reward of RLHF."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso.errors import UsageError

BATCH_SIZE = 32


@dataclass(frozen=True)
class Classifier:
    """A reward function that scores each prompt with its reply. The model loads on first use."""

    classifier: str
    label: str | None = None  # the last one by default

    @functools.cached_property
    def _saved_at(self) -> int:
        """When a local model was last saved. It is part of the caches' keys, so a new save is read anew."""
        return max((file.stat().st_mtime_ns for file in Path(self.classifier).glob("*")), default=0)

    def label_index(self) -> int:
        """The index of the label to reward. This reads the configuration alone, so it is quick."""
        return _label_index(self.classifier, self._saved_at, self.label)

    def __call__(self, prompts: list[str], replies: list[str]) -> list[Any]:
        pairs = zip(prompts, replies, strict=True)
        texts = [prompt + ("" if getattr(reply, "adjoins", True) else " ") + reply for prompt, reply in pairs]
        starts = range(0, len(texts), BATCH_SIZE)
        return [verdict for start in starts for verdict in self._score(texts[start : start + BATCH_SIZE])]

    def _score(self, texts: list[str]) -> list[Any]:
        import torch

        model, tokenizer = _load(self.classifier, self._saved_at)
        with torch.no_grad():
            logits = model(
                **tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(model.device)
            ).logits
        if logits.shape[-1] == 1:
            return logits[:, 0].tolist()  # a reward model, which has no labels
        wanted = self.label_index()
        return [
            {"reward": probabilities[wanted].item(), "success": int(probabilities.argmax()) == wanted}
            for probabilities in logits.softmax(-1)
        ]


def as_classifier(reward: Any) -> Any:
    """The classifier that `reward` names. Any other kind of reward is returned as it is."""
    if isinstance(reward, str | os.PathLike) and ":" not in str(reward):
        reward = {"classifier": reward}
    if not isinstance(reward, dict):
        return reward
    if "classifier" not in reward or reward.keys() - {"classifier", "label"}:
        raise UsageError(f"env.kwargs.reward takes the keys classifier and label, not {', '.join(reward)}")
    classifier = Classifier(str(reward["classifier"]), reward.get("label"))
    classifier.label_index()
    return classifier


@functools.cache
def _label_index(name: str, saved_at: int, label: str | None) -> int:
    from transformers import AutoConfig

    from sayso.model.hub import reading

    with reading("classifier", name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise UsageError(f"env.kwargs.reward: {name} is not a text classifier")
    numbers = {text.casefold(): number for number, text in config.id2label.items()}
    if label is not None and str(label).casefold() not in numbers:
        labels = ", ".join(config.id2label.values())
        raise UsageError(f"env.kwargs.reward.label: {name} has no label {label!r}. It has {labels}.")
    return max(numbers.values()) if label is None else numbers[str(label).casefold()]


@functools.lru_cache(maxsize=4)
def _load(name: str, saved_at: int) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from sayso.model.hub import reading

    with reading("classifier", name):
        model = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        # The end of a text is the reply, which is what is being judged.
        tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left", trust_remote_code=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    # The policy has loaded by now, so CUDA is initialised if the policy uses it.
    return model.to("cuda" if torch.cuda.is_initialized() else "cpu").eval(), tokenizer
