import sys

import projects
import pytest


@pytest.fixture
def project(tmp_path, monkeypatch, no_report):
    """An empty working directory, to which a test adds modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within a second would go unseen
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    made = projects.Project()
    yield made
    made.forget()
