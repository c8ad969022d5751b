import pytest


@pytest.fixture(autouse=True)
def no_report(no_report):
    """For every test in this folder."""
