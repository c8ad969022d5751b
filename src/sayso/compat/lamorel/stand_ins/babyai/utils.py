"""Summaries for logs."""

from typing import Any

import numpy as np


def synthesize(values: Any) -> dict[str, Any]:
    return {"mean": np.mean(values), "std": np.std(values), "min": np.min(values), "max": np.max(values)}
