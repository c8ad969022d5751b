"""trlx's interface. docs/trlx.md describes it."""

from sayso.compat import names as _names
from sayso.compat.trlx import helpers, logging, trlx
from sayso.compat.trlx.data import configs, default_configs
from sayso.compat.trlx.models import base, modeling_ilql, modeling_ppo
from sayso.compat.trlx.trainer import (
    accelerate_ilql_trainer,
    accelerate_ppo_trainer,
    accelerate_rft_trainer,
    accelerate_sft_trainer,
)
from sayso.compat.trlx.trlx import train

__all__ = ["logging", "train"]

_names.publish(
    __name__,
    [
        *(helpers, logging, trlx, configs, default_configs, base, modeling_ilql, modeling_ppo),
        *(accelerate_ilql_trainer, accelerate_ppo_trainer, accelerate_rft_trainer, accelerate_sft_trainer),
    ],
)
