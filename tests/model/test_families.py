import logging

import families
import oracle
import pytest
import torch

from sayso import UsageError
from sayso.model import load

LAYOUTS = {
    "tree": "llama qwen2 qwen3 mistral gemma gemma2 gemma3_text phi phi3 gpt2 opt gpt_neox gpt_bigcode "
    "mixtral qwen3_moe gpt_oss cohere2 granite olmo2 starcoder2 deepseek_v3 llama4_text lfm2 mamba2 "
    "qwen3_5_text",
    "shared_encoder": "t5 umt5 bart marian pegasus t5gemma",
    "rows": "bloom mpt gpt_neo mamba jamba rwkv switch_transformers m2m_100 roberta",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"), [(family, layout) for layout, names in LAYOUTS.items() for family in names.split()]
)
def test_a_family_is_exact_in_its_layout(family, layout):
    assert families.check(families.build(family)) == layout


def test_a_capped_model_is_exact_when_loaded_from_its_folder(tmp_path):
    model = families.build("gemma2")
    model.save_pretrained(tmp_path)
    lm, batch = load(tmp_path, precision="float32"), (families.CONTEXTS, families.CANDIDATES)
    assert lm.layout == "tree"
    oracle.assert_same_scores(lm.score(*batch), oracle.scores(model, *batch))


def test_the_probe_models_pass_their_sliding_window():
    narrow, wide = (families.build("mistral", sliding_window=size) for size in (families.WINDOW, 99))
    scores = (oracle.scores(model, families.CONTEXTS, families.CANDIDATES)[0] for model in (narrow, wide))
    assert not torch.allclose(*scores, atol=0.01)


@pytest.mark.parametrize("layout", ["tree", "rows"])
def test_long_rope_switches_for_each_sequence_by_its_own_length(layout):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
    model = families.build(
        "phi3", rope_parameters=rope, original_max_position_embeddings=11, sliding_window=None
    )
    lm = load(model, precision="float32", layout=layout)
    oracle.assert_exact(lm, families.CONTEXTS, families.CANDIDATES)
    context = families.CONTEXTS[0]
    sample = lm.generate([context], 4, seed=0, end_tokens=[])[0][0]
    steps = [oracle.run(model, context + sample.tokens[:count], [])[0] for count in range(4)]
    oracle.assert_same_scores(sample.logprobs, torch.cat(steps).log_softmax(-1)[range(4), sample.tokens])


def test_a_model_that_packing_would_change_falls_back_with_one_line(caplog):
    model = families.build("llama")
    # Like ALiBi, this counts along the row.
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, out: out + 0.01 * torch.arange(out.shape[1])[:, None]
    )
    with caplog.at_level(logging.WARNING, "sayso"):
        lm = load(model, precision="float32")
    assert (lm.layout, len(caplog.records)) == ("rows", 1)
    oracle.assert_exact(lm, families.CONTEXTS, families.CANDIDATES)
    with pytest.raises(UsageError, match="cannot use the layout 'tree'"):
        load(model, layout="tree")


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UsageError, match="not a causal model"):
        load(families.build("bert", is_decoder=False))
