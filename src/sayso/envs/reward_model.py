"""A Hugging Face classifier as the reward of RLHF."""

import datetime
import functools
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso.chat.judging import judged_ids
from sayso.chat.messages import Schema, TextOrMessages
from sayso.chat.template import ChatTemplate
from sayso.chat.tokens import Ids
from sayso.envs.contract import Origin
from sayso.errors import UsageError

BATCH_SIZE = 32
_ONE_AT_A_TIME = threading.Lock()  # under env.parallel, each thread would load the model and fill the device


@dataclass(frozen=True)
class Classifier:
    """A reward function that scores each prompt with its reply, in its own chat template if it has one.

    The model loads on first use.
    """

    classifier: str
    label: str | None = None  # the last one by default
    tools: Sequence[Schema] = ()

    @functools.cached_property
    def _saved_at(self) -> int:
        """When a local model was last saved. It is part of the caches' keys, so a new save is read anew."""
        return max((file.stat().st_mtime_ns for file in Path(self.classifier).glob("*")), default=0)

    def label_index(self) -> int:
        """The index of the label to reward. This reads the configuration alone, so it is quick."""
        return _label_index(self.classifier, self._saved_at, self.label)

    def __call__(
        self,
        prompts: list[TextOrMessages],
        replies: list[str],
        completions: list[TextOrMessages] | None = None,
        tools: list[Any] | None = None,
    ) -> list[Any]:
        # The policy is shown a row's tools only beside messages, and where the environment has none.
        offered = [
            self.tools or (not isinstance(prompt, str) and own) or ()
            for prompt, own in zip(prompts, tools or [()] * len(prompts), strict=True)
        ]
        with _ONE_AT_A_TIME:
            return self._judge(prompts, replies, completions, offered)

    def _judge(
        self,
        prompts: list[TextOrMessages],
        replies: list[str],
        completions: list[TextOrMessages] | None,
        tools: list[Sequence[Schema]],
    ) -> list[Any]:
        model, tokenizer = _load(self.classifier, self._saved_at)
        date = getattr(replies[0], "origin", Origin()).date or datetime.date.today().isoformat()
        template = _template(tokenizer, date) if tokenizer.chat_template else None
        # Without a template there is no form for tool calls, and the last reply is what is judged.
        judged = zip(prompts, completions if template and completions else replies, tools, strict=True)
        options, window = getattr(model.config, "chat_template_kwargs", None), _window(model, tokenizer)
        rows = [judged_ids(tokenizer, template, *each, options, window) for each in judged]
        # A decoder scores its last token that is no padding, so it must not be told a new id for padding.
        size = 1 if model.config.get_text_config().pad_token_id is None else BATCH_SIZE
        return [
            each for start in range(0, len(rows), size) for each in self._score(rows[start : start + size])
        ]

    def _score(self, rows: list[Ids]) -> list[Any]:
        import torch
        from torch.nn.utils.rnn import pad_sequence

        model, _ = _load(self.classifier, self._saved_at)
        ids = [torch.tensor(row, device=model.device) for row in rows]
        padding = model.config.get_text_config().pad_token_id or 0
        with torch.no_grad():
            logits = model(
                input_ids=pad_sequence(ids, batch_first=True, padding_value=padding),
                attention_mask=pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
            ).logits
        if logits.shape[-1] == 1:
            return logits[:, 0].tolist()  # a reward model, which has no labels
        wanted = self.label_index()
        return [
            {"reward": probabilities[wanted].item(), "success": int(probabilities.argmax()) == wanted}
            for probabilities in logits.softmax(-1)
        ]


def as_classifier(reward: Any, tools: Sequence[Schema] = ()) -> Any:
    """The classifier that `reward` names. Any other kind of reward is returned as it is."""
    if isinstance(reward, str | os.PathLike) and ":" not in str(reward):
        reward = {"classifier": reward}
    if not isinstance(reward, dict):
        return reward
    if "classifier" not in reward or reward.keys() - {"classifier", "label"}:
        raise UsageError(f"env.kwargs.reward takes the keys classifier and label, not {', '.join(reward)}")
    name = str(reward["classifier"])
    if Path(name, "checkpoints").is_dir():
        from sayso.commands.reward_run import classifier_folder

        name = classifier_folder(name)
    classifier = Classifier(name, reward.get("label"), tools)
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


def _window(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return int(min(tokenizer.model_max_length, positions or tokenizer.model_max_length))


@functools.lru_cache(maxsize=4)
def _template(tokenizer: Any, date: str) -> ChatTemplate:
    return ChatTemplate(tokenizer, date)


@functools.lru_cache(maxsize=4)
def _load(name: str, saved_at: int) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from sayso.model.hub import reading

    with reading("classifier", name):
        model = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # The policy has loaded by now, so CUDA is initialised if the policy uses it.
    return model.to("cuda" if torch.cuda.is_initialized() else "cpu").eval(), tokenizer
