"""Classic TRL's PPO interface, 0.7 to 0.11.4. docs/trl.md describes it."""

from sayso.compat import names as _names
from sayso.compat.trl import core, helpers, import_utils, models, ppo_config, ppo_trainer
from sayso.compat.trl.core import set_seed
from sayso.compat.trl.helpers import BestOfNSampler
from sayso.compat.trl.import_utils import is_npu_available, is_peft_available, is_xpu_available
from sayso.compat.trl.models import (
    AutoModelForCausalLMWithValueHead,
    AutoModelForSeq2SeqLMWithValueHead,
    PreTrainedModelWrapper,
    create_reference_model,
)
from sayso.compat.trl.ppo_config import PPOConfig
from sayso.compat.trl.ppo_trainer import PPOTrainer

__version__ = "0.11.4"  # of the interface, for scripts that check
__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "BestOfNSampler",
    "PPOConfig",
    "PPOTrainer",
    "PreTrainedModelWrapper",
    "create_reference_model",
    "is_npu_available",
    "is_peft_available",
    "is_xpu_available",
    "set_seed",
]

_names.publish(__name__, [core, helpers, import_utils, models, ppo_config, ppo_trainer])
core.__class__ = _names.Sealed
