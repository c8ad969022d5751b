"""What a script changes in the trainer or the model takes effect, or is refused by name."""

from contextlib import nullcontext
from functools import partial, partialmethod, wraps
from operator import attrgetter

import pytest
import tiny
import torch
from torch.nn.utils import parameters_to_vector
from transformers import BatchEncoding

from sayso.compat import trl
from sayso.errors import UsageError

ROW, LOGITS = (2, 4), (2, 4, 10)  # of the fixture's batch
POSITIONAL = {
    "prepare_model_inputs": [list, list],
    "batched_forward_pass": [trl.AutoModelForCausalLMWithValueHead, list, list, BatchEncoding],
    "compute_rewards": [(2,), ROW, ROW, ROW],
    "_kl_penalty": [(4,), (4,)],
    "compute_advantages": [ROW] * 3,
    "train_minibatch": [ROW, ROW, ROW, LOGITS, ROW, ROW, ROW, ROW],
    "loss": [ROW, ROW, LOGITS, ROW, ROW, ROW, ROW, ROW],
    "_early_stop": [()],
    "record_step_stats": [],
}
ON_PADDED_ROWS = ("prepare_model_inputs", "batched_forward_pass", "train_minibatch", "loss")


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def sgd(model):
    return {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


@pytest.mark.parametrize("name", POSITIONAL)
@pytest.mark.parametrize("way", ["subclass", "instance", "class"])
def test_an_override_gets_trls_arguments_and_trains_as_the_fast_path(
    build, batch, tok, name, way, monkeypatch
):
    tok.padding_side, seen, direct = "left", [], []
    fast, method = build(given=sgd, early_stopping=True), getattr(trl.PPOTrainer, name)
    fast.step(*batch)

    @wraps(method)
    def override(self, *args, **kwargs):
        seen.append([tuple(each.shape) if torch.is_tensor(each) else type(each) for each in args])
        return method(self, *args, **kwargs)

    if way == "class":
        monkeypatch.setattr(trl.PPOTrainer, name, override)
    kind = type("Mine", (trl.PPOTrainer,), {name: override} if way == "subclass" else {})
    trainer = build(given=sgd, early_stopping=True, kind=kind)
    if way == "instance":
        setattr(trainer, name, partial(override, trainer))
    run_body = trainer.model.run_body
    trainer.model.run_body = lambda *args, **inputs: direct.append(1) or run_body(*args, **inputs)
    trainer.step(*batch)
    assert seen[0] == POSITIONAL[name]
    assert bool(direct) == (name in ON_PADDED_ROWS)
    torch.testing.assert_close(weights(trainer.model), weights(fast.model))


def test_the_results_of_overrides_are_used(build, batch):
    class Mine(trl.PPOTrainer):
        def compute_rewards(self, scores, logprobs, ref_logprobs, masks):
            assert logprobs.shape == LOGITS
            return masks * 2.0, masks * 0.0, masks * 0.0

        def loss(self, old_logprobs, values, logits, vpreds, logprobs, mask, advantages, returns):
            return 3 * self.model.v_head.summary.bias[0], 0, {"mine": returns.max()}

    trainer = build(given=sgd, kind=Mine, kl_penalty="full", lam=1.0)
    before = trainer.model.v_head.summary.bias.item()
    assert trainer.step(*batch)["ppo/mine"] == pytest.approx(6)
    assert trainer.model.v_head.summary.bias.item() == pytest.approx(before - 0.3)


def test_rejected_minibatches_move_nothing_on_padded_rows(build, batch):
    trainer = build(learning_rate=1e-2)
    trainer.loss = partial(trl.PPOTrainer.loss, trainer)
    trainer.step(*batch)
    before, trainer.config.ratio_threshold = weights(trainer.model), 0.5
    with pytest.warns(UserWarning, match="ratio_threshold"):
        trainer.step(*batch)
    assert torch.equal(weights(trainer.model), before)


def test_replaced_parts_are_used(build, batch, tok):
    trainer = build()
    trainer.ref_model = trl.AutoModelForCausalLMWithValueHead(tiny.gpt2(tok, seed=1, initializer_range=1.0))
    trainer.kl_ctl = trl.trainer.FixedKLController(0.5)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0)
    trainer.optimizer.zero_grad = partial(trainer.optimizer.zero_grad, set_to_none=False)
    before, stats = weights(trainer.model), trainer.step(*batch)
    assert abs(stats["objective/kl"]) > 1
    assert stats["objective/kl_coef"] == trainer.kl_ctl.value == 0.5
    assert torch.equal(weights(trainer.model), before)
    assert all(weight.grad.eq(0).all() for weight in trainer.model.parameters())


def test_a_models_own_forward_and_generate_are_called(batch, tok):
    class Mine(trl.AutoModelForCausalLMWithValueHead):
        def forward(self, **inputs):
            logits, loss, values = super().forward(**inputs)
            return logits, loss, values * 0 + 7

        def generate(self, input_ids, **options):
            return torch.cat([input_ids, torch.full((1, options["max_new_tokens"]), 5)], 1)

    trainer = trl.PPOTrainer(trl.PPOConfig(batch_size=2), Mine.from_pretrained(tiny.gpt2(tok)), None, tok)
    assert trainer.step(*batch)["ppo/val/mean"] == 7
    assert [row.tolist() for row in trainer.generate(batch[0], lambda: 2, return_prompt=False)] == [
        [5, 5]
    ] * 2


@pytest.mark.parametrize("part", ["model", "ref_model", "model.pretrained_model", "model.v_head"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward"])
def test_a_hook_sees_padded_rows_until_it_is_removed(build, batch, part, kind):
    trainer, shapes = build(), []
    register = getattr(attrgetter(part)(trainer), f"register_{kind}_hook")

    def hook(module, args, inputs, *_):
        shapes.append(tuple((args[0] if args else inputs["input_ids"]).shape[:2]))

    with register(hook, with_kwargs=True):
        trainer.step(*batch)
    assert set(shapes) == {(2, 5)}
    assert not trainer._needs_padded_rows()


def test_what_a_hook_returns_is_used(build, batch):
    def favour_five(module, args, output):
        output.logits = output.logits + 100 * torch.eye(10)[5]

    trainer = build()
    trainer.model.register_forward_hook(lambda module, args, out: (*out[:2], out[2] * 0 + 7))
    assert trainer.step(*batch)["ppo/val/mean"] == 7
    trainer.model.pretrained_model.register_forward_hook(favour_five)
    assert trainer.generate(batch[0][0], max_new_tokens=3, return_prompt=False).tolist() == [[5, 5, 5]]
    trainer._engine.sharded = True
    with pytest.raises(UsageError, match=r"put a hook on model\.pretrained_model, which needs whole weights"):
        trainer.step(*batch)


def test_a_wrapper_with_heads_of_its_own_saves_and_loads_them(gpt2_folder, tmp_path):
    class Mine(trl.PreTrainedModelWrapper):
        supported_args = ("costs",)

        def __init__(self, pretrained_model, costs=1):
            super().__init__(pretrained_model)
            self.v_head, self.c_head = trl.models.ValueHead(self.config), torch.nn.Linear(32, costs)

    model = Mine.from_pretrained(gpt2_folder, costs=3)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(Mine.from_pretrained(tmp_path, costs=3).state_dict(), model.state_dict())


def test_what_cannot_be_honoured_is_refused(build, batch, tok):
    with pytest.raises(UsageError, match=r"Mine overrides _generate_batched.*override generate"):
        build(kind=type("Mine", (trl.PPOTrainer,), {"_generate_batched": lambda self: None}))
    model = type("Mine", (trl.AutoModelForCausalLMWithValueHead,), {"_split_kwargs": classmethod(print)})
    with pytest.raises(UsageError, match="Mine overrides _split_kwargs"):
        model.from_pretrained(tiny.gpt2(tok))
    trainer = build()
    trainer.loss, trainer._engine.sharded = print, True
    with pytest.raises(UsageError, match="replaced loss, which needs whole weights"):
        trainer.step(*batch)


def test_a_dataset_that_fills_no_batch_is_refused_when_it_is_read(build):
    loader = build(given={"dataset": [1]}).dataloader
    assert len(loader) == 0
    with pytest.raises(UsageError, match="1 rows do not fill one batch of 2"):
        iter(loader)


def test_a_replaced_body_is_used(build, batch, tok):
    trainer, other = build(), tiny.gpt2(tok, seed=1, initializer_range=1.0).eval()
    trainer.ref_model.pretrained_model = other
    assert abs(trainer.step(*batch)["objective/kl"]) > 1
    trainer.model.pretrained_model, query = other, batch[0][0]
    expected = other.generate(query[None], max_new_tokens=6)
    assert torch.equal(trainer.generate(query, max_new_tokens=6), expected)


def test_a_bodys_own_generate_and_a_new_peft_context_are_called(build, batch):
    trainer, entered = build(), []
    trainer.model.pretrained_model.generate = lambda input_ids, **_: input_ids.repeat(1, 2)
    assert trainer.generate(batch[0][0]).tolist() == [[1, 2, 3] * 2]
    trainer.optional_peft_ctx = lambda: nullcontext(entered.append(1))
    trainer.step(*batch)
    assert entered


def test_a_partial_method_is_an_override_and_rewards_need_no_kl(build, batch):
    def loss(self, *args, name):
        policy, value, stats = trl.PPOTrainer.loss(self, *args)
        return policy, value, stats | {name: value}

    def rewards(self, *args):
        return trl.PPOTrainer.compute_rewards(self, *args)[:2]

    methods = {"loss": partialmethod(loss, name="mine"), "compute_rewards": rewards}
    assert build(kind=type("Mine", (trl.PPOTrainer,), methods)).step(*batch)["ppo/mine"] > 0


def test_a_step_of_ones_own_finds_trls_attributes_and_is_logged_at_new_steps(build, batch):
    trainer, steps = build(kind=type("Mine", (trl.PPOTrainer,), {"step": lambda *_: {}})), []
    assert not hasattr(trainer, "highest_reward")
    assert build(push_to_hub_if_best_kwargs={"repo_id": "someone/model"}).compare_step == 0
    assert trainer.data_collator([{"input_ids": batch[0][0], "attention_mask": batch[0][0]}]).to("cpu")
    trainer.config.log_with, trainer.accelerator.log = "tensorboard", lambda _, step: steps.append(step)
    for _ in range(2):
        trainer.log_stats(trainer.step(*batch), {}, batch[2])
    assert steps == [1, 2]


def test_a_last_batch_may_be_smaller(build, batch):
    trainer = build(batch_size=4)
    trainer.config.batch_size = 3
    assert len(trainer.step(*(rows + rows[:1] for rows in batch))["objective/kl_dist"]) == 3


@pytest.mark.parametrize("module", ["trainer.ppo_trainer", "core"])
def test_a_replaced_function_is_refused(module):
    with pytest.raises(UsageError, match=rf"replaces trl\.{module}\.masked_whiten"):
        attrgetter(module)(trl).masked_whiten = print
