"""The checks that scripts make before they choose a device or a library."""

from functools import partial
from importlib.util import find_spec

from accelerate.utils import compare_versions, is_npu_available, is_peft_available, is_xpu_available


def _is_installed(module: str) -> bool:
    return find_spec(module) is not None


is_bitsandbytes_available = partial(_is_installed, "bitsandbytes")
is_diffusers_available = partial(_is_installed, "diffusers")
is_liger_kernel_available = partial(_is_installed, "liger_kernel")
is_llmblender_available = partial(_is_installed, "llm_blender")
is_openai_available = partial(_is_installed, "openai")
is_pil_available = partial(_is_installed, "PIL")
is_rich_available = partial(_is_installed, "rich")
is_torchvision_available = partial(_is_installed, "torchvision")
is_unsloth_available = partial(_is_installed, "unsloth")
is_wandb_available = partial(_is_installed, "wandb")
is_accelerate_greater_20_0 = partial(compare_versions, "accelerate", ">=", "0.20")
is_torch_greater_2_0 = partial(compare_versions, "torch", ">=", "2.0")
is_transformers_greater_than = partial(compare_versions, "transformers", ">")

__all__ = ["is_npu_available", "is_peft_available", "is_xpu_available"]
__all__ += [name for name in dir() if name.startswith("is_") and name not in __all__]
