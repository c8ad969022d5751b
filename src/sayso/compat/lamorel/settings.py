"""The settings of a run: `lamorel_args` in either version, and what the launcher tells its processes."""

import logging
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.lamorel.plugins import lamorel_logger
from sayso.compat.launch.files import VISIBLE
from sayso.errors import UsageError

TIMEOUT = 1800.0
MAX_PROCESSES = 4096
UNNAMED = "llm"  # the one model of v0.2

Count = Annotated[int, Field(ge=1, le=MAX_PROCESSES)]
Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(gt=0, le=1e8)]
Level = Annotated[
    Literal["notset", "debug", "info", "warn", "warning", "error", "fatal", "critical"],
    BeforeValidator(lambda name: str(name).lower()),
]
Device = Literal["cpu"] | NonNegativeInt


class Section(BaseModel):
    """A section of the config. It refuses unknown keys, and takes a null for the default."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())
    obsolete: ClassVar[tuple[str, ...]] = ()  # keys of another version, which users' files keep

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        refuse_unknown([key for key in given if key not in cls.obsolete], cls.model_fields, "sayso")
        for key in cls.obsolete:
            if given.get(key):
                lamorel_logger.warning("The key %s has no effect in this version's config.", key)
        return {key: value for key, value in given.items() if value is not None}


class GpuCleanup(Section):
    synchronize_gpus_after_scoring: bool = False
    empty_cuda_cache_after_scoring: bool = False


class Model(Section):
    model_path: str = "???"  # a script may fill it in before it builds its Caller
    model_type: Literal["causal", "seq2seq"] | None = None
    pretrained: bool = True
    minibatch_size: int = Field(default=32, ge=1)
    pre_encode_inputs: bool = False
    load_in_4bit: bool = False
    trust_remote_code: bool = False


class Parallelism(GpuCleanup):
    use_gpu: bool = False
    model_parallelism_size: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _size_is_for_gpus(cls, given: Any) -> Any:
        on_cpu = isinstance(given, Mapping) and not given.get("use_gpu")
        return {**given, "model_parallelism_size": 1} if on_cpu else given


class ModelV2(Model):
    seed: int = Field(default=42, ge=0, lt=2**32 - MAX_PROCESSES)
    parallelism: Parallelism = Parallelism()


class ModelV3(Model, GpuCleanup):
    obsolete = ("allow_subgraph_use_whith_gradient", "parallelism", "updater_args")

    handler: Literal["hf_llm"] = "hf_llm"
    constructor_kwargs: dict[str, Any] = {}
    pad_token_id: NonNegativeInt | None = None
    seed: int | None = Field(default=None, ge=0, lt=2**32 - MAX_PROCESSES)


class Accelerate(Section):
    """The flags of `accelerate launch` that mean something here."""

    config_file: str | None = None
    num_machines: Count | None = None
    machine_rank: NonNegativeInt | None = None
    main_process_ip: str | None = None
    main_process_port: Port | None = None
    num_processes: Any = None  # computed
    mixed_precision: Literal["no", False, "bf16", "fp16"] | None = None  # YAML reads a bare no as false
    gpu_ids: str | int | list[int] | None = None
    cpu: bool | None = None
    num_cpu_threads_per_process: Count | None = None
    multi_gpu: bool = True
    same_network: bool = True
    rdzv_backend: Literal["static"] = "static"
    dynamo_backend: Literal["no", False] = "no"
    monitor_interval: float | None = None
    debug: bool = False
    quiet: bool = False
    max_restarts: Literal[0] = 0
    use_deepspeed: Literal[False] = False
    use_fsdp: Literal[False] = False


class ProcessesV2(Section):
    n_rl_processes: Count = 1
    n_llm_processes: int = Field(default=1, ge=0, le=MAX_PROCESSES)


class Ddp(Section):
    """These only tune DistributedDataParallel's exchange. Here any parameter may be unused in any pass."""

    find_unused_parameters: bool = True
    static_graph: bool = False
    gradient_as_bucket_view: bool = False
    bucket_cap_mb: float | None = None


class Replicas(Section):
    n_processes: Count = 1
    devices_per_process: list[Device | list[Device]] | Literal["cpu"] = "cpu"
    ddp_kwargs: Ddp = Ddp()


class Multinode(Section):
    main_process_ip: str | None = None
    main_process_port: Port | None = None
    experiment_id: str | int | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _unset(cls, value: Any) -> Any:
        """Take Hydra's `???` for absent: these keys are needed only with `multinode`."""
        return None if value == "???" else value


class ProcessesV3(Section):
    n_rl_processes: Count = 1
    llm_processes: dict[str, Replicas] = {}
    backend: Literal["gloo", "nccl"] = "gloo"
    init_timeout: Seconds = 120
    timeout: Seconds = TIMEOUT
    multinode: bool = False
    multinode_args: Multinode = Multinode()


class Common(Section):
    log_level: Level = "info"

    def apply_log_level(self) -> None:
        lamorel_logger.setLevel(logging.getLevelNamesMapping()[self.log_level.upper()])


class SettingsV2(Common):
    obsolete = ("updater_args",)

    gloo_timeout: Seconds | None = None
    allow_subgraph_use_whith_gradient: bool = True
    distributed_setup_args: ProcessesV2 = ProcessesV2()
    accelerate_args: Accelerate = Accelerate()
    llm_args: ModelV2 = ModelV2()

    @property
    def timeout(self) -> float:
        return self.gloo_timeout or TIMEOUT

    @property
    def replicas(self) -> dict[str, int]:
        return {UNNAMED: self.distributed_setup_args.n_llm_processes}


class SettingsV3(Common):
    obsolete = ("accelerate_args", "allow_subgraph_use_whith_gradient", "gloo_timeout", "updater_args")

    distributed_setup_args: ProcessesV3 = ProcessesV3()
    llm_configs: dict[str, ModelV3] = {}

    @model_validator(mode="after")
    def _every_model_is_described(self) -> "SettingsV3":
        for name, replicas in self.distributed_setup_args.llm_processes.items():
            if name not in self.llm_configs:
                raise UsageError(
                    f"llm_processes names {name!r}, but llm_configs has {list(self.llm_configs)}."
                )
            if (
                replicas.devices_per_process != "cpu"
                and len(replicas.devices_per_process) < replicas.n_processes
            ):
                raise UsageError(
                    f"llm_processes.{name}.devices_per_process needs an entry for each of the "
                    f"{replicas.n_processes} processes, but has {len(replicas.devices_per_process)}."
                )
        return self

    @property
    def timeout(self) -> float:
        return self.distributed_setup_args.timeout

    @property
    def replicas(self) -> dict[str, int]:
        return {name: each.n_processes for name, each in self.distributed_setup_args.llm_processes.items()}


Settings = SettingsV2 | SettingsV3


def read_settings(config: Any) -> Settings:
    """Check `lamorel_args`. It is v0.3 if it has `llm_configs`, and else v0.2."""
    try:
        given = OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config
    except OmegaConfBaseException as error:
        raise UsageError(f"lamorel_args cannot be read: {error}") from None
    if not isinstance(given, Mapping) or not {"llm_args", "llm_configs"} & set(given):
        raise UsageError(
            "Expected the config's lamorel_args section, which holds llm_args (v0.2) or llm_configs (v0.3)."
        )
    try:
        return (
            SettingsV3.model_validate(given) if "llm_configs" in given else SettingsV2.model_validate(given)
        )
    except ValidationError as error:
        raise UsageError(_describe(error.errors()[0])) from None


def _describe(fault: Mapping[str, Any]) -> str:
    # A union's members appear in the path, by the names of their types.
    steps = [str(step) for step in fault["loc"] if "[" not in str(step)]
    key = ".".join(["lamorel_args", *steps])
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}"
    return f"{key} is {fault['input']!r}. {fault['msg']}."


def model_ranks(settings: Settings) -> dict[str, range]:
    """The ranks of each model's LLM processes. They follow those of the RL processes."""
    ranks, first = {}, settings.distributed_setup_args.n_rl_processes
    for name, count in settings.replicas.items():
        ranks[name] = range(first, first + count)
        first += count
    return ranks


def process_count(settings: Settings) -> int:
    return settings.distributed_setup_args.n_rl_processes + sum(settings.replicas.values())


class LaunchInfo(BaseModel, frozen=True):
    """What the launcher tells the processes that it starts, through an environment variable."""

    start_folder: str = Field(default_factory=os.getcwd)  # where the user ran the launcher
    visible_gpus: str | None = Field(default_factory=lambda: os.environ.get(VISIBLE))
    join_timeout: float = TIMEOUT
    advice: str = ""  # what to do if the other launchers do not join; empty where there are none
    experiment: str = ""

    def variables(self) -> dict[str, str]:
        return {"SAYSO_LAMOREL": self.model_dump_json()}

    @classmethod
    def read(cls) -> "LaunchInfo":
        return cls.model_validate_json(os.environ.get("SAYSO_LAMOREL", "{}"))
