from . import utils
from .utils import DictList

__all__ = ["DictList", "utils"]
