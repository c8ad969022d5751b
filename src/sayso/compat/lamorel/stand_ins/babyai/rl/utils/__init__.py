"""The record in which GLAM keeps a rollout."""

from typing import Any


class DictList(dict):
    """Columns by attribute or name. Any other index picks rows from every column."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, column: Any) -> None:
        self[name] = column

    def __len__(self) -> int:
        """The number of rows."""
        return len(next(iter(self.values()), ()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return super().__getitem__(index)
        return DictList({name: column[index] for name, column in self.items()})
