"""What every section of a trlx config can do."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Self

from sayso.compat.classic.checks import field_names, refuse_unknown
from sayso.errors import UsageError


@dataclass
class Section:
    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        refuse_unknown(config, field_names(cls), cls.__name__)
        for field in fields(cls):
            if field.name not in config and field.default is MISSING and field.default_factory is MISSING:
                raise UsageError(f"{cls.__name__} needs {field.name!r}.")
        return cls(**config)
