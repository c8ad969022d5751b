"""The checks that scripts make before they choose a device."""

from accelerate.utils import is_npu_available, is_peft_available, is_xpu_available

__all__ = ["is_npu_available", "is_peft_available", "is_xpu_available"]
