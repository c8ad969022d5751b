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
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(work)
    except Exception as error:
        advice = "Keep files, locks, connections and the pool itself out of it"
        raise UsageError(f"The work cannot be sent to other processes: {error}. {advice}.") from error
    return buffer.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Also sends code from a module that was loaded by its path, which a worker could not import."""

    def reducer_override(self, obj: Any) -> Any:
        # A model that has once returned its hidden states keeps hooks that refer to this global.
        if type(obj).__name__ == "CompileableContextVar":
            home = sys.modules[type(obj).__module__]
            return getattr, (home, next(name for name, value in vars(home).items() if value is obj))
        module = sys.modules.get(obj.__module__) if isinstance(obj, FunctionType | type) else None
        if module and getattr(module, "__file__", None) and not _importable(module.__name__.split(".")[0]):
            cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(obj)


@functools.cache
def _importable(package: str) -> bool:
    return package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path)


def pack_result(result: Any) -> bytes:
    """Tensors travel as arrays: quicker than torch's pickles, which hold all the storage behind a view."""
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
