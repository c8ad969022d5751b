"""`PPOTrainer.step` against what trl 0.11.4 returned. tests/support/trl_steps.py records it."""

import json
from pathlib import Path

import numpy as np
import pytest
import trl_steps

from sayso.compat import trl

pytestmark = pytest.mark.slow

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "trl_0.11.4_steps.json").read_text())
# There one weight's first gradient cancels to less than Adam's epsilon, so rounding decides its step.
# The original itself misses its recording by 1e-4 on another CPU.
TOLERANCES = dict.fromkeys(trl_steps.CASES, 1e-4) | {"accumulated": 1e-3}


def cells(case):
    """Which [B, T - 1] cells hold a token, and which are trained. The original's others are noise."""
    queries, responses, masks = trl_steps.batch(case, original=False)
    masks = [list(mask) for mask in masks or [[1] * len(row) for row in responses]]
    rows = [
        (mask if case == "seq2seq" else [0] * len(q) + mask)[1:]
        for q, mask in zip(queries, masks, strict=True)
    ]
    width = max(map(len, rows))
    real = np.array([np.arange(width) < len(row) for row in rows])
    return real, np.array([row + [0] * (width - len(row)) for row in rows], bool)


@pytest.mark.parametrize("case", trl_steps.CASES)
@pytest.mark.parametrize("subclass", [None, trl_steps.own_loss, trl_steps.own_update])
def test_two_steps_give_the_originals_statistics(case, subclass):
    real, trained = cells(case)
    for found, expected in zip(
        trl_steps.statistics(trl, case, subclass and subclass(trl)), RECORDED[case], strict=True
    ):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert isinstance(found[key], np.ndarray if isinstance(value, list) else float), key
            assert np.shape(found[key]) == np.shape(value), key
            kept = real if key.endswith("logprobs") else ...
            if key in ("ppo/policy/ratio", "ppo/policy/advantages"):
                kept = np.resize(trained, len(value))
            if not key.startswith("time/"):
                np.testing.assert_allclose(
                    np.array(found[key])[kept], np.array(value)[kept], 0, TOLERANCES[case], err_msg=key
                )
