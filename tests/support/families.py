"""A tiny random model of any family in transformers.

Run as a command, this checks every family against the oracle and writes the table in docs/models.md.
"""

import logging
import re
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import oracle
import torch
import transformers
from transformers.models.auto import modeling_auto

from sayso import UsageError
from sayso.model import load

WINDOW = 4
_SIZES = {
    64: "vocab_size unpadded_vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim attention_hidden_size lru_width input_embedding_size output_embedding_size "
    "cross_attention_hidden_size intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    16: "kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim",
    8: "head_dim d_kv d_head kv_channels v_head_dim global_head_dim linear_key_head_dim "
    "linear_value_head_dim state_size mamba_d_state ssm_state_size mamba_chunk_size chunk_size "
    "hidden_size_per_layer_input",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim num_local_experts num_experts n_routed_experts moe_num_experts "
    "mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads sliding_window "
    "window_size attention_chunk_size attention_window_size sliding_window_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "bos_token_id decoder_start_token_id n_group n_groups topk_group first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_NEEDED = ("num_key_value_heads", "pad_token_id", "head_dim", "num_experts_per_tok", "n_routed_experts")
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3_text": _MIXED,
    "gemma4_text": {"global_head_dim": 8},
    "granitemoehybrid": _LINEAR,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "xlm": {"causal": True},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite": {"logits_scaling": 3.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR,
    "recurrent_gemma": {"num_hidden_layers": 3},
}

CONTEXTS = [[5, 9, 0, 7, 3, 11, 8, 4, 20, 6], [5, 9, 0, 7, 3, 11, 8, 4, 20, 6, 12, 13, 14], [5, 9, 30], [17]]
CANDIDATES = [[[12, 13], [12, 15, 16, 17, 18, 19, 21], [0]], [[3, 4]], [[22, 23, 24], [25]], [[26, 27]]]


def _small_settings(default):
    settings = {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **_small_settings(value)}
        elif name in SIZES and (isinstance(value, int) or (value is None and name in _NEEDED)):
            settings[name] = SIZES[name]
        elif name.endswith("layer_types") and value:
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    if "kv_lora_rank" in settings:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    return settings


def build(family, **changes):
    """Windows are shorter than the contexts above, and weights are large enough for any fault to show."""
    kind = transformers.CONFIG_MAPPING[family]
    seq2seq = family in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    role = {"decoder_start_token_id": 1} if seq2seq else {"is_decoder": True}
    config = kind(**{**_small_settings(kind()), **role, **CHANGES.get(family, {}), **changes})
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 3e7, "these settings do not make it tiny"
    torch.manual_seed(0)
    capped = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    model = auto.from_config(
        config, dtype=torch.float32, **({"attn_implementation": "eager"} if capped else {})
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn(parameter.shape))
    return model


def build_multimodal(family):
    """A model with a vision tower, as a checkpoint of this family holds it."""
    settings = _small_settings(transformers.CONFIG_MAPPING[family]())
    settings["text_config"] |= CHANGES.get(f"{family}_text", {})
    settings["vision_config"] |= {"depth": 1, "out_hidden_size": 32, "deepstack_visual_indexes": []}
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(
        transformers.CONFIG_MAPPING[family](**settings)
    )


def check(model):
    """Compare scores, gradients, stored keys and sampling with the oracle. Give the layout."""
    lm = load(model, precision="float32", device="cpu")
    oracle.assert_exact(lm, CONTEXTS, CANDIDATES)
    with torch.no_grad(), lm.frozen():
        lm.score(CONTEXTS[:1], CANDIDATES[:1])
        oracle.assert_same_scores(lm.score(CONTEXTS, CANDIDATES), oracle.scores(model, CONTEXTS, CANDIDATES))
        groups = lm.generate(CONTEXTS[1:3], max_new_tokens=WINDOW + 2, n=2, seed=0)
        for context, samples in zip(CONTEXTS[1:3], groups, strict=True):
            expected = [oracle.token_logprobs(model, context, sample.tokens) for sample in samples]
            oracle.assert_same_scores([sample.logprobs for sample in samples], expected)
    return lm.layout


def outcome(family):
    try:
        model = build(family)
        oracle.gradient(torch.cat(oracle.scores(model, CONTEXTS, CANDIDATES)).sum(), model.parameters())
    except Exception as error:
        return "Not checked", error
    try:
        return f"`{check(model)}`", None
    except UsageError as error:
        return "Refused", error
    except Exception as error:
        return "Differs", error


def main(names):
    warnings.simplefilter("ignore")
    logging.disable()
    every = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    every |= {*modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    groups = defaultdict(list)
    for family in names or sorted(every):
        result, error = outcome(family)
        groups[result].append(family)
        print(family, result, textwrap.shorten(repr(error), 200) if error else "", flush=True)
    if names:
        return
    order = ["`tree`", "`shared_encoder`", "`rows`", "Refused", "Differs", "Not checked"]
    rows = [f"| {key} | {len(groups[key])} | {', '.join(groups[key])} |" for key in order if groups[key]]
    head = f"| Layout | Count | Families in transformers {transformers.__version__} |\n| --- | --- | --- |"
    page = Path(__file__).parents[2] / "docs" / "models.md"
    table = "\n".join([head, *rows, ""])
    page.write_text(re.sub(r"\| Layout \| Count .*\n(\|.*\n)*", table, page.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
