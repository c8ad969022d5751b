"""Summaries for logs."""

from typing import Any

import numpy as np


def synthesize(values: Any) -> dict[str, Any]:
    """An empty list gives NaN."""
    values = values if len(values) else [np.nan]
    return {"mean": np.mean(values), "std": np.std(values), "min": np.min(values), "max": np.max(values)}
