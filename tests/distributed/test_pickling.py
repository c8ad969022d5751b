import pickle
import re
import signal
from functools import partial

import oracle
import tiny
import torch

from sayso.distributed.failure import WorkerError
from sayso.distributed.pickling import pack, pack_result
from sayso.distributed.worker import _answer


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
    error = _answer(None, job, "Worker 1").error()
    assert isinstance(error, WorkerError)
    assert "Worker 1 was ended by a signal" in str(error)
