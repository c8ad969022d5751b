"""The optimisers and schedules that a config can name."""

from typing import Any

import torch
from torch.optim import lr_scheduler

from sayso.compat.classic.engine import Engine
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.errors import UsageError
from sayso.importing import import_extra
from sayso.model.adapters import import_bitsandbytes
from sayso.model.gradients import make_optimizer

OPTIMIZERS = {
    "adam": "Adam",
    "adamw": "AdamW",
    "sgd": "SGD",
    "adam_8bit_bnb": "Adam8bit",
    "adamw_8bit_bnb": "AdamW8bit",
}
SCHEDULERS = {"cosine_annealing": lr_scheduler.CosineAnnealingLR, "linear": lr_scheduler.LinearLR}


def build_optimizer(config: TRLConfig, engine: Engine) -> tuple[torch.optim.Optimizer, Any]:
    """The optimiser and its scheduler."""
    name, library = config.optimizer.name, torch.optim
    if name.endswith("_bnb"):
        import_bitsandbytes()
        library = import_extra("bitsandbytes", "quantize").optim
    try:
        optimizer = make_optimizer(
            engine.model.parameters(), getattr(library, OPTIMIZERS[name]), **config.optimizer.kwargs
        )
        scheduler = SCHEDULERS[config.scheduler.name](optimizer, **config.scheduler.kwargs)
    except (TypeError, ValueError) as error:
        raise UsageError(f"optimizer.kwargs or scheduler.kwargs: {error}") from error
    return engine.adopt(optimizer), scheduler
