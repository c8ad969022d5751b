"""Chat templates that behave as those of four model families do, and tiny tokenizers for them."""

import functools
import json

import tiny
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

# Thinking is shown only after the user's last message, and there it is shown even where it is empty.
QWEN = """\
{% set found = namespace(asked=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set found.asked = loop.index0 %}{% endif %}{% endfor %}
{% if tools %}{{ '<|open|>system\\n# Tools\\n' + tools | tojson + '<|shut|>\\n' }}{% endif %}
{% for m in messages %}
{% if m.role == 'assistant' %}
{% set parts = m.content.split('</think>') %}
{% set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}
{{ '<|open|>assistant\\n' -}}
{% if loop.index0 > found.asked and (thought or loop.last) %}
{{ '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' + parts[-1].lstrip('\\n') -}}
{% else %}{{ parts[-1].lstrip('\\n') if parts[1:] else m.content }}{% endif %}
{% for call in m.tool_calls or [] %}
{{ '\\n' * (m.content != '' or not loop.first) -}}
{{ '<tool_call>\\n' + call.function | tojson + '\\n</tool_call>' -}}
{% endfor %}
{{ '<|shut|>\\n' -}}
{% elif m.role == 'tool' %}
{{ '<|open|>user\\n<tool_response>\\n' + m.content + '\\n</tool_response><|shut|>\\n' -}}
{% elif m.role in ('user', 'system') %}{{ '<|open|>' + m.role + '\\n' + m.content + '<|shut|>\\n' -}}
{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant\\n' -}}
{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"""

# A BOS, the date, trimmed contents, and one call at a time as bare JSON.
LLAMA = """\
{{ bos_token + '<|open|>system<|body|>\\n\\nToday: ' + strftime_now('%d %b %Y') -}}
{{ ('\\n' + tools | tojson if tools else '') + '<|shut|>' -}}
{% for m in messages %}
{{ '<|open|>' + {'tool': 'ipython'}.get(m.role, m.role) + '<|body|>\\n\\n' -}}
{% if 'tool_calls' in m %}
{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
{% set called = m.tool_calls[0].function %}
{{ '{"name": "' + called.name + '", "parameters": ' + called.arguments | tojson + '}' -}}
{% else %}{{ m.content | trim }}{% endif %}
{{ '<|shut|>' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant<|body|>\\n\\n' }}{% endif %}"""

# No system turn and no tools. Roles must alternate, and a content may be a list of parts.
GEMMA = """\
{% set system = messages[0] if messages[0].role == 'system' else none %}
{% macro text(m) %}
{{ m.content | trim if m.content is string else m.content | map(attribute='text') | map('trim') | join -}}
{% endmacro %}
{{ bos_token -}}
{% for m in messages[1 if system else 0:] %}
{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}\
{% endif %}
{{ '<|open|>' + ('user' if m.role == 'user' else 'model') + '\\n' -}}
{{ (text(system) + '\\n\\n' if system and loop.first else '') + text(m) + '<|shut|>\\n' -}}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>model\\n' }}{% endif %}"""

# Channels, and three ways to close a turn. Analysis goes once a later turn has an answer.
OSS = """\
{{ '<|open|>system<|body|>Date: ' + strftime_now('%Y-%m-%d') + (tools | tojson if tools else '') -}}
{{ '<|shut|>' -}}
{% for m in messages %}
{% if m.role == 'assistant' %}
{% set answers = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}
{% set is_last = loop.last and not add_generation_prompt %}
{% if m.thinking and (is_last or (m.tool_calls and not answers | list)) %}
{{ '<|open|>assistant<|channel|>analysis<|body|>' + m.thinking + '<|shut|>' -}}
{% endif %}
{% if m.tool_calls %}
{% set called = m.tool_calls[0].function %}
{{ '<|open|>assistant to=' + called.name + '<|channel|>commentary<|body|>' -}}
{{ called.arguments | tojson + '<|call|>' -}}
{% else %}
{{ '<|open|>assistant<|channel|>final<|body|>' + m.content + ('<|return|>' if is_last else '<|shut|>') -}}
{% endif %}
{% elif m.role == 'tool' %}
{% if not loop.previtem.tool_calls %}{{ raise_exception('A result without a call') }}{% endif %}
{{ '<|open|>functions<|body|>' + m.content | tojson + '<|shut|>' -}}
{% else %}{{ '<|open|>' + m.role + '<|body|>' + m.content + '<|shut|>' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant' }}{% endif %}"""

# It ignores tools and their calls, and prints any role, as SmolLM2's does.
PLAIN = """\
{% for m in messages %}{{ '<|open|>' + m.role + '\\n' + m.content + '<|shut|>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}"""

TEMPLATES = {"qwen": QWEN, "llama": LLAMA, "gemma": GEMMA, "oss": OSS, "plain": PLAIN}
VOCABULARIES = ("bytes", "sentencepiece")

_SPECIAL = ["<s>", "</s>", "<|open|>", "<|body|>", "<|shut|>", "<|channel|>", "<|call|>", "<|return|>"]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CORPUS = [tiny.CORPUS, 'system user assistant model\n\n{"name": "add", "arguments": {"a": 1, "b": 2}}']


def tokenizer(template, vocabulary="bytes", **options):
    """Its EOS token closes no turn, as in a base model. `template` is a style's name, or Jinja."""
    core = Tokenizer.from_str(_core(vocabulary))
    template = TEMPLATES.get(template, template)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template, **options
    )


@functools.cache
def _core(vocabulary):
    core = Tokenizer(models.BPE(byte_fallback=vocabulary != "bytes"))
    if vocabulary == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # a text gains a space before its first word, and loses it when it is decoded
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        spaces = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
        core.decoder, alphabet = decoders.Sequence(spaces), list(map(chr, range(33, 127)))
    core.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    stored = json.loads(core.to_str())
    if vocabulary != "bytes":
        known = stored["model"]["vocab"]
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
    core = Tokenizer.from_str(json.dumps(stored))
    core.add_special_tokens(_SPECIAL)
    core.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    bos = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return core.to_str()


def model(folder, template, vocabulary="bytes", positions=2048, **options):
    tok = tokenizer(template, vocabulary, **options)
    return tiny.save(folder, tiny.gpt2(tok, n_positions=positions, n_layer=1, initializer_range=0.3), tok)


def say(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def caller(folder):
    """A model that often calls the tool `ring`: it has a token for a whole call, and one for a broken one."""
    tok = tokenizer("qwen")
    tok.add_tokens(calls := [tagged("ring"), "<tool_call>?</tool_call>"])
    net = tiny.gpt2(tok, n_layer=1, n_positions=2048)
    with torch.no_grad():
        net.transformer.ln_f.weight[0], net.transformer.ln_f.bias[0] = 0, 1
        likely = tok.convert_tokens_to_ids([*calls, "<|shut|>"])
        net.transformer.wte.weight[likely, 0] = torch.tensor([6.5, 5, 6])
    return tiny.save(folder, net, tok)
