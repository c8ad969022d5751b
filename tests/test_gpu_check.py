"""`make gpu-check`, on the tiny shapes that it takes where there is no GPU."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu_check(monkeypatch, no_report):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("gpu_check")


@pytest.mark.parametrize("name", ["0.6B", "8B", "hybrid", "T5"])
def test_every_check_passes(gpu_check, name, capsys):
    assert gpu_check.main([name]) == 0
    assert capsys.readouterr().out.count("| ok |") == len(gpu_check.CHECKS)


def test_it_goes_on_past_a_check_that_fails(gpu_check, monkeypatch, capsys):
    plain = gpu_check.plain_logprobs
    monkeypatch.setattr(gpu_check, "plain_logprobs", lambda *args: plain(*args) + 1e-3)
    monkeypatch.setattr(gpu_check, "CHECKS", (gpu_check.exact_in_float32, gpu_check.update_speed))
    assert gpu_check.main(["0.6B"]) == 1
    assert [row.split(" | ")[2] for row in capsys.readouterr().out.splitlines()] == ["FAILED", "ok"]
