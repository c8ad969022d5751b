"""A tensor and a dict whose contents are computed when a head reads them."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sayso.errors import UsageError

_DESCRIBE = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cpu", "is_cuda"}
_CONVERT = {"to", "float", "cpu", "contiguous"}


class LazyTensor(Tensor):
    """[rows, positions, features]. An index computes the cells that it picks, and any other use all."""

    cells: Tensor  # [rows, positions], the number of each cell
    read: Callable[[Tensor], Tensor]  # from numbers [...] to values [..., features]
    whole: Tensor | None = None

    @staticmethod
    def of(cells: Tensor, like: Tensor, read: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """`like` has the features, type and device of the values."""
        blank = like.new_full((), torch.nan).requires_grad_(torch.is_grad_enabled())
        if blank.requires_grad:
            blank.register_hook(_refuse_gradient)
        lazy: Any = blank.expand(*cells.shape, like.shape[-1]).as_subclass(LazyTensor)
        lazy.cells, lazy.read = cells, read
        return lazy

    def computed(self) -> Tensor:
        if self.whole is None:
            self.whole = self.read(self.cells)
        return self.whole

    def _picked(self, index: Any) -> Tensor:
        if self.whole is not None:
            return self.whole[index]
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(part is None or isinstance(part, bool) for part in parts):
            return self.computed()[index]
        *leading, features = _index_on_cpu(parts, self.ndim)
        if not isinstance(features, slice | int):  # single elements, such as some tokens' logits
            numbers = (self.cells[..., None], torch.arange(self.shape[-1]))
            cells, features = (each.expand(self.shape)[(*leading, features)] for each in numbers)
            distinct, places = cells.unique(return_inverse=True)
            return self.read(distinct)[places, features]
        cells = self.cells[tuple(leading)]
        if self.ndim == 3 and isinstance(index, int):  # one row, of which a second index will pick
            return LazyTensor.of(cells, torch.empty(self.shape[-1:], **self._kind()), self.read)
        if torch.equal(cells, self.cells):  # a view, through which a head may write
            return self.computed()[index]
        return self.read(cells)[..., features]

    def _kind(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "device": self.device}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self = kwargs or {}, next(iter(args), None)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if isinstance(self, cls):
            if name in _DESCRIBE:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name == "__getitem__":
                return self._picked(args[1])
            if (
                name in _CONVERT
                and func(empty := torch.empty(0, **self._kind()), *args[1:], **kwargs) is empty
            ):
                return self
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)


def _index_on_cpu(parts: list[Any], ndim: int) -> list[Any]:
    """The index with an entry for every dimension. A mask's one entry stands for several."""
    spanned = sum(part.ndim if str(getattr(part, "dtype", "")).endswith("bool") else 1 for part in parts)
    dots = next((place for place, part in enumerate(parts) if part is ...), None)
    before, after = (parts, []) if dots is None else (parts[:dots], parts[dots + 1 :])
    filled = [*before, *[slice(None)] * (ndim - spanned + (dots is not None)), *after]
    return [part.cpu() if isinstance(part, Tensor) else part for part in filled]


def _refuse_gradient(_: Tensor) -> None:
    raise UsageError(
        "A head passed one of the model's outputs whole to an autograd function, which would lose its "
        "gradient. Index the output first, or pass its clone()."
    )


class LazyDict(UserDict):
    """A value that is a function is called when it is read. Like transformers' outputs, it has attributes."""

    def __getitem__(self, key: Any) -> Any:
        value = self.data[key if isinstance(key, str) else list(self.data)[key]]
        return value() if callable(value) else value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("data", ()):
            raise AttributeError(name)
        return self[name]
