import json
import socket
import subprocess
import sys

import pytest

from sayso import UsageError
from sayso.compat.launch.files import LaunchSettings, launch_settings, read_launch_file
from sayso.compat.launch.script import launch_script
from sayso.distributed.launch import Rendezvous

ZERO3 = {"shard": True, "precision": "bfloat16", "accumulation": 1, "clip": 1.0, "save_16bit": True}
SAMPLES = {
    "deepspeed_zero3.json": (None, {**ZERO3, "batch": 32, "micro_batch": 8}),
    "zero3_from_json.yaml": (4, {**ZERO3, "batch": 32, "micro_batch": 8}),
    "zero3_inline.yaml": (
        4,
        {**ZERO3, "precision": "float32", "accumulation": 4, "clip": None, "offload": True},
    ),
    "multi_gpu.yaml": (8, {"precision": "float32"}),
}
DEEPSPEED = "distributed_type: DEEPSPEED\ndeepspeed_config: "


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def file(text, name="launch.yaml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding)
        return name

    return file


def test_every_sample_file_is_read(shared_data, monkeypatch):
    folder = shared_data("launch_configs")
    monkeypatch.chdir(folder)
    assert {path.name for path in folder.iterdir()} == set(SAMPLES)
    for name, (processes, expected) in SAMPLES.items():
        file, settings = read_launch_file(name)
        assert (file.num_processes, settings) == (processes, LaunchSettings(**expected)), name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: NO\nmixed_precision: no", {}),
        ("distributed_type: multi_gpu\r\nmixed_precision: BF16\r\n", {"precision": "bfloat16"}),
        ("dynamo_backend: 'NO'\nmegatron_lm_config: {}\ncommands: null", {}),
        ("distributed_type: NO\nfp16: false\nipex_config: {ipex: false}", {}),
        ("distributed_type: NO\nfp16: true", {"precision": "auto"}),
        ("mixed_precision: fp16", {"precision": "auto"}),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}", {"shard": True}),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_offload_params: true}",
            {"shard": True, "offload": True},
        ),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_reshard_after_forward: false}",
            {"shard": True, "reshard": False},
        ),
        (DEEPSPEED + "{zero_stage: 0, gradient_clipping: 0.5}", {"clip": 0.5}),
        (DEEPSPEED + "{zero_stage: 1, offload_param_device: none}", {"shard": True, "reshard": False}),
        (DEEPSPEED + "{zero_stage: 3, gradient_accumulation_steps: auto}", {"shard": True}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_follow_the_file(write, text, expected, encoding):
    settings = read_launch_file(write(text, encoding=encoding))[1]
    assert settings == LaunchSettings(**{"precision": "float32", **expected})


def test_auto_values_and_the_scripts_own_choices(write, caplog):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "reduce_bucket_size": 1e9}
    content = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "optimizer": {"type": "AdamW"}}
    write(json.dumps({**content, "train_batch_size": 64}, indent="\t"), "ds.json")
    settings = read_launch_file(write(DEEPSPEED + "{deepspeed_config_file: ds.json}\nmixed_precision: bf16"))[
        1
    ]
    assert settings == LaunchSettings(shard=True, reshard=False, offload=True, precision="bfloat16", batch=64)
    assert "optimizer has no effect" in caplog.text
    settings.check_batch(8, 2, 4)
    assert "train_batch_size" not in caplog.text
    settings.check_batch(8, 2, 2)
    assert "train_batch_size=64, but the script's 32" in caplog.text


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("num_proceses: 2", "num_proceses"),
        ("num_processes: many", "num_processes is 'many'"),
        ("distributed_type: MEGATRON_LM", "distributed_type"),
        ("- a list", "key: value"),
        ("", "key: value"),
        ("a: [", "Cannot read"),
        ("#" * 2_000_000, "over 1,000,000 bytes"),
        (DEEPSPEED + "{zero_stage: 4}", "zero_stage"),
        (DEEPSPEED + "{zero_stage: 3, offload_param_device: nvme}", "offload_param_device is 'nvme'"),
        (DEEPSPEED + "{zero_stage: 0, offload_param_device: cpu}", "offload needs sharding"),
        (DEEPSPEED + "{deepspeed_config_file: absent.json}", "absent.json"),
        (
            DEEPSPEED + "{deepspeed_config_file: ds.json, zero_stage: 2}",
            "zero_stage is 2, but ds.json says 3",
        ),
        (DEEPSPEED + "{deepspeed_config_file: ds.json}\nmixed_precision: fp16", "disagree"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_wrong_file_is_refused_by_name(write, text, named):
    write('{"zero_optimization": {"stage": 3}, "bf16": {"enabled": true}}', "ds.json")
    with pytest.raises(UsageError, match=named):
        read_launch_file(write(text))


def test_a_process_that_was_not_launched_has_the_defaults():
    assert launch_settings() == LaunchSettings()


def test_gpus_machines_and_the_library_reach_the_launcher(write, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "sayso.compat.launch.script.run_script",
        lambda arguments, **options: calls.append((arguments, options)),
    )
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    script = write("", "script.py")
    file = write(
        "{distributed_type: MULTI_GPU, num_processes: 4, num_machines: 2, machine_rank: 1, gpu_ids: '4,5',"
        " main_process_ip: 127.0.0.1, main_process_port: 1234}"
    )
    assert launch_script(script, ["--x"], config_file=file, run_as="trl") == 0
    ((arguments, options),) = calls
    assert arguments == ["-m", "sayso.compat.launch.script", "trl", "script.py", "--x"]
    assert options["rendezvous"] == Rendezvous("127.0.0.1", 1234, size=4, first_rank=2)
    assert [own["CUDA_VISIBLE_DEVICES"] for own in options["variables"]] == ["4,5", "4,5"]
    with pytest.raises(UsageError, match="3 workers on this machine need a GPU each, but it has 2"):
        launch_script(script, config_file=file, workers=6)
    with pytest.raises(UsageError, match="multiple"):
        launch_script(script, config_file=file, workers=3)
    with pytest.raises(UsageError, match="no script"):
        launch_script("absent.py")


@pytest.mark.slow
def test_the_exit_status_is_the_scripts(write, capfd):
    script = write("import os, sys\nsys.exit(7 * int(os.environ['RANK']))", "script.py")
    assert launch_script(script, workers=2) == 7
    assert capfd.readouterr().err == "Worker 1 exited with status 7.\n"


ACCELERATED = """
import accelerate
from sayso.compat.launch.files import launch_settings
from sayso.distributed.group import join

accelerator = accelerate.Accelerator()
with join(60) as group:
    seen = group.gather((accelerator.process_index, accelerator.num_processes, launch_settings().shard))
    accelerator.print(seen)
"""


@pytest.mark.slow
def test_two_launchers_run_a_deepspeed_file_for_a_script_with_its_own_accelerator(write, capfd):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = f"{DEEPSPEED}{{zero_stage: 3}}\nnum_processes: 2\nnum_machines: 2\nmain_process_port: {port}\n"
    first, second = (write(f"{common}machine_rank: {rank}", f"{rank}.yaml") for rank in (0, 1))
    script = write(ACCELERATED, "script.py")
    call = (
        f"from sayso.compat.launch.script import *; exit(launch_script({script!r}, config_file={second!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", call]) as other:
        assert launch_script(script, config_file=first) == 0
    assert other.returncode == 0
    assert "[(0, 2, True), (1, 2, True)]" in capfd.readouterr().out
