"""One copy of a model over two simulated GPUs."""

import oracle
import pytest
import tiny
import torch
from lamorel_runs import CANDIDATES, CONTEXTS, Spy, true_scores
from two_devices import simulate

from sayso.compat.lamorel.building import move_to_gpus
from sayso.compat.lamorel.settings import ModelV2
from sayso.compat.lamorel.wrapper import Wrapper

TOK = tiny.tokenizer()


@pytest.mark.parametrize("pre_encoded", [False, True])
@pytest.mark.parametrize(("build", "depth"), [(tiny.gpt2, {"n_layer": 6}), (tiny.t5, {"num_layers": 3})])
def test_each_tensor_is_on_the_right_device(monkeypatch, build, depth, pre_encoded):
    whole, model, spy = build(TOK, **depth), build(TOK, **depth), Spy()
    expected = true_scores(whole, TOK)
    gradient = oracle.gradient(torch.cat(expected).sum(), whole.parameters())
    with simulate(monkeypatch):
        move_to_gpus(model, [0, 1])
        assert {str(parameter.device) for parameter in model.parameters()} == {"cuda:0", "cuda:1"}
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(2, device=0) + torch.ones(2, device=1)
        wrapper = Wrapper(model, TOK, ModelV2(pre_encode_inputs=pre_encoded, minibatch_size=2), [0, 1]).eval()
        wrapper._module_functions["spy"] = spy
        calls = [
            wrapper(keys, CONTEXTS, CANDIDATES, require_grad=True)
            for keys in (["__score"], ["__score", "spy"])
        ]
        assert wrapper.lm.layout != "rows"
        assert all(result["__score"].is_cpu for results in calls for result in results)
        outputs, minibatch, *_ = spy.seen[-1]
        states = outputs["hidden_states" if build is tiny.gpt2 else "decoder_hidden_states"]
        shown = [outputs["logits"], *states, minibatch["attention_mask"]]
        assert {str(tensor.device) for tensor in shown} == {"cuda:0"}
        assert wrapper.generate(CONTEXTS, False, max_new_tokens=2)[0][0]["tokens"].is_cpu
    for results in calls:
        scores = [result["__score"] for result in results]
        oracle.assert_same_scores(scores, expected)
        oracle.assert_same_gradient(oracle.gradient(torch.cat(scores).sum(), model.parameters()), gradient)
