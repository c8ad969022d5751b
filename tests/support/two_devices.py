"""Simulated GPUs: tensors stay on the CPU, but say that they are elsewhere, and refuse to mix."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


class SimulatedGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._homes = {}  # by storage, which is kept so that its address is never used again

    def home(self, tensor):
        return self._homes.get(tensor.untyped_storage()._cdata, (None, CPU))[1]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            home = self.home(args[0])
            return home if func.__self__.__name__ == "device" else home == CPU
        if name == "device" and len(args) == 1:
            return _device(args[0])
        if name in ("to", "cpu"):
            return self._move(*args, **({"device": CPU} if name == "cpu" else kwargs))
        if name in ("__get__", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"):
            return func(*args, **kwargs)
        if name == "numpy" and self.home(args[0]) != CPU:
            raise TypeError("can't convert a GPU tensor to numpy")
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if name in ("__getitem__", "__setitem__"):  # indices may be on the CPU
            given = [given[0], *(tensor for tensor in given if self.home(tensor) != CPU)]
        homes = {self.home(tensor) for tensor in given if tensor.dim() or self.home(tensor) != CPU}
        if len(homes) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {homes}")
        home = next(iter(homes), CPU)
        if kwargs.get("device") is not None:
            home, kwargs["device"] = _device(kwargs["device"]), CPU
        return self._settle(func(*args, **kwargs), home)

    def _move(self, tensor, *args, device=None, dtype=None, **_):
        for given in args:
            if isinstance(given, torch.Tensor):
                device, dtype = self.home(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                device = given
        home = self.home(tensor) if device is None else _device(device)
        return self._settle(tensor.to(dtype or tensor.dtype, copy=home != self.home(tensor)), home)

    def _settle(self, result, home):
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and home != CPU:
                self._homes[leaf.untyped_storage()._cdata] = leaf.untyped_storage(), home
        return result


def _device(name):
    return torch.device("cuda", name) if isinstance(name, int) else torch.device(name)


def simulate(monkeypatch):
    """Two GPUs with room for anything. Enter the result."""
    import accelerate

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("sayso.model.memory.available", lambda device: 10**9)
    monkeypatch.setattr(accelerate.utils, "get_max_memory", lambda: {0: 10**9, 1: 10**9, "cpu": 10**9})
    return SimulatedGpus()
