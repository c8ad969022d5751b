"""Files that Lamorel's updaters wrote."""

import datetime

import peft
import pytest
import tiny
import torch
from lamorel_runs import Value, wrap

from sayso import UsageError
from sayso.compat.lamorel import load_checkpoint
from sayso.compat.lamorel.data_parallel import Synchronised
from sayso.distributed.group import Group
from sayso.model import load

TOK = tiny.tokenizer()


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True))


def served(model):
    value = Value()
    value.initialize()
    return Synchronised(wrap(model, TOK, heads={"value": value}), Group.alone())


def old_file(model, head):
    """From named_parameters(), with PEFT's earlier names and a constant that transformers used to save."""
    saved = {
        f"module._LLM_model.{name.replace('.base_layer', '')}": p for name, p in model.named_parameters()
    }
    block = next(name for name in saved if ".h.0." in name).split(".h.0.")[0]
    saved[f"{block}.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    return saved | {f"module._module_functions.value.layer.{name}": p for name, p in head.named_parameters()}


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_keys_and_their_order_are_lamorels():
    model = tiny.t5(TOK)
    heads = ["module._module_functions.value.layer.weight", "module._module_functions.value.layer.bias"]
    assert (
        list(served(model).state_dict())
        == [f"module._LLM_model.{name}" for name in model.state_dict()] + heads
    )
    assert [name for name, _ in served(model).named_parameters()][-2:] == heads


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora])
def test_an_old_file_loads_strictly_into_a_script_and_into_sayso(adapt, tmp_path):
    trained, head = adapt(tiny.gpt2(TOK, seed=1)), torch.nn.Linear(32, 1)
    torch.save(old_file(trained, head), tmp_path / "model.checkpoint")
    saved = torch.load(tmp_path / "model.checkpoint", weights_only=True)
    outer, inner = served(adapt(tiny.gpt2(TOK))), served(adapt(tiny.gpt2(TOK)))
    outer.load_state_dict(saved)
    inner.module.load_state_dict(
        state_dict={k.replace("module.", ""): v for k, v in saved.items()}, strict=True
    )
    for module in (outer, inner):
        assert_same_weights(module._LLM_model, trained)
        assert_same_weights(module._module_functions["value"].layer, head)
    lm = load(adapt(tiny.gpt2(TOK)), TOK, precision="float32")
    heads = load_checkpoint(tmp_path / "model.checkpoint", lm)
    assert_same_weights(lm.model, trained)
    assert torch.equal(heads["value"]["layer.weight"], head.weight)


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    module, path = served(tiny.gpt2(TOK)), tmp_path / "model.checkpoint"
    lm, whole = load(tiny.gpt2(TOK), TOK, precision="float32"), module.state_dict()
    short = {name: tensor for name, tensor in whole.items() if "ln_f" not in name}
    with pytest.raises(RuntimeError, match="ln_f"):
        module.load_state_dict(short)
    head = "module._LLM_model.lm_head.weight"
    for content, message in [
        (short, "lacks transformer.ln_f"),
        (whole | {head: whole[head] + 1}, "are tied in this model"),
        (whole | {"module._LLM_model.extra": torch.zeros(2)}, "has extra"),
        ({"state": {}, "param_groups": []}, "not a checkpoint of a Lamorel model"),
        ({"when": datetime.date(2020, 1, 1)}, "not unpickled"),
    ]:
        torch.save(content, path)
        with pytest.raises(UsageError, match=message):
            load_checkpoint(path, lm)
    with pytest.raises(UsageError, match="Cannot read"):
        load_checkpoint(tmp_path / "absent", lm)
