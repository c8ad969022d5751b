import gc
import os
import signal
import threading

import oracle
import psutil
import pytest
import tiny
import torch
from processes import alive

import sayso
from sayso import SaysoError, UsageError

CONTEXTS = ["Goal: open the red door", "You see a ball", "Action:"]
CANDIDATES = [" turn left", " go forward"]


def children():
    return {child.pid for child in psutil.Process().children()}


def plain_scores(model, tok):
    return torch.stack(oracle.scores(model, tok(CONTEXTS).input_ids, [tok(CANDIDATES).input_ids] * 3))


def prefer_the_first(out, indices):
    return -torch.stack(out.scores).log_softmax(-1)[:, 0].sum(), len(indices)


@pytest.fixture(scope="module")
def served(gpt2_folder):
    before = children()
    with sayso.pool(gpt2_folder, workers=2, shard=True, precision="float32") as lm:
        lm.add_head("value", torch.nn.Linear(lm.hidden_size, 1))
        started = children() - before
        yield lm
    assert started
    assert not any(map(alive, started))


@pytest.fixture
def lm(served):
    start = served.state_dict()
    yield served
    served.load_state_dict(start)


@pytest.mark.slow
def test_scores_heads_and_samples_are_those_of_one_process(lm):
    model = tiny.gpt2(lm.tokenizer).eval()
    with torch.no_grad(), lm.frozen():
        expected = plain_scores(model, lm.tokenizer)
        torch.testing.assert_close(torch.stack(lm.score(CONTEXTS, CANDIDATES)), expected, atol=1e-4, rtol=0)
        values = lm.forward(CONTEXTS[:1], CANDIDATES).heads["value"]
        hidden = model.transformer(torch.tensor([lm.encode(CONTEXTS[0])[0]])).last_hidden_state[:, -1]
    weights = lm.state_dict()
    torch.testing.assert_close(values, hidden @ weights["heads.value.weight"].T + weights["heads.value.bias"])
    assert lm.score([], []) == lm.generate([]) == []
    drawn = []
    for policy in (lm, sayso.load(model, lm.tokenizer, precision="float32")):
        torch.manual_seed(5)
        drawn.append([sample.text for row in policy.generate([CONTEXTS[0]] * 3, 6, n=2) for sample in row])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 6  # no two workers share a random stream


@pytest.mark.slow
def test_updates_follow_plain_sgd_and_the_reference_stands_still(lm):
    model = tiny.gpt2(lm.tokenizer).eval()
    start, reference = plain_scores(model, lm.tokenizer).detach(), lm.reference()
    optimizer = lm.optimizer(torch.optim.SGD, lr=9.0)
    for rate in (0.1, 0.02):
        optimizer.set(lr=rate)
        stats = lm.update(CONTEXTS, CANDIDATES, prefer_the_first, optimizer, kl_to=reference)
        loss = -plain_scores(model, lm.tokenizer).log_softmax(-1)[:, 0].mean()
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=rate).step()
        assert stats["loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(lm.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    torch.testing.assert_close(torch.stack(reference.score(CONTEXTS, CANDIDATES)), start, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_mistakes_leave_the_pool_and_its_weights_as_they_were(lm):
    def broken(out, indices):
        return prefer_the_first(out, indices) if 0 not in indices else 1 / 0

    before, optimizer, lock = lm.state_dict(), lm.optimizer(lr=0.1), threading.Lock()
    with pytest.raises(SaysoError, match=r"(?s)^Traceback.*in broken.*Worker \d raised ZeroDivisionError"):
        lm.update(CONTEXTS, CANDIDATES, broken, optimizer)
    mistakes = {
        "longer than the model's window": lambda: lm.score(["yes", "red " * 600], CANDIDATES),
        "a row for each": lambda: torch.no_grad()(lm.forward)(
            CONTEXTS, CANDIDATES, reduce={"sum": torch.sum}
        ),
        "cannot return gradients": lambda: lm.forward(CONTEXTS, CANDIDATES),
        "must return Loss": lambda: lm.update(CONTEXTS[:1], CANDIDATES, lambda out, _: 0.5, optimizer),
        "must be a pair": lambda: lm.update(
            CONTEXTS[:1], CANDIDATES, lambda *given: (*prefer_the_first(*given), {"x": 1.0}), optimizer
        ),
        "top_k must be a whole number": lambda: lm.generate(CONTEXTS[:1], top_k=5.0),
        "cannot be sent": lambda: lm.update(CONTEXTS, CANDIDATES, lambda *_: lock, optimizer),
        "its own optimizer": lambda: lm.update(CONTEXTS, CANDIDATES, broken, None),
        "no setting 'rate'": lambda: optimizer.set(rate=1),
        "no weight 'other'": lambda: lm.load_state_dict({"other": torch.zeros(1)}),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UsageError, match=message):
            mistake()
    torch.testing.assert_close(lm.state_dict(), before, atol=0, rtol=0)
    assert lm.update(CONTEXTS, CANDIDATES, prefer_the_first, optimizer)["grad_norm"] > 0


@pytest.mark.slow
def test_replicas_step_a_column_major_weight_and_keep_a_references_weights(gpt2_folder):
    def loss(out, indices):
        return (out.heads["turn"] - 1).square().sum(), len(indices)

    head = torch.nn.Linear(32, 8)
    head.weight = torch.nn.Parameter(head.weight.detach().T.contiguous().T)
    options = {"precision": "float32", "train_blocks": 0, "heads": {"turn": head}}
    with sayso.pool(gpt2_folder, workers=2, **options) as lm:
        lm.update(CONTEXTS, [], loss, lm.optimizer(lr=0.01))
        weights, reference = lm.state_dict(), lm.reference()
        lm.load_state_dict(weights)
        with pytest.raises(UsageError, match="A reference shares"):
            lm.load_state_dict({name: weight + 1 for name, weight in weights.items()})
        torch.testing.assert_close(reference.score(CONTEXTS, CANDIDATES), lm.score(CONTEXTS, CANDIDATES))
    alone = sayso.load(gpt2_folder, **options)
    alone.update(CONTEXTS, [], loss, alone.optimizer(lr=0.01, foreach=False))
    torch.testing.assert_close(weights["heads.turn.weight"], head.weight.detach(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_an_interrupted_call_does_not_answer_the_next(lm):
    def interrupt_the_caller(logprobs):
        if os.environ["RANK"] == "0":
            os.kill(os.getppid(), signal.SIGUSR1)
        return logprobs[:, 0]

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with torch.no_grad(), pytest.raises(KeyboardInterrupt):
            lm.forward(CONTEXTS, CANDIDATES, reduce={"first": interrupt_the_caller})
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert lm.decode(lm.encode("yes")[0]) == "yes"


@pytest.mark.slow
def test_a_second_pool_serves_a_model_object_and_dies_alone(lm):
    before, tok = children(), tiny.tokenizer(appends_eos=True)
    other = sayso.pool(tiny.t5(tok), workers=1, tokenizer=tok, shard=True, offload=True)
    started = children() - before
    assert other.update(CONTEXTS, CANDIDATES, prefer_the_first, other.optimizer())["grad_norm"] > 0
    assert (lm.layout, other.layout) == ("tree", "shared_encoder")
    with pytest.raises(SaysoError, match="Worker 0 was killed by SIGKILL"):
        other.generate(CONTEXTS, adjust=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert not any(map(alive, started))
    with pytest.raises(UsageError, match="closed"):
        other.score(CONTEXTS, CANDIDATES)
    assert len(lm.score(CONTEXTS, CANDIDATES)) == 3


@pytest.mark.slow
def test_a_forgotten_pool_stops_its_workers():
    from sayso.distributed.pool import Client

    before, client = children(), Client(2, 60)
    started = children() - before
    del client
    gc.collect()
    assert started
    assert not any(map(alive, started))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "/no/such/folder"}, "no such folder"),
        ({"presicion": "auto"}, "presicion"),
        ({"workers": 0}, "workers must be"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_wrong_arguments_start_no_process(gpt2_folder, arguments, message):
    before = children()
    with pytest.raises(UsageError, match=message):
        sayso.pool(**{"model": gpt2_folder, **arguments})
    assert children() == before
