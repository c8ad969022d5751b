"""Runs a script with `import trl` or `import trlx` meaning sayso's, in this process only.

python -m sayso.compat.launch.run NAME script.py [args]
"""

import importlib
import os
import pkgutil
import sys
from contextlib import AbstractContextManager

import torch.distributed as dist

from sayso.compat.classic.engine import TIMEOUT
from sayso.compat.classic.loading import translate_all_loading
from sayso.compat.removed_apis import restore_removed_apis
from sayso.distributed.group import join
from sayso.distributed.worker import run_as_main
from sayso.errors import SaysoError, UsageError
from sayso.model.packing.patches import Patch, patched

NAMES = ("trl", "trlx")


def stand_in(name: str) -> None:
    """Register our package and all its submodules under the original's name."""
    package = importlib.import_module(f"sayso.compat.{name}")
    sys.modules[name] = package
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        sys.modules[found.name.removeprefix("sayso.compat.")] = importlib.import_module(found.name)


def _kept_group() -> AbstractContextManager[None]:
    """The script finds the process group made, and may still ask to make it and to end it."""
    destroy = dist.destroy_process_group

    def destroy_own(group: dist.ProcessGroup | None = None) -> None:
        if group not in (None, dist.group.WORLD):
            destroy(group)

    patches: list[Patch] = [
        (dist, "init_process_group", lambda *_, **__: None),
        (dist, "destroy_process_group", destroy_own),
    ]
    return patched(patches if dist.is_initialized() else [])


def run(arguments: list[str]) -> None:
    if len(arguments) < 2 or arguments[0] not in NAMES:
        raise UsageError(f"Give one of {' and '.join(NAMES)}, then a script and its arguments.")
    name, script = arguments[:2]
    if not os.path.isfile(script):
        raise UsageError(f"The script {script} does not exist.")
    # Asking about GPUs must not start CUDA, or the script's own CUDA_VISIBLE_DEVICES would come too late.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    stand_in(name)
    restore_removed_apis()
    translate_all_loading()
    with join(TIMEOUT), _kept_group():  # so that an error in one process is reported as that error
        run_as_main(arguments[1:])


if __name__ == "__main__":
    try:
        run(sys.argv[1:])
    except SaysoError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
