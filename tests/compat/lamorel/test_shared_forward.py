"""Heads read from the prefix tree what padded rows would show them, and nothing more is computed."""

import families
import oracle
import pytest
import tiny
import torch
from lamorel_runs import CANDIDATES, CONTEXTS, Spy, ids, wrap

from lamorel import BaseModuleFunction
from sayso import UsageError
from sayso.compat.lamorel import shared_forward

TOK = tiny.tokenizer()
kinds = pytest.mark.parametrize("build", [tiny.gpt2, tiny.t5])
encodings = pytest.mark.parametrize("pre_encoded", [False, True])

# Each takes the logits, the layers' states, and the position that predicts a candidate's first token.
READS = {
    "value": lambda logits, states, first: states[-1][:, first, :],
    "score": lambda logits, states, first: logits[:, first:-1, :],
    "last": lambda logits, states, first: states[-1].to(torch.float32)[:, -1],
    "layer": lambda logits, states, first: states[1][..., first:, 2:5],
    "by row": lambda logits, states, first: torch.stack([logits[row][first] for row in range(len(logits))]),
    "before": lambda logits, states, first: logits[:, first - 1] + states[-1][:, first - 1, :1],
    "picked": lambda logits, states, first: logits[torch.arange(len(logits)), first, torch.tensor(5)],
    "two tokens": lambda logits, states, first: logits[:, first, [7, 5]],
    "masked": lambda logits, states, first: logits[
        torch.arange(logits.size(1)).expand(len(logits), -1) == first
    ],
    "whole": lambda logits, states, first: (
        torch.stack(states).mean((0, 2)) + logits.log_softmax(-1)[:, 0, :1]
    ),
}


class Reader(BaseModuleFunction):
    def __init__(self, read, pre_encoded):
        super().__init__()
        self.read, self.pre_encoded, self.seen = read, pre_encoded, []

    def forward(self, outputs, minibatch, tokenized_contexts):
        causal = "hidden_states" in outputs
        first = len(tokenized_contexts[0]["input_ids"]) if causal and not self.pre_encoded else 0
        states = outputs.hidden_states if causal else outputs["decoder_hidden_states"]
        self.seen.append(self.read(outputs["logits"], states, first))
        return torch.zeros(len(tokenized_contexts))


def plain_rows(model, pre_encoded, read, size):
    """What `read` finds in transformers' own output for Lamorel's padded minibatches."""
    rows = [
        (ids(TOK, context), ids(TOK, each))
        for context, own in zip(CONTEXTS, CANDIDATES, strict=True)
        for each in own
    ]
    width = max(len(context) for context, _ in rows)

    def padded(lines, width, left=False):
        gaps = [(width - len(line), 0) if left else (0, width - len(line)) for line in lines]
        found = [
            torch.nn.functional.pad(torch.tensor(line).long() + 1, gap)
            for line, gap in zip(lines, gaps, strict=True)
        ]
        return (torch.stack(found) - 1).clamp(min=0), torch.stack(found).bool().long()

    for start in range(0, len(rows), size):
        contexts, candidates = zip(*rows[start : start + size], strict=True)
        back = padded(candidates, max(map(len, candidates)))
        if model.config.is_encoder_decoder:
            begun = [
                torch.nn.functional.pad(x, (1, 0), value=v)
                for x, v in zip(back, (TOK.eos_token_id, 1), strict=True)
            ]
            out = model.eval()(*padded(contexts, width), *begun, output_hidden_states=True)
            yield read(out.logits, out.decoder_hidden_states, 0)
            continue
        line, mask = (torch.cat(pair, 1) for pair in zip(padded(contexts, width, True), back, strict=True))
        positions, cut = (mask.cumsum(1) - 1).clamp(min=0), (width - 1) * pre_encoded
        out = model.eval()(line, attention_mask=mask, position_ids=positions, output_hidden_states=True)
        yield read(out.logits[:, cut:], [each[:, cut:] for each in out.hidden_states], width - 1 - cut)


@kinds
@encodings
@pytest.mark.parametrize("name", READS)
def test_heads_see_the_numbers_and_gradients_of_padded_rows(build, pre_encoded, name):
    model, head = build(TOK), Reader(READS[name], pre_encoded)
    wrapper = wrap(model, TOK, heads={"head": head}, pre_encode_inputs=pre_encoded, minibatch_size=4)
    wrapper(["__score", "head"], CONTEXTS, CANDIDATES, require_grad=True)
    expected = list(plain_rows(model, pre_encoded, READS[name], 4))
    torch.testing.assert_close(head.seen, expected, atol=1e-4, rtol=0)
    losses = (sum(each.square().sum() for each in found) for found in (head.seen, expected))
    oracle.assert_same_gradient(*(oracle.gradient(loss, model.parameters()) for loss in losses))


@pytest.mark.parametrize("family", ["llama", "mistral", "opt", "bart", "lfm2"])
def test_other_families_show_the_same_with_and_without_the_tree(family, monkeypatch):
    model, seen = families.build(family), []
    monkeypatch.setattr(shared_forward, "CHUNK_LOGITS", 1)  # a pass for each minibatch
    for shares in (True, False):
        head = Reader(lambda logits, states, _: torch.cat([logits, *states], -1), True)
        wrapper = wrap(model, TOK, heads={"head": head}, pre_encode_inputs=True, minibatch_size=3)
        assert (wrapper.lm.layout == "rows") == (wrapper._sharing is None)
        wrapper._sharing = wrapper._sharing if shares else None
        wrapper(["head"], families.CONTEXTS, families.CANDIDATES)
        seen.append(head.seen)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=0)


@kinds
@encodings
@pytest.mark.parametrize(
    ("name", "tokens", "logits"),
    [("value", 3, []), ("score", 8, [12]), ("layer", 8, []), ("two tokens", 3, [2])],
)
def test_only_what_is_read_is_computed_and_only_once(build, pre_encoded, name, tokens, logits):
    model, contexts = build(TOK), [[*range(1, 41)], [*range(41, 71)], [*range(1, 41)]]
    head, candidates = Reader(READS[name], pre_encoded), [[[5, 6, 7], [5, 8, 7], [9]]] * 3
    wrapper = wrap(model, TOK, heads={"head": head}, pre_encode_inputs=pre_encoded, minibatch_size=3)
    stacks = [model.encoder, model.decoder] if build is tiny.t5 else [model]
    fed, heads = [], []
    assert wrapper.lm.layout != "rows"
    for embedding in {stack.get_input_embeddings() for stack in stacks}:
        embedding.register_forward_hook(lambda _, args, __: fed.append(args[0].numel()))
    model.lm_head.register_forward_hook(lambda _, args, __: heads.append(args[0].shape[-2]))
    wrapper(["head"], contexts, candidates)
    # For each distinct context: 5, 6 and 8, then the last tokens and the padding, and a decoder's start.
    assert sum(fed) == 70 + 2 * (tokens + (build is tiny.t5))
    assert heads == logits


def test_a_head_that_reads_nothing_runs_nothing_and_one_under_no_grad_spoils_no_other():
    model = tiny.gpt2(TOK)
    quiet = Reader(torch.no_grad()(READS["score"]), False)
    wrapper = wrap(model, TOK, heads={"spy": Spy(), "quiet": quiet})
    assert wrapper(["quiet", "__score"], CONTEXTS, CANDIDATES, require_grad=True)[0]["__score"].requires_grad
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    wrapper(["spy"], CONTEXTS, CANDIDATES)


def test_a_head_may_write_to_the_logits():
    def ban(logits, states, first):
        logits[:, :, 3] = -9.0
        logits[..., 4].fill_(-8.0)
        return logits[:, first, 3:5]

    head = Reader(ban, True)
    wrap(tiny.gpt2(TOK), TOK, heads={"head": head}, pre_encode_inputs=True)(["head"], ["a"], [["go"]])
    assert head.seen[0].tolist() == [[-9, -8]]


def test_a_gradient_that_would_be_lost_is_refused():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, states: states * 1)
        backward = staticmethod(lambda _, gradient: -gradient)

    head = Reader(lambda logits, states, first: Reversed.apply(states[-1]), True)
    wrapper = wrap(tiny.gpt2(TOK), TOK, heads={"head": head}, pre_encode_inputs=True)
    wrapper(["head"], ["a"], require_grad=True)
    with pytest.raises(UsageError, match="Index the output first"):
        head.seen[0].sum().backward()


@encodings
def test_the_encoder_runs_once_for_a_head_that_reads_it(pre_encoded):
    class Pooled(BaseModuleFunction):
        def forward(self, outputs, minibatch, tokenized_contexts):
            return outputs["encoder_last_hidden_state"].mean(1)[:, 0]

    model, runs, found = tiny.t5(TOK), [], []
    wrapper = wrap(model, TOK, heads={"head": Pooled()}, pre_encode_inputs=pre_encoded, minibatch_size=4)
    assert wrapper.lm.layout != "rows"
    model.encoder.register_forward_hook(lambda *_: runs.append(1))
    for _ in range(2):  # the first call scores on the tree alone
        runs.clear()
        results = wrapper(["__score", "head"], CONTEXTS, CANDIDATES, require_grad=True)
        loss = sum(each.sum() for result in results for each in result.values())
        found.append((results, oracle.gradient(loss, model.parameters())))
    assert len(runs) == 3  # minibatches
    torch.testing.assert_close(found[0][0], found[1][0], atol=1e-4, rtol=0)
    oracle.assert_same_gradient(found[0][1], found[1][1])


def test_a_models_own_generate_is_called():
    model = tiny.gpt2(TOK)
    wrapper = wrap(model, TOK)
    model.generate = lambda **options: type(model).generate(model, **options | {"max_new_tokens": 1})
    assert len(wrapper.generate(["go"], max_new_tokens=4, min_new_tokens=0)[0][0]["tokens"]) == 1
