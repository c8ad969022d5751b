import families
import oracle
import peft
import pytest
import tiny
import torch

from sayso import UsageError
from sayso.model import Lora, ValueHead, load

BATCH = [[1, 2, 3, 4], [1, 2, 9]], [[[5, 6], [7]], [[0, 8]]]


def loss(out, indices):
    return sum(own.sum() for own in (*out.scores, *out.heads.values())), len(indices)


def train(lm, steps=2):
    """Gives the names of the weights that moved."""
    before = {name: parameter.detach().clone() for name, parameter in lm.named_parameters()}
    optimizer = lm.optimizer(lr=0.02)
    for _ in range(steps):
        lm.update(*BATCH, loss, optimizer)
    return {name for name, parameter in lm.named_parameters() if not torch.equal(parameter, before[name])}


def test_lora_trains_its_adapter_alone_and_stays_exact_with_dropout(build):
    lm = build(lora=Lora(rank=2, dropout=0.5))
    moved = train(lm)
    assert moved == {name for name, _ in lm.named_parameters() if "lora_" in name} != set()
    lm.model.train()
    oracle.assert_exact(lm, *BATCH)


def test_loras_settings_reach_the_adapter(tok):
    lm = load(tiny.gpt2(tok), lora={"rank": 3, "alpha": 6, "dropout": 0.25, "targets": ["c_attn"]})
    layer = lm.model.transformer.h[0].attn.c_attn
    assert (layer.r["default"], layer.scaling["default"], layer.lora_dropout["default"].p) == (3, 2, 0.25)
    assert all("c_attn" in name for name in train(lm))


@pytest.mark.parametrize("family", ["llama", "mamba", "mixtral", "bart"])
def test_default_lora_suits_other_families(family):
    lm = load(families.build(family), precision="float32", lora={})
    assert train(lm)
    oracle.assert_exact(lm, *BATCH)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"train_blocks": 1}, ("h.1.", "ln_f", "heads.")),
        ({"train_blocks": 0}, ("heads.",)),
        ({"freeze_embeddings": True}, (".h.", "ln_f", "heads.")),
        (
            {"train_blocks": 1, "lora": {}},
            (
                "h.1.attn.c_attn.lora",
                "h.1.attn.c_proj.lora",
                "h.1.mlp.c_fc.lora",
                "h.1.mlp.c_proj.lora",
                "heads.",
            ),
        ),
    ],
)
def test_only_the_chosen_weights_move(tok, options, parts):
    lm = load(tiny.gpt2(tok), precision="float32", heads={"value": ValueHead(32)}, **options)
    assert train(lm) == {name for name, _ in lm.named_parameters() if any(part in name for part in parts)}


@pytest.mark.parametrize("options", [{}, {"lora": {}}, {"train_blocks": 1}])
def test_the_reference_never_moves_and_shares_what_is_frozen(build, options):
    lm = build(heads={"value": ValueHead(32)}, **options)
    start, reference = oracle.scores(lm.model, *BATCH), lm.reference()
    train(lm)
    oracle.assert_same_scores(reference.score(*BATCH), start)
    assert not torch.allclose(lm.score(*BATCH)[0], start[0], atol=0.01)
    assert (len(reference.heads), reference.layout) == (0, lm.layout)
    for ours, theirs in zip(lm.model.parameters(), reference.parameters(), strict=True):
        assert (ours.data_ptr() == theirs.data_ptr(), theirs.requires_grad) == (not ours.requires_grad, False)


@pytest.mark.parametrize(("vocabulary", "trained"), [(64, True), (500_000, False)])
@pytest.mark.slow
def test_auto_freezes_only_large_embeddings(vocabulary, trained):
    model = families.build("gpt2", vocab_size=vocabulary)
    load(model, freeze_embeddings="auto")
    assert model.lm_head.weight.requires_grad == trained


def test_a_saved_adapter_continues_and_is_its_own_reference(gpt2_folder, tmp_path):
    first = load(gpt2_folder, precision="float32", lora={})
    train(first)
    first.model.save_pretrained(tmp_path)
    trained = oracle.scores(first.model, *BATCH)
    for source, options in [(gpt2_folder, {"adapter": tmp_path}), (tmp_path, {}), (first.model, {})]:
        lm = load(source, precision="float32", **options)
        reference = lm.reference()
        oracle.assert_same_scores(lm.score(*BATCH), trained)
        assert {"lora_" in name for name in train(lm)} == {True}
        oracle.assert_same_scores(reference.score(*BATCH), trained)
    with pytest.raises(UsageError, match="one adapter"):
        load(tmp_path, lora={})


def test_prompt_tuning_is_exact(tok):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    lm = load(peft.get_peft_model(tiny.gpt2(tok), settings), precision="float32")
    oracle.assert_exact(lm, *BATCH)


def test_qlora_trains_on_four_bit_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    families.build("llama", hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path)
    lm = load(tmp_path, precision="float32", device="cpu", quantize="nf4", lora={})
    start, reference = lm.score(*BATCH), lm.reference()
    assert lm.layout == "tree"
    assert any(parameter.dtype == torch.uint8 for parameter in lm.parameters())
    assert {"lora_" in name for name in train(lm)} == {True}
    oracle.assert_exact(lm, *BATCH)
    oracle.assert_same_scores(reference.score(*BATCH), start)


def test_an_adapter_that_transformers_added_is_exact():
    model = families.build("llama")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"]))
    assert families.check(model) == "tree"


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"lora": {"targets": ["q_proj", "v_prj"]}}, "'v_prj' matches no layer.*'v_proj'"),
        ("mixtral", {"lora": {"targets": ["w2", "q_proj", "w9"]}}, "'w9' matches no layer"),
        ("llama", {"lora": {"targets": ["q_proj", "lm_head"]}, "freeze_embeddings": True}, "True.*'lm_head'"),
        ("llama", {"lora": {"targets": ".*(q_proj|lm_head)"}, "train_blocks": 1}, "blocks=1.*'lm_head'"),
        ("llama", {"lora": {"targets": ["0.mlp.up_proj", "k_proj"]}, "train_blocks": 1}, "'0.mlp.up_proj'"),
        ("llama", {"lora": {}, "train_blocks": 0}, "would not train"),
        ("mamba", {"lora": {"targets": ["x_proj", "dt_proj"]}}, "never calls 'dt_proj'"),
    ],
)
def test_a_target_that_would_not_train_is_refused_and_the_model_is_left_as_it_was(family, options, message):
    model = families.build(family)
    before = {name: weight.requires_grad for name, weight in model.named_parameters()}
    with pytest.raises(UsageError, match=message):
        load(model, **options)
    assert {name: weight.requires_grad for name, weight in model.named_parameters()} == before
    assert train(load(model, precision="float32", lora={}))


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", ["embed_tokens", "lm_head", "1.mlp.up_proj"]), ("bart", ["fc1", "encoder_attn.k_proj"])],
)
def test_every_target_that_is_accepted_trains(family, targets):
    moved = train(load(families.build(family), precision="float32", lora={"targets": targets}))
    assert all(any(f"{target}.lora_" in name for name in moved) for target in targets)


def test_without_the_check_a_stored_run_gets_the_weights_that_it_trained():
    lora = {"targets": ["q_proj", "lm_head", "v_prj"]}
    lm = load(families.build("llama"), lora=lora, freeze_embeddings=True, check_targets=False)
    assert {name.split(".")[-4] for name, p in lm.named_parameters() if p.requires_grad} == {"q_proj"}


@pytest.fixture
def saved_adapter(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    peft.get_peft_model(families.build("llama"), config).save_pretrained(tmp_path)
    return tmp_path


def test_modules_to_save_train_or_are_refused(saved_adapter):
    moved = train(load(families.build("llama"), precision="float32", adapter=saved_adapter))
    assert any("lm_head.modules_to_save" in name for name in moved)
    with pytest.raises(UsageError, match="freezes the adapter on 'lm_head'"):
        load(families.build("llama"), adapter=saved_adapter, freeze_embeddings=True)


@pytest.mark.parametrize("state", ["frozen", "disabled", "merged"])
def test_an_adapter_that_cannot_train_scores_but_is_not_updated(saved_adapter, state):
    model = peft.PeftModel.from_pretrained(
        families.build("llama"), saved_adapter, is_trainable=state != "frozen"
    )
    {"frozen": model.eval, "disabled": model.disable_adapter_layers, "merged": model.merge_adapter}[state]()
    lm = load(model, precision="float32", heads={"value": ValueHead(model.config.hidden_size)})
    oracle.assert_same_scores(lm.score(*BATCH), oracle.scores(model, *BATCH))
    for attempt in (lm.optimizer, lambda: lm.update(*BATCH, loss, torch.optim.SGD(lm.parameters()))):
        with pytest.raises(UsageError, match=f"adapter 'default' is {state}"):
            attempt()


def test_heads_can_be_trained_over_a_saved_adapter_that_is_frozen_on_purpose(saved_adapter):
    model = families.build("llama")
    heads = {"value": ValueHead(model.config.hidden_size)}
    lm = load(model, precision="float32", adapter=saved_adapter, train_blocks=0, heads=heads)
    assert {name.split(".")[0] for name in train(lm)} == {"heads"}
