"""Classic TRL's models with a value head."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import peft
import torch
import transformers
from torch import Tensor, nn

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.classic.headed import HeadedModel
from sayso.compat.classic.loading import (
    load_model,
    restore_head,
    stored_weights,
    with_adapter,
    without_loading_options,
)
from sayso.compat.names import refuse_overrides
from sayso.errors import UsageError, one_of
from sayso.model.adapters import frozen_copy
from sayso.model.packing.model_parts import ModelParts, blocks_of

__all__ = [
    "SUPPORTED_ARCHITECTURES",
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "PreTrainedModelWrapper",
    "ValueHead",
    "create_reference_model",
]

_REWARD_ADAPTER = "reward_adapter"


class ValueHead(nn.Module):
    """[..., hidden size] to [..., 1]."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__()
        rate = options.get("summary_dropout_prob", getattr(config, "summary_dropout_prob", 0.1))
        self.dropout = nn.Dropout(rate) if rate else nn.Identity()
        size = options.get("hidden_size") or getattr(config, "word_embed_proj_dim", None)
        self.summary = nn.Linear(size or config.get_text_config(decoder=True).hidden_size, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.summary(self.dropout(hidden_states.to(self.summary.weight)))


class PreTrainedModelWrapper(HeadedModel):
    """A transformers or PEFT model, `pretrained_model`. A subclass adds the heads."""

    BODY = "pretrained_model"
    transformers_parent_class: Any = transformers.AutoModelForCausalLM
    supported_args: tuple[str, ...] = ()  # those of `from_pretrained` that go to the constructor
    supported_modules: tuple[str, ...] = ("v_head",)

    def __init__(self, pretrained_model: Any, **options: Any) -> None:
        refuse_unknown(options, self.supported_args, "A model that is loaded already")
        if not hasattr(pretrained_model, "generate") or pretrained_model.get_output_embeddings() is None:
            raise UsageError(f"A {type(pretrained_model).__name__} has no language-modelling head.")
        super().__init__(pretrained_model)
        self.score: nn.Linear | None = None
        self.register_state_dict_post_hook(_drop_body_prefix)
        self.register_load_state_dict_pre_hook(_add_body_prefix)

    current_device = property(lambda self: self.body.device)
    supports_rm_adapter = property(lambda self: self.score is not None)
    is_loaded_in_4bit = property(lambda self: getattr(self.body, "is_loaded_in_4bit", False))
    is_loaded_in_8bit = property(lambda self: getattr(self.body, "is_loaded_in_8bit", False))
    enable_input_require_grads = property(lambda self: self.body.enable_input_require_grads)
    prepare_inputs_for_generation = property(lambda self: self.body.prepare_inputs_for_generation)

    @functools.cached_property
    def is_sequential_parallel(self) -> bool:
        return hasattr(self.body, "hf_device_map")

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Any,
        *,
        peft_config: Any = None,
        is_trainable: bool = False,
        reward_adapter: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a name or a folder, with its value head if it has one, or wrap a model."""
        source, heads = pretrained_model_name_or_path, {}
        if not isinstance(source, str | os.PathLike):
            model = cls(with_adapter(source, peft_config), **without_loading_options(options))
        else:
            own = {name: options.pop(name) for name in cls.supported_args if name in options}
            body = load_model(source, cls.transformers_parent_class, options, is_trainable)
            model = cls(with_adapter(body, peft_config), **own)
            heads = stored_weights(source, tuple(f"{name}." for name in model._head_names()), options)
        refuse_overrides(model)
        model.post_init(state_dict=heads)
        if reward_adapter is not None:
            model._add_reward_adapter(reward_adapter)
        return model

    def _head_names(self) -> list[str]:
        return [name for name, _ in self.named_children() if name not in (self.BODY, "score")]

    def post_init(self, state_dict: dict[str, Tensor]) -> None:
        """Load the heads' weights that were stored with the model."""
        for name in self._head_names():
            # trlx's value head has another shape, so a folder of trlx's gives only its model.
            if f"{name}.0.weight" not in state_dict or not isinstance(self._modules[name], ValueHead):
                restore_head(getattr(self, name), f"{name}.", state_dict)

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder that plain transformers or PEFT loads. The value head is in it too."""
        model = self.saved_by_this_process()
        if model is None:
            return
        prefixes = tuple(f"{name}." for name in model._head_names())
        head = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(prefixes)}
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        if self.is_peft_model:
            torch.save(
                {name: tensor.cpu() for name, tensor in head.items()},
                Path(save_directory, "pytorch_model.bin"),
            )
            options.setdefault("selected_adapters", model.body.active_adapters)
        else:
            options.setdefault("state_dict", model.body.state_dict() | head)
        model.save_body(save_directory, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> None:
        upload(self, repo_id, **options)

    def _add_reward_adapter(self, source: str) -> None:
        if not self.is_peft_model:
            raise UsageError("reward_adapter needs a PEFT policy. Pass peft_config too.")
        weights = peft.load_peft_weights(source, device="cpu")
        head = {name.split(".")[-1]: weights.pop(name) for name in list(weights) if ".score." in name}
        if not head:
            raise UsageError(f"reward_adapter: {source!r} holds no `score` head.")
        config = peft.PeftConfig.from_pretrained(source)
        config.modules_to_save, config.inference_mode = None, True
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.body.add_adapter(_REWARD_ADAPTER, config)
        peft.set_peft_model_state_dict(self.body, weights, _REWARD_ADAPTER)
        self.score = nn.Linear(self.hidden_size, len(head["weight"]), "bias" in head, self.body.device)
        self.score.load_state_dict(head)
        self._train_only(trained)

    def _train_only(self, trained: list[nn.Parameter]) -> None:
        """Restore which weights train, which PEFT changes whenever it adds or switches an adapter."""
        self.requires_grad_(False)
        for parameter in trained:
            parameter.requires_grad_(True)

    @torch.no_grad()
    def compute_reward_score(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **inputs: Any
    ) -> Tensor:
        """The reward adapter's scores at every position, [B, T, labels]."""
        if self.score is None:
            raise UsageError("compute_reward_score needs a model that was loaded with reward_adapter.")
        policy = self.body.active_adapter
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.body.eval().set_adapter(_REWARD_ADAPTER)
        try:
            return self.score(self.run_body(input_ids, attention_mask, **inputs)[1].to(self.score.weight))
        finally:
            self.body.set_adapter(policy)
            self._train_only(trained)


def _drop_body_prefix(model: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """Name the body's weights as plain transformers does."""
    for name in [name for name in state if name.startswith(prefix)]:
        state[prefix + name.removeprefix(prefix).removeprefix(f"{model.BODY}.")] = state.pop(name)


def _add_body_prefix(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    own = {*model._modules, *model._parameters, *model._buffers}
    for name in [name for name in state if name.startswith(prefix)]:
        if (rest := name.removeprefix(prefix)).partition(".")[0] not in own:
            state[f"{prefix}{model.BODY}.{rest}"] = state.pop(name)


class _WithValueHead(PreTrainedModelWrapper):
    """A model with a value head on its last hidden state."""

    supported_args = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")

    def __init__(self, pretrained_model: Any, **options: Any) -> None:
        super().__init__(pretrained_model, **options)
        self.v_head = ValueHead(self.config, hidden_size=self.hidden_size, **options).to(self.body.device)
        self._init_weights(**options)

    def _init_weights(self, **options: Any) -> None:
        if one_of("v_head_init_strategy", options.get("v_head_init_strategy"), (None, "normal")):
            nn.init.normal_(self.v_head.summary.weight, std=options.get("v_head_initializer_range", 0.2))
            nn.init.zeros_(self.v_head.summary.bias)

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        **inputs: Any,
    ) -> tuple[Any, ...]:
        """The float32 logits [B, T, V], the loss or None, and the values [B, T]."""
        if past_key_values is not None:
            inputs["past_key_values"] = past_key_values
        output, hidden = self.run_body(input_ids, attention_mask, **inputs)
        result = (output.logits.float(), output.loss, self.v_head(hidden).squeeze(-1))
        return (*result, output.past_key_values) if return_past_key_values else result


class AutoModelForCausalLMWithValueHead(_WithValueHead):
    lm_head_namings = ("lm_head", "embed_out")


class AutoModelForSeq2SeqLMWithValueHead(_WithValueHead):
    transformers_parent_class = transformers.AutoModelForSeq2SeqLM
    lm_head_namings = ("lm_head", "embed_out", "output_projection")


SUPPORTED_ARCHITECTURES = (AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead)


def upload(
    saver: Any, repo_id: str, private: bool | None = None, token: str | None = None, **options: Any
) -> None:
    """Send what `saver.save_pretrained` writes to the Hugging Face hub."""
    hub = huggingface_hub.HfApi(token=token)
    with tempfile.TemporaryDirectory() as folder:
        saver.save_pretrained(folder)
        if os.listdir(folder):  # the main process saves for the others
            created = hub.create_repo(repo_id, private=private, exist_ok=True)
            hub.upload_folder(repo_id=created.repo_id, folder_path=folder, **options)


def create_reference_model(
    model: Any, num_shared_layers: int | None = None, pattern: str | None = None
) -> Any:
    """A frozen copy. It shares the frozen weights, and freezes all before block `num_shared_layers`."""
    if isinstance(model, HeadedModel):
        model.require_whole("create_reference_model")
    if num_shared_layers is not None:
        freeze_before(model, num_shared_layers, pattern)
    return frozen_copy(model)


def freeze_before(model: Any, block: int, pattern: str | None = None) -> None:
    first_trained = _block_name(model, block, pattern)
    for name, parameter in model.named_parameters():
        if first_trained in name:
            break
        parameter.requires_grad_(False)


def _block_name(model: Any, index: int, pattern: str | None) -> str:
    if pattern is not None:
        names = [pattern.format(layer=index)]
    else:
        body = model.body if isinstance(model, HeadedModel) else model
        blocks = blocks_of(ModelParts(body).decoder)[index:][:1]
        names = [name for name, module in model.named_modules() if module in blocks]
    if index < 0 or not any(f"{block}." in name for block in names for name, _ in model.named_parameters()):
        raise UsageError(f"num_shared_layers is {index}, but the model has no block {pattern or index!r}.")
    return f"{names[0]}."
