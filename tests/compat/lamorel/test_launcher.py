"""Scripts under `python -m lamorel_launcher.launch`."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lamorel_runs import config_v2
from omegaconf import OmegaConf
from processes import alive, recorded_pids

from sayso.compat.lamorel import launcher

SCRIPTS = Path(__file__).with_name("scripts")
EXAMPLE = Path(__file__).parents[3] / "examples" / "lamorel_ppo"
MODEL = "lamorel_args.llm_args.model_path"
MACHINES = "lamorel_args.accelerate_args"


@pytest.fixture
def launch(tmp_path):
    """Starts a launcher in the test's folder. `finish` gives its status and its output."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "lamorel_launcher.launch", *map(str, arguments)]
        started.append(
            subprocess.Popen(
                command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    output, _ = process.communicate(timeout=500)
    return process.returncode, output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def saved_config(folder, lamorel_args, **script_args):
    OmegaConf.save(
        OmegaConf.create({"lamorel_args": lamorel_args, "rl_script_args": script_args}), folder / "run.yaml"
    )
    return ["--config-path", folder, "--config-name=run.yaml"]


@pytest.mark.slow
def test_a_lora_ppo_script_that_never_closes_ends_with_status_0(launch, tmp_path, t5_folder):
    (tmp_path / "model").symlink_to(t5_folder)
    overrides = [
        f"{MODEL}=model",
        f"rl_script_args.path={EXAMPLE}/main.py",
        "rl_script_args.steps_per_epoch=8",
    ]
    status, output = finish(
        launch(overrides[0], "--config-path", EXAMPLE, *overrides[1:], "--config-name", "config")
    )
    assert status == 0, output
    assert "epoch 1: loss" in output
    assert "Traceback" not in output
    (folder,) = tmp_path.glob("outputs/*/*")
    assert (folder / ".hydra" / "config.yaml").exists()
    saved = torch.load(folder / "model.checkpoint", weights_only=True)
    assert "module._module_functions.value.layer.weight" in saved
    adapter = (
        "module._LLM_model.base_model.model.decoder.block.0.layer.0.SelfAttention.v.lora_B.default.weight"
    )
    assert saved[adapter].any()


@pytest.mark.slow
def test_a_glam_script_on_two_launchers(launch, tmp_path, shared_data, t5_folder):
    common = [
        f"--config-path={shared_data('lamorel_configs')}",
        "--config-name=glam_style",
        f"rl_script_args.path={SCRIPTS}/glam_like.py",
        "rl_script_args.lr=1e-3",
        f"{MODEL}={t5_folder}",
        f"+{MACHINES}.main_process_port={free_port()}",
        "hydra.run.dir=run",
    ]
    for process in [launch(*common, f"{MACHINES}.machine_rank={rank}") for rank in (1, 0)]:
        status, output = finish(process)
        assert status == 0, output
    assert "The script is through." in output
    seen = json.loads((tmp_path / "run" / "seen.json").read_text())
    assert seen["before"] == seen["loaded"] != seen["trained"]
    assert seen["losses"][1] < seen["losses"][0]
    assert (seen["saver"], seen["processes"], seen["kept"]) == ([1], [0, 2], 5)
    assert (seen["summary"], seen["path"]) == ([2, 1, 1, 3], str(SCRIPTS))


@pytest.mark.slow
def test_a_workers_error_reaches_the_user_as_that_error_with_a_launcher_for_each_process(
    launch, tmp_path, gpt2_folder
):
    address = {"main_process_ip": "127.0.0.1", "main_process_port": free_port(), "experiment_id": 1}
    setup = {"llm_processes": {"main": {"n_processes": 1}}, "multinode": True, "multinode_args": address}
    settings = {"distributed_setup_args": setup, "llm_configs": {"main": {"model_path": gpt2_folder}}}
    arguments = [*saved_config(tmp_path, settings, path=f"{SCRIPTS}/failing_head.py"), "hydra.run.dir=."]
    ends = [finish(process) for process in [launch(*arguments), launch(*arguments)]]
    assert [status for status, _ in ends] == [1, 1], ends
    (output,) = [output for _, output in ends if "probability [1.0]" in output]
    assert output.endswith('The LLM process of rank 1 raised KeyError: "the head\'s own fault"\n')
    assert 'failing_head.py", line 15, in forward' in output
    assert "Connection closed" not in ends[0][1] + ends[1][1]
    assert sorted(path.read_text() for path in tmp_path.glob("*.pid")) == ["0", "1"]
    assert not any(map(alive, recorded_pids(tmp_path)))


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    """Runs the launcher in this process, and gives its status and message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the launcher sets variables

    def run(*arguments):
        quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
        monkeypatch.setattr(sys, "argv", ["launch", *map(str, arguments), *quiet])
        with pytest.raises(SystemExit) as exit:
            launcher.main()
        return exit.value.code, capsys.readouterr().err

    return run


@pytest.mark.slow
def test_a_lone_launcher_says_whom_it_awaits_and_how_to_run_alone(refusal, tmp_path, caplog):
    more = {"gloo_timeout": 1, "accelerate_args": {"num_machines": 2, "main_process_port": free_port()}}
    status, message = refusal(*saved_config(tmp_path, config_v2("none", more=more), path=__file__))
    assert "waits up to 1 s for the ranks [1]" in caplog.text
    assert status == 1
    assert "worker 1 did not join" in message
    assert f"run alone with {MACHINES}.num_machines=1" in message


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("rl_script_args.path=???", "rl_script_args.path=SCRIPT"),
        ("rl_script_args.path=absent.py", "no script"),
        ("--config-name=absent", "no config"),
        ("+lamorel_args.llm_args.pretraind=true", "Did you mean 'pretrained'"),
        (f"+{MACHINES}.config_file=absent.yaml", "absent.yaml"),
        (f"+{MACHINES}.num_machines=3", "num_machines (3)"),
        ("+lamorel_args.llm_args.parallelism.use_gpu=true", "GPUs found are: none"),
    ],
)
def test_a_mistake_is_one_message_before_any_process_starts(refusal, tmp_path, monkeypatch, override, named):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    status, message = refusal(*saved_config(tmp_path, config_v2("none"), path=__file__), override)
    assert (status, message.count("\n")) == (2, 1), message
    assert named in message


def test_a_script_gets_its_overrides_as_typed_under_hydras_old_rules(refusal, tmp_path, monkeypatch):
    def run_script(arguments, **_):
        sys.exit(arguments)

    monkeypatch.setattr(launcher, "run_script", run_script)
    flags = saved_config(tmp_path, config_v2("none"), path=__file__, name="lr=1,seed=2")
    with (tmp_path / "run.yaml").open("a") as file:
        file.write("defaults:\n  - _self_\n  - hydra/job_logging: disabled\n")
    with pytest.warns(UserWarning, match="override"):
        arguments, _ = refusal(*flags, "+rl_script_args.out=${rl_script_args.name}")
    assert "+rl_script_args.out=${rl_script_args.name}" in arguments


def test_a_secret_from_the_environment_is_not_stored_or_passed_as_text(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "run_script", lambda *args, **options: sys.exit(repr((args, options))))
    monkeypatch.setenv("MY_TOKEN", "open-sesame")
    model = {"model_path": "none", "constructor_kwargs": {"token": "${oc.env:MY_TOKEN}"}}
    command, printed = refusal(*saved_config(tmp_path, {"llm_configs": {"main": model}}, path=__file__))
    stored = "".join(path.read_text() for path in tmp_path.glob("outputs/*/*/.hydra/*"))
    assert "MY_TOKEN" in stored
    assert "open-sesame" not in stored + command + printed


def test_only_launched_scripts_see_the_stand_ins():
    for name in ("gym", "babyai", "babyai_text"):
        found = importlib.util.find_spec(name)
        assert found is None or "stand_ins" not in found.origin
