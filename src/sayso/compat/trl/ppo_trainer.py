"""Classic TRL's trainer, which a script drives: generate, score, step."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import ProjectConfiguration
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from sayso.compat.classic import tracking
from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.classic.engine import Accumulation, Engine, make_accelerator
from sayso.compat.classic.sampling import Ids, Settings, padded, through_first
from sayso.compat.hf_generate import has_own_generate
from sayso.compat.names import is_hooked, is_overridden, refuse_overrides
from sayso.compat.trl.batch import token_rows
from sayso.compat.trl.core import PPODecorators, set_seed
from sayso.compat.trl.helpers import AdaptiveKLController, FixedKLController, RunningMoments
from sayso.compat.trl.models import PreTrainedModelWrapper, freeze_before, upload
from sayso.compat.trl.ppo_config import PPOConfig
from sayso.compat.trl.step import PPOStep
from sayso.distributed.group import Group
from sayso.distributed.tensors import sum_gradients
from sayso.errors import UsageError
from sayso.functional.statistics import Moments
from sayso.model.gradients import make_optimizer
from sayso.model.parallel import divide_gradients

__all__ = ["PPOTrainer"]


class _Optimizer(AcceleratedOptimizer):
    """As in TRL, it does not step while `accelerator.accumulate` is waiting for more minibatches."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)


class _Unfilled:
    """The data loader of a dataset that is too small. A loop over it would train nothing, in silence."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(self.message)


class PPOTrainer(PPOStep):
    is_using_text_environment = False

    def __init__(
        self,
        config: PPOConfig,
        model: PreTrainedModelWrapper,
        ref_model: PreTrainedModelWrapper | None = None,
        tokenizer: Any = None,
        dataset: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        data_collator: Callable[..., Any] | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: Any = None,
        training_data_collator: Callable[..., Any] | None = None,
    ) -> None:
        _check_arguments(config, model, ref_model, tokenizer)
        refuse_overrides(self)
        _report_unused(model, ref_model, num_shared_layers, dataset)
        set_seed(config.seed)
        self.config, self.model, self.tokenizer = config, model, tokenizer
        self.is_peft_model, self.is_encoder_decoder = model.is_peft_model, model.is_encoder_decoder
        self.accelerator = _accelerator(config)
        self.dataset = dataset
        self.dataloader = None if dataset is None else self.prepare_dataloader(dataset, data_collator)
        self.ref_model = None if self.is_peft_model else ref_model
        if num_shared_layers is not None and ref_model is None and not self.is_peft_model:
            freeze_before(model, num_shared_layers)
        # Sharded apart from the policy, a reference would stop sharing its storage.
        apart = self.ref_model if self.ref_model and not _is_twin(self.ref_model, model) else None
        self._engine = engine = Engine(
            model,
            tokenizer,
            self.accelerator,
            heads={"value": model.v_head},
            reference=apart and apart.body,
            gradient_checkpointing=config.gradient_checkpointing,
        )
        if apart is None:
            engine.take_reference()
            if not self.is_peft_model:
                self.ref_model = self.ref_model or _wrapped_like(model, engine.reference.model)
                self.ref_model.pretrained_model = engine.reference.model
        self.current_device = engine.lm.device
        optimizer = engine.adopt(optimizer or make_optimizer(model.parameters(), lr=config.learning_rate))
        parts = engine.launch.accumulation or config.gradient_accumulation_steps
        if engine.group.is_main:
            engine.launch.check_batch(config.mini_batch_size, parts, engine.group.size)
        optimizer = _Optimizer(optimizer, device_placement=False)
        self._accumulation = Accumulation(
            engine, optimizer, parts, lambda: engine.launch.clip or self.config.max_grad_norm
        )
        self._share_accumulation()
        self.lr_scheduler = lr_scheduler and AcceleratedScheduler(lr_scheduler, [], step_with_optimizer=False)
        self.model_params = [weight for weight in model.parameters() if weight.requires_grad]
        self.optional_peft_ctx = model.body.disable_adapter if self.is_peft_model else nullcontext
        self.kl_ctl = FixedKLController(config.init_kl_coef)
        if config.adap_kl_ctrl:
            self.kl_ctl = AdaptiveKLController(config.init_kl_coef, config.target, config.horizon)
        self.running = RunningMoments(self.accelerator)
        self.data_collator = self._collate
        self._loaded = self._parts()
        self.data_collator = training_data_collator or self.data_collator
        self.current_step = self._logged_step = 0
        if config.push_to_hub_if_best_kwargs:  # a subclass's own `step` asks whether these exist
            self.push_to_hub_kwargs = config.push_to_hub_if_best_kwargs
            self.compare_step, self.highest_reward = 0, -np.inf
        self.is_distributed = engine.group.size > 1
        if self.is_distributed and not engine.sharded:
            _average_gradients(model, engine.group)
        PPODecorators.optimize_device_cache = config.optimize_device_cache
        self._describe_run(engine.group.size)

    @property
    def optimizer(self) -> Any:
        return self._accumulation.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        if self._engine.sharded:
            self._engine.lm.parallel.prepare_optimizer(optimizer)
        is_wrapped = isinstance(optimizer, AcceleratedOptimizer)
        self._accumulation.optimizer = (
            optimizer if is_wrapped else _Optimizer(optimizer, device_placement=False)
        )

    def _describe_run(self, processes: int) -> None:
        config = self.config
        config.world_size = processes
        config.global_batch_size = config.batch_size * processes
        config.global_backward_batch_size = config.backward_batch_size * processes
        config.is_encoder_decoder, config.is_peft_model = self.is_encoder_decoder, self.is_peft_model
        if config.log_with:
            tracking.start_tracker(
                self.accelerator, config.tracker_project_name, config.to_dict(), config.tracker_kwargs
            )

    def prepare_dataloader(self, dataset: Any, data_collator: Callable[..., Any] | None = None) -> Any:
        """Shuffled whole batches, divided among the processes."""
        if hasattr(dataset, "remove_columns"):
            dataset = self._remove_unused_columns(dataset)
        size, processes = self.config.batch_size, self.accelerator.num_processes
        if len(dataset) < size * processes:
            return _Unfilled(
                f"The dataset's {len(dataset)} rows do not fill one batch of {size} in each of {processes} "
                "processes. Lower batch_size."
            )
        return self.accelerator.prepare(
            DataLoader(dataset, size, shuffle=True, collate_fn=data_collator, drop_last=True)
        )

    def _remove_unused_columns(self, dataset: Any) -> Any:
        used = {*inspect.signature(self.model.forward).parameters, "label", "query", "response"}
        unused = [name for name in dataset.column_names if name not in used]
        return dataset.remove_columns(unused) if self.config.remove_unused_columns else dataset

    def generate(
        self,
        query_tensor: Tensor | list[Tensor],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int = 4,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        *,
        remove_padding: bool = True,
        pad_to_multiple_of: int | None = None,
        **generation_kwargs: Any,
    ) -> Any:
        """A list of 1-D queries gives a list of 1-D responses, and one query gives [1, L].

        Queries are never padded, so `pad_to_multiple_of` is met by any result.
        """
        refuse_overrides(self)
        alone = isinstance(query_tensor, Tensor)
        if isinstance(query_tensor, Tensor):
            if query_tensor.ndim != 1:
                raise UsageError("query_tensor must be one 1-D tensor, or a list of them.")
            if not torch.as_tensor(generation_kwargs.pop("attention_mask", 1)).all():
                raise UsageError("attention_mask hides tokens of the query. Pass the query without them.")
            batch_size = generation_kwargs.pop("num_return_sequences", 1)
            query_tensor = [query_tensor] * batch_size
        queries = token_rows("query_tensor", query_tensor)
        chunks = [slice(start, start + batch_size) for start in range(0, len(queries), batch_size)]

        def respond(reference: bool) -> Any:
            lengths = [length_sampler() if length_sampler else None for _ in chunks]
            most = [lengths[index // batch_size] for index in range(len(queries))]
            written = self._write(queries, most, reference, generation_kwargs, alone)
            if remove_padding and not alone:
                written = [through_first(tokens, self.tokenizer.eos_token_id) for tokens in written]
            else:
                pad = generation_kwargs.get("pad_token_id", self.tokenizer.pad_token_id) or 0
                written = [row for chunk in chunks for row in padded(written[chunk], pad).tolist()]
            rows = [self._response(*pair, return_prompt) for pair in zip(queries, written, strict=True)]
            return torch.stack(rows) if alone else rows

        return (respond(False), respond(True)) if generate_ref_response else respond(False)

    def _write(
        self,
        queries: list[Ids],
        most: list[int | None],
        reference: bool,
        options: dict[str, Any],
        alone: bool,
    ) -> list[Ids]:
        """Each query's new tokens: from sayso's sampler, or from a model that the script has changed."""
        name = "ref_model" if reference and not self.is_peft_model else "model"
        model, written = getattr(self, name), []
        read = {name, f"{name}.pretrained_model", *(["optional_peft_ctx"] if reference else [])}
        has_own = is_overridden(model, "generate") or has_own_generate(model.body) or is_hooked(model.body)
        if not (has_own or read & self._replaced()):
            settings = Settings(self._engine.lm, options)
            if alone and len(queries) > 1 and "num_beams" in settings.needs_transformers:
                raise UsageError("num_return_sequences is not supported with num_beams. Use model.generate.")
            return self._engine.generate(queries, settings, most=most, reference=reference)
        for query, limit in zip(queries, most, strict=True):
            ids = torch.tensor([query], device=self.current_device)
            own = options | ({} if limit is None else {"max_new_tokens": limit})
            with self.optional_peft_ctx() if reference else nullcontext():
                (row,) = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **own)
            written.append(row[1 if self.is_encoder_decoder else len(query) :].tolist())
        return written

    def _response(self, query: Ids, tokens: Ids, return_prompt: bool) -> Tensor:
        before = [self._engine.start] if self.is_encoder_decoder else query if return_prompt else []
        return torch.tensor([*before, *tokens], device=self.current_device)

    def _after_step(self, score: float) -> None:
        self._engine.refresh_whole_copy()
        if self.lr_scheduler is not None:
            self.lr_scheduler.step()
        if hasattr(self, "push_to_hub_kwargs"):
            score = float(np.mean(self._engine.group.gather(score)))
            if self.compare_step % self.config.compare_steps == 0 and score > self.highest_reward:
                self.highest_reward = score
                self.push_to_hub(**self.push_to_hub_kwargs)
            self.compare_step += 1
        if self.config.optimize_device_cache:
            torch.cuda.empty_cache()
        self.current_step += 1

    def log_stats(
        self,
        stats: Mapping[str, Any],
        batch: Mapping[str, Any],
        rewards: Sequence[Any],
        columns_to_log: Sequence[str] = ("query", "response"),
    ) -> None:
        """Every process calls this. The main one logs, with all their rewards."""
        if not self.config.log_with:
            return
        columns = columns_to_log if self.config.log_with == "wandb" else ()
        refuse_unknown(columns, batch, "columns_to_log: the batch")
        own = list(zip(*(batch[name] for name in columns), map(float, rewards), strict=True))
        rows = [list(row) for share in self._engine.group.gather(own) for row in share]
        all_rewards = torch.tensor([row[-1] for row in rows])
        moments = Moments.of(all_rewards)
        logs: dict[str, Any] = {"env/reward_mean": moments.mean, "env/reward_std": moments.deviation}
        logs = {**stats, **logs, "env/reward_dist": all_rewards.numpy()}
        if self.current_step == self._logged_step and is_overridden(self, "step"):
            self.current_step += 1  # a script's own `step` counts nothing
        self._logged_step = self.current_step
        tracking.track(self.accelerator, logs, self.current_step, {"game_log": ([*columns, "reward"], rows)})

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        self._save_pretrained(save_directory)

    def _save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """The main process writes the model, the tokenizer and a model card. It needs no other process."""
        if not self._engine.group.is_main:
            return
        self.model.save_pretrained(save_directory)
        self.tokenizer.save_pretrained(save_directory)
        self.create_model_card(save_directory)

    def create_model_card(self, path: str | os.PathLike[str], model_name: str = "TRL Model") -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        library = "peft" if self.is_peft_model else "transformers"
        Path(path, "README.md").write_text(
            f"---\nlibrary_name: {library}\ntags: [sayso, ppo, reinforcement-learning]\n---\n\n"
            f"# {model_name}\n\n"
            f"A language model with a value head, after {self.current_step} steps of PPO with sayso.\n"
            f"Plain {library} loads the model, and sayso's value-head classes load the head too.\n"
        )

    def push_to_hub(self, repo_id: str, **options: Any) -> None:
        upload(self, repo_id, **options)


def _check_arguments(config: Any, model: Any, ref_model: Any, tokenizer: Any) -> None:
    if not isinstance(config, PPOConfig):
        raise UsageError(f"config must be a PPOConfig, not a {type(config).__name__}.")
    config.__post_init__()  # it may have been changed since it was built
    for name, given in (("model", model), ("ref_model", model if ref_model is None else ref_model)):
        if not isinstance(given, PreTrainedModelWrapper) or not hasattr(given, "v_head"):
            raise UsageError(f"{name} must be a model with a value head, not a {type(given).__name__}.")
    if ref_model is not None and ref_model.body is model.body and not model.is_peft_model:
        raise UsageError("ref_model is the model itself, so it would move. Pass None for a frozen copy.")
    if not hasattr(tokenizer, "eos_token_id"):
        raise UsageError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}.")


def _report_unused(model: Any, ref_model: Any, num_shared_layers: int | None, dataset: Any) -> None:
    messages = {
        "ref_model has no effect: a PEFT policy is its own reference, with adapters off.": (
            model.is_peft_model and ref_model is not None
        ),
        "num_shared_layers has no effect beside ref_model or a PEFT policy.": (
            num_shared_layers is not None and (model.is_peft_model or ref_model is not None)
        ),
        "There is no dataset, so no dataloader. Give each step exactly batch_size samples.": dataset is None,
    }
    for message in filter(messages.get, messages):
        warnings.warn(message, stacklevel=3)


def _average_gradients(model: nn.Module, group: Group) -> None:
    """Make a backward pass through a direct call of the model average its gradients over the processes."""
    queued: list[bool] = []

    def average() -> None:
        queued.clear()
        sum_gradients(model.parameters(), group)
        divide_gradients(list(model.parameters()), group.size)

    def queue(_: Tensor) -> None:
        if not queued:
            queued.append(True)
            torch.autograd.Variable._execution_engine.queue_callback(average)

    def watch(_: nn.Module, args: Any, outputs: Any) -> None:
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(queue)

    model.register_forward_hook(watch)


def _is_twin(reference: PreTrainedModelWrapper, model: PreTrainedModelWrapper) -> bool:
    """Whether it shares weights with the model, and still equals it in the others."""
    pairs = list(zip(reference.body.parameters(), model.body.parameters(), strict=False))
    return any(a is b for a, b in pairs) and all(a is b or torch.equal(a, b) for a, b in pairs)


def _wrapped_like(model: PreTrainedModelWrapper, body: Any) -> PreTrainedModelWrapper:
    twin = copy.deepcopy(model, {id(model.body): body, id(model.whole_copy): []})
    twin.v_head.requires_grad_(False)
    return twin


def _accelerator(config: PPOConfig) -> Any:
    refuse_unknown(
        config.project_kwargs, inspect.signature(ProjectConfiguration).parameters, "project_kwargs"
    )
    project = ProjectConfiguration(**config.project_kwargs)
    options = {"project_config": project, **config.accelerator_kwargs}
    folder = options["project_config"].logging_dir or options.get("project_dir")
    if config.log_with == "tensorboard" and not folder:
        raise UsageError("log_with='tensorboard' needs project_kwargs={'logging_dir': ...}.")
    return make_accelerator(config.log_with, options)
