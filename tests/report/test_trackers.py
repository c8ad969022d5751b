import json
import sys

import pytest
from written_runs import updates, write_run

from sayso import UsageError
from sayso.report.trackers import check_trackers, open_trackers


def log_updates(name, folder, losses, first):
    with open_trackers([name], folder, {"optimizer": {"lr": 0.5}, "updates": first + 2}, first) as track:
        for update, loss in enumerate(losses, first):
            track({"update": update, "loss": loss, "return": None})


def test_tensorboard_goes_on_from_the_checkpoint_with_no_update_doubled(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    log_updates("tensorboard", tmp_path, [1.0, 2.0, 99.0], first=1)
    log_updates("tensorboard", tmp_path, [3.0, 4.0], first=3)
    found = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert found.Tags()["scalars"] == ["loss"]
    assert [(each.step, each.value) for each in found.Scalars("loss")] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_success_stays_undefined_for_a_tracker_across_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lines = updates([0.0] * 3, policy_success=0.0)
    lines[0] |= {"policy_return": 0.4, "policy_success": None, "has_success": False}
    run = write_run(tmp_path / "run", lines[:2])
    for first, logged in [(1, lines[:2]), (3, lines[2:])]:
        with open_trackers(["tensorboard"], run, {}, first) as track:
            for line in logged:
                track(line)
    found = events.EventAccumulator(str(run / "tensorboard")).Reload()
    assert (len(found.Scalars("return")), "success" in found.Tags()["scalars"]) == (3, False)


def wandb_records(path):
    """The records of an offline run's file, which is a LevelDB log: one block, at this size."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7:end])
        rest = rest[end:]


def test_wandb_offline_continues_one_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    records = []
    try:
        for folder, losses, first in [("run", [1.0, 2.0], 1), ("run", [3.0], 3), ("other", [], 1)]:
            log_updates("wandb", tmp_path / folder, losses, first)
            (file,) = (tmp_path / folder).glob("wandb/latest-run/*.wandb")
            records += wandb_records(file)
    finally:
        wandb.teardown()
    begun, resumed, other = [record.run for record in records if record.HasField("run")]
    assert begun.run_id == resumed.run_id != other.run_id
    assert {item.key: json.loads(item.value_json) for item in begun.config.update}["optimizer"] == {"lr": 0.5}
    history = [record.history for record in records if record.HasField("history")]
    losses = [
        (row.step.num, float(item.value_json))
        for row in history
        for item in row.item
        if "loss" in (item.key, *item.nested_key)
    ]
    assert losses == [(1, 1), (2, 2), (3, 3)]


def test_wandb_that_cannot_start_gives_one_message(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")

    def refuse(**options):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", refuse)
    with pytest.raises(UsageError, match=r"No API key.*WANDB_MODE=offline"):
        log_updates("wandb", tmp_path, [], 1)


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_extra_is_named_even_beside_a_folder_of_its_logs(name, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    (tmp_path / name).mkdir()
    with pytest.raises(UsageError, match=rf"\[{name}\] extra"):
        check_trackers([name])
