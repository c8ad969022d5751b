"""`make test EXHAUSTIVE=1` adds the slow cases that `make test` has no time for."""

import os

import pytest

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))
exhaustive = pytest.mark.skipif(not EXHAUSTIVE, reason="slow: it runs with EXHAUSTIVE=1")
