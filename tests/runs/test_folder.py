"""A run touches only the files that it wrote, and starts again whenever it was stopped."""

import errno
import itertools
import os
from pathlib import Path

import pytest
import runs
from projects import ENVIRONMENT, train

import sayso
from sayso.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def _environment(project):
    project.write("mine", ENVIRONMENT, "def pay(env, action): return 1")


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("format: 1\nmine")


@pytest.mark.parametrize(
    "names",
    [
        ["notes.txt"],
        [".lock"],
        ["checkpoints/starting-run/model.pt"],
        ["checkpoints/update-000000/model.pt"],
        ["config.yaml", "checkpoints/unfinished/model.pt"],
        ["tensorboard/events"],
    ],
)
def test_a_folder_with_other_work_is_refused_and_left_alone(names):
    put(*(f"run/{name}" for name in names))
    before = runs.contents("run")
    with pytest.raises(sayso.UsageError, match="new or empty output"):
        train()
    assert runs.contents("run") == before


def test_a_copy_of_a_runs_settings_is_the_users_own():
    Path("other/checkpoints").mkdir(parents=True)
    text = (train() / "config.yaml").read_text() + "# mine"
    Path("other/config.yaml").write_text(text)
    with pytest.raises(sayso.UsageError, match=r"holds config\.yaml"):
        train(output="other")
    assert Path("other/config.yaml").read_text() == text


def test_the_output_of_the_command_itself_is_no_other_work():
    names = [f"run/{name}" for name in ("train.log", "slurm-123.out", "nohup.out", "job.e77", "stderr.txt")]
    put(*names)
    assert len(runs.metrics(train())) == 1
    assert all(Path(name).read_text().endswith("mine") for name in names)


def test_files_added_to_a_run_stay():
    train()
    names = ["checkpoints/update-000001/notes", "checkpoints/unfinished/a", "checkpoints/update-1/a", "notes"]
    put(*(f"run/{name}" for name in names))
    run = train("checkpoint.every=1", updates=4)
    assert all((run / name).exists() for name in names)
    assert RunFolder(run).checkpoints.updates() == [1, 4]


@pytest.mark.slow
def test_a_page_of_the_users_own_stays(monkeypatch, caplog):
    monkeypatch.setattr("sayso.report.write_report", sayso.report.page.write_report)
    put(train() / "report.html")
    assert (train(updates=2) / "report.html").read_text().endswith("mine")
    assert "report was not written" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_a_disk_that_fills_at_any_write_gives_one_message_and_the_run_goes_on(resumes, monkeypatch):
    for room in itertools.count():
        output, writes = f"run{room}", itertools.count()

        def fsync(descriptor, room=room, writes=writes):
            if next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if resumes:
            train(output=output)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            patch.setattr(
                "tempfile.TemporaryDirectory.cleanup", lambda self: self._finalizer.detach()
            )  # as a kill
            try:
                train(output=output, updates=2)
                break
            except sayso.SaysoError as error:
                assert "No space left" in str(error)  # noqa: PT017
        assert [line["update"] for line in runs.metrics(train(output=output, updates=2))] == [1, 2]
        assert not list(Path(output).rglob("*unfinished*"))
    assert room > 8


def test_a_run_works_under_the_file_rules_of_windows(gpt2_folder, monkeypatch):
    def strict(move):
        def moved(source, target, **options):
            mapped = Path("/proc/self/maps").read_text()
            if os.path.isdir(target) or (os.path.isdir(source) and f"{os.path.abspath(source)}/" in mapped):
                raise PermissionError(errno.EACCES, "Access is denied")
            return move(source, target, **options)

        return moved

    def open_files_only(path, flags, *more, opener=os.open, **options):
        if "dir_fd" not in options and os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return opener(path, flags, *more, **options)

    if not Path("/proc/self/maps").exists():
        pytest.skip("the imitation needs Linux")
    for name, replacement in [
        ("rename", strict(os.rename)),
        ("replace", strict(os.replace)),
        ("open", open_files_only),
    ]:
        monkeypatch.setattr(os, name, replacement)
    for updates in (1, 2):
        run = runs.train("run", gpt2_folder, {"updates": updates, "prompt.system": "日本"})
    Path("export").mkdir()
    assert (sayso.export(run, "export") / "sayso.json").exists()
    assert RunFolder(run).checkpoints.updates() == [2]
