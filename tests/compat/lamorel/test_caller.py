"""The Caller, on real processes."""

import os
import signal
import time

import numpy as np
import oracle
import pytest
import torch
import torch.distributed as dist
import transformers
from lamorel_runs import CANDIDATES, CONTEXTS, Value, config_v2, error_of, ids, in_processes, true_scores
from omegaconf import OmegaConf

from lamorel import BaseModelInitializer, BaseModuleFunction, BaseUpdater, Caller
from sayso import SaysoError, UsageError
from sayso.compat.launch.files import accelerate_variables

WEIGHTS = torch.tensor([1.0, -2.0, 0.5, 3.0, 1.5])
BATCH = [*CONTEXTS[:3], "one two", "say yes"]
ACTIONS = [[" left", " go forward", " no"]] * 5


def load(folder):
    seq2seq = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def policy_loss(scores, weights):
    return (torch.stack(scores).log_softmax(-1)[:, 0] * weights).mean()


def optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def trained(folder, batches):
    """One process, in plain transformers."""
    model, tok = load(folder)
    stepper = optimizer(model.parameters())
    for batch in batches:
        stepper.zero_grad()
        scores = true_scores(model, tok, [BATCH[index] for index in batch], ACTIONS[: len(batch)])
        policy_loss(scores, WEIGHTS[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        stepper.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


class Learner(BaseUpdater):
    def perform_update(self, contexts, candidates, _current_batch_ids, weights=None, passes="two", fail=None):
        module = self._llm_module
        if not hasattr(self, "optimizer"):
            self.optimizer = optimizer(module.parameters())
        if fail == dist.get_rank():
            raise KeyError("no such advantage")
        if weights is not None:
            self.optimizer.zero_grad()
            for index in range(2 if passes == "two" else len(contexts)):
                held_back = passes == "local" and index < len(contexts) - 1
                with module.no_sync() if held_back else torch.enable_grad():
                    results = module(["__score"], contexts=contexts, candidates=candidates, require_grad=True)
                loss = policy_loss([result["__score"] for result in results], weights[_current_batch_ids])
                (loss / (2 if passes == "two" else len(contexts))).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            self.optimizer.step()
        assert module._LLM_model is module.module._LLM_model
        vector = torch.nn.utils.parameters_to_vector(module._LLM_model.parameters()).detach()
        return {"rank": dist.get_rank(), "ids": _current_batch_ids, "contexts": contexts, "weights": vector}


class Rank(BaseModuleFunction):
    def forward(self, outputs, tokenized_contexts, act=None, **kwargs):
        if act == "die" and dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if act == "stall" and dist.get_rank() == 2:
            time.sleep(6)
        if act == "raise" and dist.get_rank() == 2:
            raise ZeroDivisionError("the head's own fault")
        return torch.full((len(tokenized_contexts),), dist.get_rank())


class OwnValue(Value):
    def initialize(self):
        torch.manual_seed(dist.get_rank())
        super().initialize()


def assert_all_have(results, expected):
    for result in results:
        assert torch.equal(result["weights"], results[0]["weights"])
        torch.testing.assert_close(result["weights"], expected, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def four(t5_folder):
    """What one RL process learns from four LLM processes."""

    def script():
        heads = {"rank": Rank(), "value": OwnValue()}
        caller = Caller(config_v2(t5_folder, llm=4, pre_encode_inputs=True), Learner(), heads)
        seen = {
            "two": caller.score(CONTEXTS[:2], CANDIDATES[:2], ["rank"]),
            "five": caller.custom_module_fns(["rank"], BATCH),
            "scores": caller.score(np.array(CONTEXTS), CANDIDATES),
            "values": caller.custom_module_fns(["value"], ["go"] * 4),
            "samples": caller.generate(["go"] * 4, do_sample=True, max_new_tokens=8),
            "empty": [caller.score([], []), caller.generate([]), caller.update([], [])],
            "command": caller.update([None] * 4, [[None]] * 4),
            "flat": error_of(caller.score, CONTEXTS[:2], ["left", "right"]),
            "head": error_of(caller.custom_module_fns, ["rank"], BATCH, act="raise"),
            "spare": caller.update(BATCH[:2], ACTIONS[:2], weights=WEIGHTS),
            "uneven": caller.update(np.array(BATCH), np.array(ACTIONS), weights=WEIGHTS),
            "local": caller.update(BATCH, ACTIONS, weights=WEIGHTS, passes="local"),
            "updater": error_of(caller.update, BATCH, ACTIONS, weights=WEIGHTS, fail=3),
            "unequal": error_of(caller.update, BATCH, ACTIONS, weights=WEIGHTS, passes="each"),
            "again": caller.update(BATCH, ACTIONS, weights=WEIGHTS),
            "after errors": caller.update([None] * 4, None),
        }
        caller.close()
        caller.close()
        return seen | {"closed": error_of(caller.score, CONTEXTS, CANDIDATES)}

    seen, *statuses = in_processes(script, 5)
    assert statuses == [0] * 4, seen
    return seen


@pytest.mark.slow
def test_four_processes_score_two_contexts(four, t5_folder):
    expected = true_scores(*load(t5_folder))
    oracle.assert_same_scores([result["__score"] for result in four["two"]], expected[:2])
    oracle.assert_same_scores(four["scores"], expected)
    assert [result["rank"].tolist() for result in four["two"]] == [[1, 1, 2], [3]]
    assert [result["rank"].item() for result in four["five"]] == [1, 1, 2, 3, 4]


@pytest.mark.slow
def test_four_processes_update_on_two_contexts_and_on_uneven_shares_as_one_would(four, t5_folder):
    batches = [[0, 1], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]
    for done, name in enumerate(("spare", "uneven", "local"), 1):
        assert [result["rank"] for result in four[name]] == [1, 2, 3, 4]
        assert_all_have(four[name], trained(t5_folder, batches[:done]))
    assert [result["ids"] for result in four["uneven"]] == [[0, 1], [2], [3], [4]]


@pytest.mark.slow
def test_copies_start_equal_and_sample_apart(four):
    assert len({result["value"].item() for result in four["values"]}) == 1
    assert len({tuple(samples[0]["tokens"].tolist()) for samples in four["samples"]}) == 4


@pytest.mark.slow
def test_empty_calls_and_commands(four):
    assert four["empty"] == [[], [], []]
    assert [result["contexts"] for result in four["command"]] == [[None]] * 4


@pytest.mark.slow
def test_an_error_reaches_the_caller_as_itself_and_the_run_goes_on(four, t5_folder):
    assert type(four["head"]) is ZeroDivisionError
    assert "in forward" in four["head"].__notes__[0]
    assert "rank 2 raised ZeroDivisionError: the head's own fault" in four["head"].__notes__[0]
    assert_all_have(four["after errors"], trained(t5_folder, [[0, 1]] + [[0, 1, 2, 3, 4]] * 3))
    assert type(four["updater"]) is KeyError
    assert "rank 3 raised" in four["updater"].__notes__[0]
    for name, message in [
        ("flat", "[['left'"),
        ("unequal", "unequal numbers of backward"),
        ("closed", "closed"),
    ]:
        assert isinstance(four[name], UsageError)
        assert message in str(four[name])


@pytest.mark.parametrize(
    ("act", "message"), [("die", "rank 2 has ended"), ("stall", "rank 2 gave no answer")]
)
@pytest.mark.slow
def test_a_dead_or_stalled_process_is_named(gpt2_folder, act, message):
    def script():
        caller = Caller(config_v2(gpt2_folder, llm=2, more={"gloo_timeout": 4}), None, {"rank": Rank()})
        return caller.custom_module_fns(["rank"], CONTEXTS, act=act)

    outcomes = in_processes(script, 3)
    assert all(isinstance(outcome, SaysoError) for outcome in outcomes[:2])
    assert message in str(outcomes[0])


@pytest.mark.parametrize(("rl", "llm", "batches"), [(2, 3, [[0, 1, 2, 3]]), (3, 2, [[0, 1, 4], [2, 3]])])
@pytest.mark.slow
def test_several_rl_processes(gpt2_folder, rl, llm, batches):
    def script():
        os.environ.update(accelerate_variables(cpu=True))  # as the launcher does
        caller = Caller(config_v2(gpt2_folder, llm, rl), Learner(), {"rank": Rank()})
        assert (caller.accelerator.process_index, caller.accelerator.num_processes) == (
            dist.get_rank(),
            rl + llm,
        )
        own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        scored = caller.score(BATCH[own], ACTIONS[own], ["rank"])
        total = torch.ones(1)
        dist.all_reduce(total, group=caller.get_rl_dist_group())
        caller.update(BATCH[own], ACTIONS[own], weights=WEIGHTS[own])
        after = caller.update([None] * 2, None)
        caller.close()
        return scored, total.item(), after

    outcomes = in_processes(script, rl + llm)
    assert outcomes[rl:] == [0] * llm
    scored = [result for outcome in outcomes[:rl] for result in outcome[0]]
    expected = true_scores(*load(gpt2_folder), BATCH, ACTIONS)[: len(scored)]
    oracle.assert_same_scores([result["__score"] for result in scored], expected)
    assert [result["rank"][0] for result in scored] == ([2, 3, 4, 4] if rl == 2 else [3, 3, 3, 3, 4])
    assert {outcome[1] for outcome in outcomes[:rl]} == {rl}
    assert_all_have(
        [result for outcome in outcomes[:rl] for result in outcome[2]], trained(gpt2_folder, batches)
    )


class Adapters(BaseModelInitializer):
    def initialize_model(self, model):
        import peft

        assert self.model_config._attn_implementation == "eager"
        lora = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
        adapted = peft.get_peft_model(model._LLM_model, peft.LoraConfig(**lora))
        torch.manual_seed(0)
        adapted.add_adapter("other", peft.LoraConfig(init_lora_weights=False, lora_alpha=64, **lora))
        model._modules["_LLM_model"] = adapted
        return model


class Width(BaseModuleFunction):
    def forward(self, outputs, tokenized_contexts, **kwargs):
        facts = [self.llm_config.pad_token, self.llm_config.minibatch_size, self.model_config.n_embd]
        return {
            "context": torch.tensor([len(context["input_ids"]) for context in tokenized_contexts]),
            "facts": torch.tensor([facts] * len(tokenized_contexts)),
        }


class Echo(BaseUpdater):
    def perform_update(self, contexts, candidates, _current_batch_ids, **kwargs):
        return _current_batch_ids, self.current_process_config, kwargs


@pytest.mark.slow
def test_v3_named_models(shared_data, gpt2_folder, t5_folder):
    config = OmegaConf.load(shared_data("lamorel_configs/v03_named_models.yaml")).lamorel_args
    config.llm_configs.main_llm.model_path, config.llm_configs.judge_llm.model_path = gpt2_folder, t5_folder
    main, logs = {"llm_to_call": "main_llm"}, {"return_logprobs": True}

    def script():
        caller = Caller(
            config, {"main_llm": Echo()}, {"main_llm": {"width": Width()}}, {"main_llm": Adapters()}
        )
        seen = {
            "main": caller.score(CONTEXTS, CANDIDATES, **main, **logs),
            "padded": caller.custom_module_fns(["width"], CONTEXTS, None, **main),
            "forced": caller.custom_module_fns(["width"], CONTEXTS, forced_context_len=40, **main),
            "other": caller.score(CONTEXTS[:1], [["go"]], peft_adapter="other", **main, **logs),
            "stays": caller.score(CONTEXTS[:1] * 2, [["go"]] * 2, **main, **logs),
            "plain": caller.score(CONTEXTS[:1], [["go"]], peft_adapter="default", **main, **logs),
            "update": caller.update(CONTEXTS[:3], CANDIDATES[:3], lr=1, **main),
            "unnamed": error_of(caller.score, CONTEXTS, CANDIDATES),
            "adapter": error_of(caller.generate, CONTEXTS, peft_adapter="none", **main),
        }
        caller.close("main_llm")
        seen["judge"] = caller.score(CONTEXTS, CANDIDATES, llm_to_call="judge_llm")
        seen["no updater"] = caller.update(CONTEXTS, CANDIDATES, llm_to_call="judge_llm")
        caller.close()
        return seen

    seen, *statuses = in_processes(script, 4)
    assert statuses == [0, 0, 0], seen
    model, tok = load(gpt2_folder)
    oracle.assert_same_scores(seen["main"], true_scores(model, tok))
    oracle.assert_same_scores([own.log() for own in seen["judge"]], true_scores(*load(t5_folder)))
    assert {result["width"]["context"].item() for result in seen["padded"]} == {
        len(ids(tok, CONTEXTS[0])) - 1
    }
    assert seen["forced"][1]["width"]["context"].tolist() == [39]
    assert seen["forced"][1]["width"]["facts"].tolist() == [[tok.pad_token_id, 32, 32]]
    oracle.assert_same_scores(seen["stays"], seen["other"] * 2)
    assert abs(seen["other"][0] - seen["plain"][0]) > 1e-3
    assert seen["update"] == [
        (
            {"contexts": [0, 1], "candidates": [[0, 1, 2], [0]]},
            {"llm": "main_llm", "process_index": 1},
            {"lr": 1},
        ),
        ({"contexts": [2], "candidates": [[0, 1, 2]]}, {"llm": "main_llm", "process_index": 2}, {"lr": 1}),
    ]
    assert seen["no updater"] == [None]
    assert "llm_to_call" in str(seen["unnamed"])
    assert "['default', 'other']" in str(seen["adapter"])


def test_a_caller_without_a_launcher_says_how_to_start(gpt2_folder):
    with pytest.raises(UsageError, match=r"python -m lamorel_launcher\.launch"):
        Caller(config_v2(gpt2_folder))
    with pytest.raises(UsageError, match="instance of BaseUpdater"):
        Caller(config_v2(gpt2_folder), Learner)
