"""Pickling work and results for other processes."""

import copyreg
import functools
import io
import pickle
import sys
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from sayso.errors import UsageError


def pack(work: Any) -> bytes:
    """Pickle a job, including closures and code that a worker could not import."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(work)
    except Exception as error:
        raise UsageError(
            f"A function or its arguments cannot be sent to the worker processes: {error}. "
            "They must not refer to open files, locks, connections or a pool."
        ) from error
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, which here also sends by value any code whose module was loaded by its path."""

    def reducer_override(self, obj: Any) -> Any:
        # A model that has once returned its hidden states keeps hooks that refer to a global of this type.
        capturing = sys.modules.get("transformers.utils.output_capturing")
        if capturing and isinstance(obj, capturing.CompileableContextVar):
            return getattr, (capturing, next(name for name, value in vars(capturing).items() if value is obj))
        module = sys.modules.get(obj.__module__) if isinstance(obj, FunctionType | type) else None
        if module and getattr(module, "__file__", None) and not _importable(module.__name__.split(".")[0]):
            cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(obj)


@functools.cache
def _importable(package: str) -> bool:
    return package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path)


def pack_result(result: Any) -> bytes:
    """Pickle a result with its tensors as arrays. torch's own pickles hold all the storage behind a view."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(result)
    return buffer.getvalue()


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    plain = tensor.detach().cpu()
    if plain.dtype == torch.bfloat16:  # which NumPy lacks
        return plain.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return _from_array, (plain.numpy(),)


def _from_array(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)
