"""Configs, and the devices and models that they lead to."""

import fractions
import os
import sys
from contextlib import ExitStack

import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
from lamorel_runs import CANDIDATES, CONTEXTS, Spy, config_v2, in_processes, true_scores
from omegaconf import OmegaConf

from lamorel import BaseModelInitializer, BaseUpdater, Caller
from sayso import UsageError
from sayso.compat.lamorel import building
from sayso.compat.lamorel.gpus import assign_gpus
from sayso.compat.lamorel.launcher import plan_v2, plan_v3
from sayso.compat.lamorel.plugins import Plugins
from sayso.compat.lamorel.rpc import Groups
from sayso.compat.lamorel.server import Server
from sayso.compat.lamorel.settings import GpuCleanup, read_settings
from sayso.distributed.group import Group


def config_v3(path="none", devices=("cpu",), setup=None, **entry):
    copies = {"n_processes": len(devices), "devices_per_process": list(devices)}
    setup = {"llm_processes": {"llm": copies}, **(setup or {})}
    return OmegaConf.create(
        {"distributed_setup_args": setup, "llm_configs": {"llm": {"model_path": path, **entry}}}
    )


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("v02_local_cpu", 2), ("v02_two_llms_model_parallel", 3), ("glam_style", 1), ("v03_named_models", 4)],
)
def test_users_configs_are_accepted(shared_data, name, ranks):
    folder = shared_data("lamorel_configs")
    settings = read_settings(OmegaConf.load(folder / f"{name}.yaml").lamorel_args)
    plan = plan_v3(settings, ExitStack()) if "v03" in name else plan_v2(settings, folder)
    assert plan.ranks == range(ranks)
    assert (plan.rendezvous and plan.rendezvous.port) == (12345 if name == "glam_style" else None)


@pytest.mark.parametrize(("name", "count"), [("v02_local_cpu", 2), ("v02_two_llms_model_parallel", 3)])
@pytest.mark.slow
def test_users_configs_run(shared_data, t5_folder, name, count):
    config = OmegaConf.load(shared_data(f"lamorel_configs/{name}.yaml")).lamorel_args
    config.llm_args.model_path, config.llm_args.parallelism.use_gpu = t5_folder, False

    def script():
        caller = Caller(config)
        scores = caller.score(CONTEXTS[:1], CANDIDATES[:1])
        caller.close()
        return scores

    scores, *statuses = in_processes(script, count)
    assert statuses == [0] * (count - 1)
    tok = tiny.tokenizer(appends_eos=True)
    oracle.assert_same_scores(scores, true_scores(tiny.t5(tok), tok)[:1])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_v2("m", more={"colour": 1}), "lamorel_args: .*'colour'"),
        (
            config_v2("m", parallelism={"use_gpus": True}),
            "llm_args.parallelism: .*'use_gpus'. Did you mean 'use_gpu'",
        ),
        (config_v2("m", more={"accelerate_args": {"use_deepspeed": True}}), "use_deepspeed is True"),
        (config_v2("m", more={"log_level": "loud"}), "log_level is 'loud'"),
        (config_v2("m", minibatch_size=0), "llm_args.minibatch_size is 0"),
        (config_v2("m", pretrained="???"), r"llm_args.pretrained is '\?\?\?'"),
        (config_v3(handler="unsloth"), "llm_configs.llm.handler is 'unsloth'"),
        (config_v3(setup={"llm_processes": {"other": {}}}), "names 'other'"),
        (config_v3(setup={"llm_processes": {"llm": {"ddp_kwargs": {"dim": 1}}}}), "ddp_kwargs: .*'dim'"),
        (
            config_v3(setup={"llm_processes": {"llm": {"n_processes": 2, "devices_per_process": ["cpu"]}}}),
            "has 1",
        ),
        ({"lamorel_args": {}}, "lamorel_args section"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, message):
    with pytest.raises(UsageError, match=message):
        read_settings(config)


def test_accelerates_flags_reach_the_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    flags = {
        "mixed_precision": "bf16",
        "gpu_ids": [2, 3],
        "num_cpu_threads_per_process": 3,
        "num_processes": "???",
    }
    flags |= {"num_machines": 2, "machine_rank": 1, "main_process_ip": "localhost", "main_process_port": 2000}
    plan = plan_v2(
        read_settings(config_v2("m", llm=4, more={"accelerate_args": flags, "log_level": "INFO"})), tmp_path
    )
    assert plan.variables == {
        "ACCELERATE_MIXED_PRECISION": "bf16",
        "CUDA_VISIBLE_DEVICES": "2,3",
        "OMP_NUM_THREADS": "3",
    }
    assert (plan.ranks, plan.rendezvous.host, plan.rendezvous.port, plan.rendezvous.size) == (
        range(3, 5),
        "localhost",
        2000,
        5,
    )


@pytest.fixture(params=[None, "4,6"])
def two_gpus(request, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if request.param:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", request.param)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    return request.param


def on_gpus(path, llm, size):
    return config_v2(path, llm, parallelism={"use_gpu": True, "model_parallelism_size": size})


def test_too_few_gpus_give_the_devices_found_and_the_key(two_gpus):
    with pytest.raises(UsageError, match=r"cuda:0, cuda:1.*distributed_setup_args\.n_llm_processes") as error:
        assign_gpus(read_settings(on_gpus("m", 3, 1)), range(4))
    assert ("CUDA_VISIBLE_DEVICES=4,6" in str(error.value)) == bool(two_gpus)
    with pytest.raises(UsageError, match=r"llm\.devices_per_process asks for GPU 2.*cuda:0, cuda:1"):
        assign_gpus(read_settings(config_v3(devices=[[0], [2]])), range(3))
    with pytest.raises(UsageError, match="backend=gloo"):
        assign_gpus(read_settings(config_v3(setup={"backend": "nccl"})), range(2))


def test_gpus_are_divided_among_the_processes_of_a_machine(two_gpus, monkeypatch):
    assert assign_gpus(read_settings(on_gpus("m", 1, 1)), range(2)) == {1: [0]}
    assert assign_gpus(read_settings(on_gpus("m", 3, 2)), range(2, 4)) == {2: [0], 3: [1]}
    listed = read_settings(config_v3(devices=[[1], "cpu", [0, 1]]))
    assert assign_gpus(listed, range(4)) == {1: [1], 2: [], 3: [0, 1]}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert assign_gpus(listed, [1], chosen_by_script=True) == {1: [0]}


@pytest.mark.parametrize(("llm", "expected"), [(2, [[0], [1]]), (1, [[0, 1]])])
@pytest.mark.slow
def test_each_process_gets_its_own_gpus_in_a_form_that_accelerate_accepts(
    two_gpus, gpt2_folder, llm, expected
):
    def script():
        import accelerate

        class Placed(Exception):
            pass

        def free_memory(given=None):
            return real_free_memory(given or {0: 10**9, 1: 10**9, "cpu": 10**9})

        def placed(*devices):
            # accelerate's own check of the ids, which is where "Device 0 is not recognized" comes from
            raise Placed(list(free_memory(dict.fromkeys(devices, 1))))

        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({"CUDA_VISIBLE_DEVICES": two_gpus} if two_gpus else {})
        torch.cuda.device_count, torch.cuda.set_device = lambda: 2, lambda gpu: None
        real_free_memory, accelerate.utils.get_max_memory = accelerate.utils.get_max_memory, free_memory
        accelerate.dispatch_model = lambda model, device_map: placed(*device_map.values())
        transformers.GPT2LMHeadModel.to = lambda model, gpu: placed(gpu)
        try:
            return Caller(on_gpus(gpt2_folder, llm, 2))
        except Placed as found:
            return found.args[0]

    assert in_processes(script, 1 + llm)[1:] == expected


def test_cleanup_covers_the_models_gpus(monkeypatch):
    done = []
    monkeypatch.setattr(torch.cuda, "synchronize", done.append)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: done.append("emptied"))
    wrapper = type("OnGpus", (), {"gpus": [2, 3]})
    for chosen in ({}, {"synchronize_gpus_after_scoring": True}, {"empty_cuda_cache_after_scoring": True}):
        Server(wrapper, None, None, [], GpuCleanup(**chosen))._attempt(list)
    assert done == [2, 3, "emptied"]


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)

    def built(config, updater=None, adapt=None):
        groups = Groups(None, "llm", Group.alone(), [0, 1])
        plugins = Plugins(updater, {"spy": Spy()}, adapt and Adapt(adapt))
        return building.build_wrapper(read_settings(config), groups, plugins)[0]

    return built


class Adapt(BaseModelInitializer):
    def __init__(self, adapt):
        self.adapt = adapt

    def initialize_model(self, model):
        model._modules["_LLM_model"] = self.adapt(model._LLM_model)
        return model


def lora(**options):
    import peft

    return lambda model: peft.get_peft_model(model, peft.LoraConfig(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q", "SelfAtention.v"]}, "target 'SelfAtention.v'"),
        ({"target_modules": ["q", "lm_haed"]}, "target 'lm_haed'.*Did you mean 'lm_head'"),
        ({"modules_to_save": ["final_layer_nrom"]}, "target 'final_layer_nrom'"),
    ],
)
def test_a_lora_target_that_matches_nothing_is_refused_where_the_script_trains(
    build, t5_folder, options, message
):
    with pytest.raises(UsageError, match=message):
        build(config_v2(t5_folder), BaseUpdater(), lora(**options))
    assert build(config_v2(t5_folder), None, lora(**options))._LLM_model.peft_config


def test_the_targets_of_transformers_own_add_adapter_are_checked_too(build, t5_folder):
    import peft

    def adapt(model):
        model.add_adapter(peft.LoraConfig(target_modules=["q", "value"]))
        return model

    with pytest.raises(UsageError, match="target 'value'"):
        build(config_v2(t5_folder), BaseUpdater(), adapt)


@pytest.mark.parametrize("targets", [None, ["q", "SelfAttention.v"], "all-linear", r".*\.wo"])
def test_lora_targets_that_match_get_gradients(build, t5_folder, targets):
    wrapper = build(config_v2(t5_folder), BaseUpdater(), lora(target_modules=targets))
    wrapper(["__score"], ["go on"], [[" up and away"]], require_grad=True)[0]["__score"].sum().backward()
    assert {weight.grad is not None for weight in wrapper.parameters() if weight.requires_grad} == {True}


def test_an_adapter_loaded_for_inference_scores_but_refuses_to_train(build, t5_folder, tmp_path):
    import peft

    build(config_v2(t5_folder), adapt=lora())._LLM_model.save_pretrained(tmp_path)

    def call(require_grad, frozen=False, **options):
        def adapt(model):
            adapted = peft.PeftModel.from_pretrained(model, tmp_path, **options)
            return adapted.requires_grad_(False) if frozen else adapted

        wrapper = build(config_v2(t5_folder), BaseUpdater(), adapt)
        return wrapper(["__score", "spy"], ["go"], [[" up"]], require_grad=require_grad)[0]["__score"]

    with pytest.raises(UsageError, match=r"'default' was loaded for inference.*is_trainable=True"):
        call(True)
    trainable = call(True, is_trainable=True)
    assert trainable.requires_grad
    assert call(False) == call(True, frozen=True, is_trainable=True) == trainable


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("distilbert/distilgpt2", {" Paris": -5.891, " Paris!": -12.578}),
        ("google/flan-t5-small", {" Paris": -6.102}),
    ],
)
@pytest.mark.slow
def test_real_models_give_the_known_scores_beside_a_longer_context(build, name, expected):
    wrapper = build(config_v2(name, pre_encode_inputs=True))
    contexts = ["The capital of France is", "This context is a good deal longer than the other one is"]
    for keys in (["__score"], ["__score", "spy"]):
        scores = wrapper(keys, contexts, [list(expected), [" no"]])[0]["__score"]
        assert scores.tolist() == pytest.approx(list(expected.values()), abs=1e-3)
    ((written,),) = wrapper.generate(contexts[:1], True, max_new_tokens=10)
    (scored,) = wrapper(["__score"], contexts[:1], [[written["tokens"].tolist()]])
    assert written["text_logprob"] == pytest.approx(scored["__score"].item(), abs=2e-4)


def test_random_weights_follow_the_seed_and_have_no_dropout(build, gpt2_folder):
    first, again, other = (build(config_v2(gpt2_folder, pretrained=False, seed=seed)) for seed in (1, 1, 2))
    assert np.random.random() == np.random.RandomState(2 + 1).random()
    assert not any(module.training for module in first.modules())
    scores = [
        wrapper(["__score", "spy"], ["go"], [["up"]])[0]["__score"] for wrapper in (first, again, other)
    ]
    assert scores[0] == scores[1] != scores[2]
    assert first._module_functions["spy"].llm_config is first._LLM_model.config
    assert not hasattr(first._module_functions["spy"], "model_config")


def test_a_new_flan_t5_has_its_own_vocabulary_head(build, tmp_path):
    tok = tiny.tokenizer()
    model = build(config_v2(tiny.save(tmp_path, tiny.t5(tok), tok), pretrained=False))._LLM_model
    assert model.lm_head.weight is model.shared.weight
    config = tmp_path / "config.json"
    config.write_text(
        config.read_text().replace('"tie_word_embeddings": true', '"tie_word_embeddings": false')
    )
    config.write_text(config.read_text().replace('"scale_decoder_outputs": true,', ""))
    model = build(config_v2(str(tmp_path), pretrained=False))._LLM_model
    assert not torch.equal(model.lm_head.weight, model.shared.weight)


def test_smaller_weights(build, gpt2_folder):
    tok = tiny.tokenizer()
    expected = torch.cat(true_scores(tiny.gpt2(tok), tok)).detach()
    for config, kind in [
        (config_v2(gpt2_folder, load_in_4bit=True), torch.uint8),
        (config_v3(gpt2_folder, constructor_kwargs={"torch_dtype": "bfloat16"}), torch.bfloat16),
    ]:
        wrapper, logs = build(config), {"return_logprobs": True} if kind == torch.bfloat16 else {}
        for keys in (["__score"], ["__score", "spy"]):
            scores = torch.cat([result["__score"] for result in wrapper(keys, CONTEXTS, CANDIDATES, **logs)])
            torch.testing.assert_close(scores, expected, atol=0.2, rtol=0)
        assert wrapper._LLM_model.transformer.h[0].mlp.c_fc.weight.dtype == kind


@pytest.mark.parametrize("listing", ["named_parameters", "state_dict"])
def test_a_4_bit_model_loads_its_own_checkpoint(build, gpt2_folder, tmp_path, listing):
    trained, fresh = (build(config_v2(gpt2_folder, load_in_4bit=True)) for _ in range(2))
    trained._LLM_model.transformer.ln_f.weight.data *= 3
    torch.save(dict(getattr(trained, listing)()), tmp_path / "model.checkpoint")
    fresh.load_state_dict(torch.load(tmp_path / "model.checkpoint"), strict=True)
    torch.testing.assert_close(*(each(["__score"], CONTEXTS, CANDIDATES) for each in (fresh, trained)))
    other = {name: x + 1 if name.endswith(".absmax") else x for name, x in trained.state_dict().items()}
    with pytest.raises(UsageError, match="another 4-bit model"):
        fresh.load_state_dict(other)


@pytest.mark.parametrize("size", [0, "???"])
def test_what_cannot_matter_on_a_cpu_is_accepted(size):
    flags = {"accelerate_args": {"monitor_interval": 5, "max_restarts": 0, "use_deepspeed": False}}
    config = config_v2("m", more=flags, parallelism={"use_gpu": False, "model_parallelism_size": size})
    assert read_settings(config).llm_args.parallelism.model_parallelism_size == 1
    config.llm_args.parallelism.use_gpu = True
    with pytest.raises(UsageError, match="model_parallelism_size"):
        read_settings(config)


def test_a_models_own_code_runs_only_when_asked(build, tmp_path, monkeypatch):
    tok = tiny.tokenizer()
    model = tiny.gpt2(tok)
    model.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    folder = tiny.save(tmp_path / "model", model, tok)
    source = "from transformers import GPT2LMHeadModel\n\n\nclass Own(GPT2LMHeadModel):\n    pass\n"
    (tmp_path / "model" / "own.py").write_text(source)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "register", lambda *args, **kwargs: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert type(build(config_v2(folder))._LLM_model).__name__ == "GPT2LMHeadModel"
    quoted = config_v3(folder, constructor_kwargs={"trust_remote_code": "false"})
    assert type(build(quoted)._LLM_model).__name__ == "GPT2LMHeadModel"
    assert type(build(config_v2(folder, trust_remote_code=True))._LLM_model).__name__ == "Own"


def test_a_wrong_model_is_named(build, gpt2_folder):
    with pytest.raises(UsageError, match=r"llm_args\.model_type is seq2seq, but .* is a causal model"):
        build(config_v2(gpt2_folder, model_type="seq2seq"))
    with pytest.raises(UsageError, match="model_path is not set"):
        build(config_v2("???"))


def test_pickled_weights_load_without_remote_code_and_objects_are_refused(build, tmp_path):
    tok = tiny.tokenizer()
    model = tiny.gpt2(tok, seed=3)
    model.config.save_pretrained(tmp_path)
    tok.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(build(config_v2(str(tmp_path)))._LLM_model.state_dict(), model.state_dict())
    torch.save(model.state_dict() | {"note": fractions.Fraction(1, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="Cannot load the model"):
        build(config_v2(str(tmp_path)))


def test_an_adapter_is_no_model_path(build, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    with pytest.raises(UsageError, match=r"model_path is an adapter\. Give base"):
        build(config_v2(str(tmp_path)))


def test_a_missing_main_address_fails_only_with_multinode():
    unset = {
        "multinode_args": dict.fromkeys(["main_process_ip", "main_process_port", "experiment_id"], "???")
    }
    assert plan_v3(read_settings(config_v3(setup=unset)), ExitStack()).ranks == range(2)
    with pytest.raises(UsageError, match="needs main_process_ip and main_process_port"):
        plan_v3(read_settings(config_v3(setup=unset | {"multinode": True})), ExitStack())
