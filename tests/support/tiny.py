"""Tiny random models and a tokenizer for them, built without a download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
)

CORPUS = (
    "Goal: open the red green blue door Observation: You see a ball key box wall Action: "
    "turn left right go forward pick up drop toggle say yes no good bad one two three step steps"
)
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(*, appends_eos=False, chat=False):
    """Byte-level, so it writes any text. Id 0 is a real token, and padding is the end token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator([CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    core.add_special_tokens(["</s>"])
    if appends_eos:
        end = [("</s>", core.token_to_id("</s>"))]
        core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=end)
    template = CHAT_TEMPLATE if chat else None
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", chat_template=template
    )


def word_tokenizer(words):
    """One token a word: a random model then writes any given word often enough to learn from it."""
    vocabulary = {word: index for index, word in enumerate([*words, "?", "</s>"])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def gpt2(tok, seed=0, **changes):
    """Dropout stays configured, as in real models."""
    torch.manual_seed(seed)
    end = tok.eos_token_id
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 512, **changes}
    return GPT2LMHeadModel(GPT2Config(vocab_size=len(tok), bos_token_id=end, eos_token_id=end, **sizes))


def t5(tok, seed=0, **changes):
    torch.manual_seed(seed)
    end = tok.eos_token_id
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, **changes}
    ids = {"eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": end}
    return T5ForConditionalGeneration(T5Config(vocab_size=len(tok), **ids, **sizes))


def save(folder, model, tok):
    model.save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)
