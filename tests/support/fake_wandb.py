"""A fixture that stands in for wandb, so that no test reaches its servers."""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import pytest


@pytest.fixture
def fake_wandb(monkeypatch):
    wandb = MagicMock(__spec__=ModuleSpec("wandb", None))
    wandb.errors.UsageError = type("UsageError", (Exception,), {})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb
