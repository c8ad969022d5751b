from importlib import metadata

import pytest

from sayso.commands import doctor
from sayso.distributed.failure import WorkerError


@pytest.mark.slow
def test_the_doctor_reports_versions_devices_and_a_real_exchange():
    rows = dict(doctor.diagnose())
    assert rows["torch"] == metadata.version("torch")
    assert rows["device"].startswith("cpu: ")
    assert rows["precision"].split()[0] in ("float32", "bfloat16")
    assert rows["exchange"].startswith("ok: two processes")


def test_a_failed_exchange_is_a_row_and_not_an_error(monkeypatch):
    def fail(*_, **__):
        raise WorkerError("Traceback\nWorker 1 raised OSError: no sockets")

    monkeypatch.setattr(doctor, "run_workers", fail)
    assert dict(doctor.diagnose())["exchange"] == "failed: Worker 1 raised OSError: no sockets"
