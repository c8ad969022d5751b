"""Running a TRL or trlx script's policy and reference as LanguageModels, on all the launch's processes."""

import atexit
import copy
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.classic.headed import HeadedModel
from sayso.compat.classic.sampling import Guide, Ids, Job, Settings, write, write_with_transformers
from sayso.compat.classic.tracking import require_tracker
from sayso.compat.launch.files import LaunchSettings, launch_settings
from sayso.compat.names import refuse_overrides
from sayso.distributed.group import Group, join
from sayso.distributed.parallel import parallelize
from sayso.distributed.tensors import full_tensor
from sayso.errors import UsageError
from sayso.model import GradientStep, LanguageModel, load
from sayso.model.adapters import require_trainable_adapter
from sayso.model.devices import choose_precision
from sayso.model.gradients import add_gradients, parameters_of
from sayso.model.parallel import local_calls

log = logging.getLogger("sayso")
T = TypeVar("T")
TIMEOUT = 1800.0  # torch's own default. A script may keep the others waiting while it prepares its data.


@functools.cache
def script_group() -> Group:
    """The script's process group. Scripts never close it, so it lasts as long as the process."""
    stack = ExitStack()

    @atexit.register
    def leave() -> None:
        error = getattr(sys, "last_value", None)
        stack.__exit__(error and type(error), error, None)

    return stack.enter_context(join(TIMEOUT))


def make_accelerator(tracker: str | None, options: Mapping[str, Any]) -> Any:
    """An Accelerator for the script's own calls, data loaders and trackers. It never wraps the policy."""
    plugins = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "log_with")
    known = [name for name in inspect.signature(Accelerator).parameters if name not in plugins]
    refuse_unknown(options, known, "accelerator_kwargs")
    require_tracker(tracker)
    script_group()
    return Accelerator(**{"cpu": not torch.accelerator.is_available(), "log_with": tracker, **options})


def _settings_for(launch: LaunchSettings, model: HeadedModel) -> LaunchSettings:
    """The launch's settings, without sharding for a quantised model, or for an adapter below ZeRO stage 3."""
    quantised = getattr(model.body, "is_quantized", False)
    if quantised and launch.shard and launch.reshard:
        log.warning("Quantised weights cannot be sharded, so every process keeps all of them.")
    if quantised or (model.is_peft_model and not launch.reshard):
        return launch.model_copy(update={"shard": False, "offload": False})
    return launch


class Engine:
    """Holds `lm`, `critic` and `reference`. Every process makes the same call to them, and does a share."""

    def __init__(
        self,
        model: HeadedModel,
        tokenizer: Any,
        accelerator: Any,
        heads: Mapping[str, nn.Module],
        *,
        reference: Any = None,
        critic: Any = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        """`reference` and `critic` are transformers models. The heads read the critic, if there is one."""
        model.require_whole("A new trainer")
        require_trainable_adapter(model.body)
        refuse_overrides(model)
        self.model, self.tokenizer, self.accelerator = model.eval(), tokenizer, accelerator
        self.group, self.launch = script_group(), _settings_for(launch_settings(), model)
        model.move_generation_settings()
        self.sharded = self.launch.shard and (self.group.size > 1 or self.launch.offload)
        if self.sharded and self.group.is_main:
            # Sharding puts new parameters into the model, which leaves the old ones to this copy.
            model.whole_copy.append(copy.deepcopy(model, {id(each): each for each in model.parameters()}))
        options = {"gradient_checkpointing": gradient_checkpointing}
        self.lm = self._load(model.body, heads={} if critic else heads, **options)
        self.critic = self._load(critic, heads=heads, **options) if critic else self.lm
        self.start = self.lm.network.start
        if reference is not None:
            self.reference = self._load(reference.requires_grad_(False).eval())
        for whole in model.whole_copy:
            lowered = self.launch.save_16bit and self.lm.precision == "bfloat16"
            whole.body.to("cpu", torch.bfloat16 if lowered else None)
        if self.sharded:
            model.body.save_pretrained = model.save_body  # its own would wait for the other processes

    def _load(self, body: Any, **options: Any) -> LanguageModel:
        launch, device = self.launch, self.accelerator.device
        placed = "cpu" if self.sharded else "auto" if getattr(body, "hf_device_map", None) else device
        lm = load(body, self.tokenizer, device=placed, precision=self._precision(body), **options)
        if self.sharded:
            lm.heads.to(device)
        sharding = {"shard": launch.shard, "offload": launch.offload, "reshard": launch.reshard}
        return parallelize(lm, self.group, device=device, **sharding)

    def _precision(self, body: Any) -> str:
        """float32, as in the originals, unless the launch or the script asks for less."""
        if self.launch.precision == "bfloat16" or self.accelerator.mixed_precision == "bf16":
            return "bfloat16"
        halved = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in body.parameters())
        if halved or self.launch.precision == "auto" or self.accelerator.mixed_precision == "fp16":
            return choose_precision("auto", [self.accelerator.device])
        return "float32"

    def take_reference(self) -> None:
        """Make the reference a frozen copy of the policy as it is now, with any adapter switched off."""
        self.reference = self.lm.reference()
        if self.model.is_peft_model:
            self.reference.model.base_model.disable_adapter_layers()

    def together(self, own: Sequence[Any], call: Callable[[list[Any]], list[T]]) -> list[T]:
        """Make one call on the items of all processes, and keep the results for this one's."""
        shares = self.group.gather(list(own))
        first = sum(map(len, shares[: self.group.rank]))
        return call([item for share in shares for item in share])[first : first + len(own)]

    def generate(
        self,
        prompts: Sequence[Ids],
        settings: Settings,
        *,
        most: Sequence[int | None] | None = None,
        seeds: Sequence[int] | None = None,
        reference: bool = False,
        guide: Guide | None = None,
    ) -> list[Ids]:
        """New tokens for this process's prompts. Only sharded weights need the other processes to call too.

        Args:
            most: each prompt's `max_new_tokens`, where it is not that of the settings.
            seeds: one for each prompt. By default torch's generator, which scripts seed, gives them.
        """
        lm = self.reference if reference else self.lm
        if seeds is None:
            # Scripts give every process the same seed.
            seeds = (torch.randint(2**62, (len(prompts),)) + self.group.rank).tolist()
        limits = most or [None] * len(prompts)
        jobs = [Job(p, settings.sampling(p, m), s) for p, m, s in zip(prompts, limits, seeds, strict=True)]
        if settings.needs_transformers and self.sharded:
            raise UsageError(
                f"The generation argument {min(settings.needs_transformers)} is not supported with "
                "sharded weights. If the model's generation config sets it, pass it as None."
            )
        if self.sharded:
            return self.together(jobs, lambda everyones: write(lm, everyones, guide))
        if settings.needs_transformers:
            return write_with_transformers(lm, jobs, settings.untranslated)
        with local_calls():
            return write(lm, jobs, guide)

    def adopt(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Point the optimiser at the shards, if there are any, and make it known to the accelerator."""
        if not self.sharded:
            self.accelerator.register_for_checkpointing(self.model, optimizer)
            return optimizer
        kind = type(optimizer)
        if kind.__name__ == "Adafactor" or kind.__module__.startswith("bitsandbytes"):
            raise UsageError(f"The optimiser {kind.__name__} cannot step sharded weights. Use AdamW.")
        self.lm.parallel.prepare_optimizer(optimizer)
        self.accelerator.register_save_state_pre_hook(self._save_model_alone)
        self.accelerator.register_load_state_pre_hook(
            lambda *_: self.model.require_whole("accelerator.load_state")
        )
        return optimizer

    def _save_model_alone(self, _models: Any, _weights: Any, folder: str) -> None:
        log.warning("With sharded weights, accelerator.save_state saves the model but not the optimiser.")
        self.model.save_pretrained(folder)

    def refresh_whole_copy(self) -> None:
        """Gather the trained shards in the main process, which can then save without the others."""
        if not self.sharded:
            return
        copies = [dict(whole.body.named_parameters()) for whole in self.model.whole_copy]
        for name, weight in self.model.body.named_parameters():
            if weight.requires_grad:
                with self.group.exchange():
                    values = full_tensor(weight)
                for whole in copies:
                    whole[name].data.copy_(values)


class Accumulation:
    """Steps the optimiser once `size` parts have added their gradients, each scaled by `share`.

    `clip` gives the largest norm of a gradient, which a script may change between steps.
    """

    def __init__(
        self, engine: Engine, optimizer: torch.optim.Optimizer, size: int, clip: Callable[[], float | None]
    ) -> None:
        self.optimizer, self.size, self.share = optimizer, size, 1 / size
        self.pending = 0
        self._engine, self._clip = engine, clip

    def groups(self, parts: Sequence[T]) -> Iterator[Sequence[T]]:
        """Runs of parts that belong to one step, and so can share a pass. Call `count` after each."""
        while parts:
            room = self.size - self.pending
            yield parts[:room]
            parts = parts[room:]

    def count(self, parts: int = 1) -> bool:
        """Record that these parts have added their gradients, and return whether they completed a step."""
        self.pending += parts
        if complete := self.pending >= self.size:
            self.flush()
        return complete

    def flush(self) -> None:
        """Step on the mean of the pending parts. Without a gradient, not even momentum moves a weight."""
        engine, trained = self._engine, parameters_of(self.optimizer)
        step = GradientStep(self.optimizer, self._clip(), engine.lm.parallel, engine.model)
        engine.accelerator.sync_gradients = True
        held = [parameter.grad for parameter in trained]
        step.apply(self.pending / self.size)
        add_gradients(trained, held)  # a script's optimiser clears them in its own way
        self.optimizer.zero_grad()
        self.pending = 0
        if step.stats["skipped"]:
            log.warning("A gradient was not finite, so its update was skipped.")
