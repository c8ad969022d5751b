import pickle
import re
import signal
import threading
from functools import partial

import oracle
import tiny
import torch

from sayso.distributed.failure import Failure, WorkerError
from sayso.distributed.pickling import pack, pack_result
from sayso.distributed.worker import run_job


def test_a_model_that_has_returned_hidden_states_can_be_sent():
    model = tiny.gpt2(tiny.tokenizer())
    expected = oracle.run(model, [1, 2], [3])
    torch.testing.assert_close(oracle.run(pickle.loads(pack(model)), [1, 2], [3]), expected)


def test_a_tokenizer_that_holds_a_pattern_can_come_back():
    tok = tiny.tokenizer()
    tok.words = re.compile(r"\w+")
    assert pickle.loads(pack_result(tok)).words == tok.words


def test_a_signal_to_one_worker_is_a_named_failure_for_its_launcher():
    job = pack(partial(signal.default_int_handler, signal.SIGTERM, None))
    error = run_job(job, "Worker 1").error()
    assert isinstance(error, WorkerError)
    assert "Worker 1 was ended by a signal" in str(error)


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def test_an_error_arrives_as_itself_where_it_can_be_rebuilt_and_else_as_its_description():
    def sent(error):
        return pickle.loads(pickle.dumps(Failure.of(error, "Rank 3").with_original(error))).error()

    same = sent(KeyError("door"))
    assert (type(same), same.args) == (KeyError, ("door",))
    assert Failure.of(same, "Rank 0").message.endswith("Rank 3 raised KeyError: 'door'")
    for error in (TwoPartError("no", "key"), ValueError(threading.Lock())):
        assert type(sent(error)) is WorkerError
        assert f"Rank 3 raised {type(error).__name__}" in str(sent(error))
