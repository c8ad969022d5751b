"""`python -m lamorel_launcher.launch`: a Hydra application that runs a script in every process."""

import argparse
import os
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from sayso.compat.lamorel.gpus import assign_gpus
from sayso.compat.lamorel.handover import Handover
from sayso.compat.lamorel.machines import Part, part_v2, part_v3
from sayso.compat.lamorel.plugins import lamorel_logger
from sayso.compat.lamorel.settings import Settings, SettingsV2, process_count, read_settings
from sayso.distributed.launch import run_script
from sayso.errors import SaysoError, UsageError
from sayso.importing import import_extra

_USAGE = "python -m lamorel_launcher.launch --config-path DIR --config-name NAME rl_script_args.path=SCRIPT"


def main() -> None:
    # Asking about GPUs must not start CUDA, or a later CUDA_VISIBLE_DEVICES would come too late.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        _start_hydra()
    except (SaysoError, KeyboardInterrupt) as error:
        _exit(error)


def _start_hydra() -> None:
    hydra = import_extra("hydra", "lamorel")
    parser = argparse.ArgumentParser(allow_abbrev=False, usage=_USAGE)
    parser.add_argument("--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    given, rest = parser.parse_known_args()
    if given.config_path is None or given.config_name is None:
        raise UsageError(f"Give a config's folder and name: {_USAGE}")
    folder = Path(given.config_path).expanduser().absolute()
    name = given.config_name.removesuffix(".yaml")
    if not (folder / f"{name}.yaml").is_file():
        raise UsageError(f"There is no config {folder / name}.yaml.")
    flags = [f"--config-path={folder}", f"--config-name={name}"]
    sys.argv[1:] = [*flags, *rest]

    def launch(config: Any) -> None:
        try:
            _launch(config, folder, flags)
        except SaysoError as error:  # Hydra would add a traceback
            _exit(error)

    # Scripts name no version_base, so their configs are read by the laxer rules of 1.1.
    warnings.filterwarnings("ignore", "Future Hydra versions will no longer change working directory")
    with warnings.catch_warnings(action="ignore"):
        application = hydra.main(version_base="1.1", config_path=None)(launch)
    application()


def _exit(error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        sys.exit(130)
    print(error, file=sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else getattr(error, "status", 1))


def _launch(config: Any, folder: Path, flags: list[str]) -> None:
    from hydra.core.hydra_config import HydraConfig

    hydra = HydraConfig.get()
    os.chdir(hydra.runtime.cwd)  # the rules of 1.1 have moved to the output folder
    settings = read_settings(config.get("lamorel_args"))
    settings.apply_log_level()
    script = _script(config, Path(hydra.runtime.cwd))
    as_typed: Any = OmegaConf.to_container(hydra.overrides, resolve=False)
    own = [override for override in as_typed["hydra"] if not override.startswith(("hydra.mode", "hydra.run"))]
    arguments = [script, *as_typed["task"], *own, "hydra.run.dir=."]
    with ExitStack() as held:
        if isinstance(settings, SettingsV2):
            part = part_v2(settings, folder)
            arguments.append(f"++lamorel_args.accelerate_args.num_processes={process_count(settings)}")
        else:
            part = part_v3(settings, held)
        os.environ.update(part.variables)
        assign_gpus(settings, part.ranks)
        if part.advice:
            others = [rank for rank in range(process_count(settings)) if rank not in part.ranks]
            message = "This launcher starts the ranks %s, and waits up to %g s for the ranks %s. %s"
            lamorel_logger.warning(message, list(part.ranks), part.timeout, others, part.advice)
        run_script(
            ["-m", "sayso.compat.lamorel.run", *arguments, *flags],
            workers=len(part.ranks),
            variables=_variables(settings, part, hydra.runtime.cwd),
            rendezvous=part.rendezvous,
            cwd=hydra.runtime.output_dir,
        )


def _script(config: Any, start: Path) -> str:
    path = OmegaConf.select(config, "rl_script_args.path")
    if not path:
        raise UsageError("Name the script to run: rl_script_args.path=SCRIPT")
    script = start / Path(str(path)).expanduser()
    if not script.is_file():
        raise UsageError(f"rl_script_args.path: there is no script {script}.")
    return str(script)


def _variables(settings: Settings, part: Part, start: str) -> list[dict[str, str]]:
    """The environment of each process."""
    given = Handover(
        start=start, meeting_timeout=part.timeout, advice=part.advice, experiment=part.experiment
    )
    common = given.variables() | {"HYDRA_FULL_ERROR": "1"}  # else Hydra would turn an error into a bare exit
    if not torch.cuda.device_count():  # else a script's Accelerator would not see the other processes
        common["ACCELERATE_USE_CPU"] = "true"
    if "OMP_NUM_THREADS" in os.environ:
        return [common] * len(part.ranks)
    # The two kinds take turns, so each kind divides all of the cores.
    is_rl = [rank < settings.distributed_setup_args.n_rl_processes for rank in part.ranks]
    return [
        common | {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // is_rl.count(kind), 1))}
        for kind in is_rl
    ]
