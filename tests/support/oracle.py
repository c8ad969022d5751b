"""The slow, obvious computation: plain transformers, one unpadded sequence at a time."""

import torch


def _unmasked(ids, prefix=""):
    """Some families would otherwise hide any token that has the padding's id."""
    return {
        f"{prefix}input_ids": torch.tensor([ids]),
        f"{prefix}attention_mask": torch.ones(1, len(ids)).long(),
    }


def run(model, context, candidate):
    """Logits and last hidden states, [T + 1, ...]: where each token is predicted, and after the last."""
    context, candidate = list(context), list(candidate)
    was_training = model.training
    model.eval()
    options = {"output_hidden_states": True, "use_cache": False}
    if model.config.is_encoder_decoder:
        start = getattr(model.config, "decoder_start_token_id", None)
        fed = [model.config.bos_token_id if start is None else start, *candidate]
        out = model(**_unmasked(context), **_unmasked(fed, "decoder_"), **options)
        hidden = out.decoder_hidden_states[-1]
    else:
        out = model(**_unmasked(context + candidate), **options)
        hidden = out.hidden_states[-1]
    model.train(was_training)
    read = slice(-len(candidate) - 1, None)
    return out.logits[0, read].float(), hidden[0, read]


def distributions(model, context, candidate, temperature=1.0):
    """[T, V] log-probabilities where each of the candidate's tokens is predicted."""
    return (run(model, context, candidate)[0][:-1] / temperature).log_softmax(-1)


def token_logprobs(model, context, candidate, temperature=1.0):
    return distributions(model, context, candidate, temperature)[range(len(candidate)), list(candidate)]


def scores(model, contexts, candidates):
    """For contexts and per-context candidates as ids, what `lm.score` should give."""
    return [
        torch.stack([token_logprobs(model, context, candidate).sum() for candidate in own])
        for context, own in zip(contexts, candidates, strict=True)
    ]


def gradient(loss, parameters):
    """The loss's gradient as one vector, leaving the parameters' own untouched."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained, materialize_grads=True)])


def stored_gradient(parameters):
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])


def assert_same_scores(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), atol=1e-4, rtol=0)


def assert_same_gradient(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= 1e-3 * expected.norm()


def assert_exact(lm, contexts, candidates):
    """Scores, and the gradient of an uneven sum of them."""
    actual, expected = lm.forward(contexts, candidates).scores, scores(lm.model, contexts, candidates)
    assert_same_scores(actual, expected)
    weights = torch.arange(1.0, 1 + sum(map(len, expected))).cos()
    found, wanted = (gradient(torch.cat(s) @ weights, lm.model.parameters()) for s in (actual, expected))
    assert_same_gradient(found, wanted)
