import pytest
import tiny
import torch
from tokenizers import decoders, processors

from sayso import UsageError
from sayso.model import load


@pytest.fixture(scope="module")
def wrapping():
    """Puts the end token before and after a text."""
    tok = tiny.tokenizer()
    end = [("</s>", tok.eos_token_id)]
    tok.backend_tokenizer.post_processor = processors.TemplateProcessing("</s> $A </s>", special_tokens=end)
    return tok


def bare(tok, text):
    return tok(text, add_special_tokens=False).input_ids


def test_a_causal_context_gets_bos_alone_and_gives_up_its_spaces(wrapping):
    lm, end = load(tiny.gpt2(wrapping), wrapping), wrapping.eos_token_id
    assert lm.encode("go  ", ["left", [3]]) == ([end, *bare(wrapping, "go")], [bare(wrapping, "  left"), [3]])
    assert lm.encode((4, 5), ["left"], add_eos=True) == ([4, 5], [[*bare(wrapping, "left"), end]])
    assert lm.decode([*bare(wrapping, "go left"), end]) == "go left"


def test_an_encoder_gets_the_tokenizers_default(wrapping):
    lm = load(tiny.t5(wrapping), wrapping)
    assert lm.encode("go ", ["left"]) == (wrapping("go ").input_ids, [bare(wrapping, "left")])


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.t5])
def test_special_tokens_can_be_left_out(wrapping, make):
    assert load(make(wrapping), wrapping, special_tokens=False).encode("go")[0] == bare(wrapping, "go")


def test_text_scores_as_its_ids_do(gpt2, tok):
    by_ids = gpt2.score([torch.tensor(bare(tok, "go"))], [[[*bare(tok, " left"), tok.eos_token_id]]])
    assert gpt2.score(["go "], ["left"], add_eos=True) == by_ids


def test_an_empty_context_starts_from_bos_if_there_is_one(gpt2, t5, tok):
    assert gpt2.encode("")[0] == [tok.eos_token_id]
    with pytest.raises(UsageError, match="empty"):
        t5.encode([])


def test_text_needs_a_tokenizer(tok):
    with pytest.raises(UsageError, match="no tokenizer"):
        load(tiny.gpt2(tok)).score(["go"], [[[1]]])


def test_too_long_an_input_is_refused_or_truncated(wrapping):
    model, end = tiny.gpt2(wrapping, n_positions=8), wrapping.eos_token_id
    context = [end, *range(9)]
    assert load(model).score([context[:6]], [[[1, 2]]])[0].isfinite()
    with pytest.raises(UsageError, match=r"12 tokens.*window of 8"):
        load(model).score([context], [[[1, 2]]])
    assert load(model, wrapping, truncate="left").encode(context, [[1, 2]])[0] == [end, 4, 5, 6, 7, 8]
    assert load(model, wrapping, truncate="right").encode(context, room=3)[0] == [end, 0, 1, 2, 3]
    with pytest.raises(UsageError, match="candidate of 8 tokens"):
        load(model, truncate="left").encode([1], [[1] * 8])


def test_only_a_tokenizer_that_strips_a_texts_first_space_drops_it(tok):
    pieces = tiny.word_tokenizer(["▁go", "▁left", "ward"])
    pieces.backend_tokenizer.decoder = decoders.Metaspace()
    rules = load(tiny.gpt2(pieces), pieces).token_rules
    assert (rules.drops_space(0, 1), rules.drops_space(1, 2)) == (True, False)
    assert not load(tiny.gpt2(tok), tok).token_rules.drops_space(*bare(tok, " go left"))
