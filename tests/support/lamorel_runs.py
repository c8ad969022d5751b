"""Configs, heads and processes for the tests of Lamorel's interface."""

import multiprocessing
import os
import pickle
import sys
import traceback

import oracle
import torch
from omegaconf import OmegaConf

from lamorel import BaseModuleFunction
from sayso.compat.lamorel.settings import ModelV2, ModelV3
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.distributed.pickling import pack
from sayso.distributed.ranks import LOOPBACK, RankInfo
from sayso.distributed.rendezvous import serve_store

# Id 0 is "!", and trailing spaces belong to the context.
CONTEXTS = ["Goal: open the red door Action: ", "go", "You see a ball!", "Goal: open the red door Action: "]
CANDIDATES = [["turn left", "go forward!", "!"], [" up"], [" pick up the key", "", " no"], ["drop", "toggle"]]


def config_v2(path, llm=1, rl=1, more=None, **llm_args):
    counts = {"n_rl_processes": rl, "n_llm_processes": llm}
    model = {"model_path": path, "minibatch_size": 4, **llm_args}
    return OmegaConf.create({"distributed_setup_args": counts, "llm_args": model, **(more or {})})


def ids(tok, text):
    return tok(text, add_special_tokens=False).input_ids


def true_scores(model, tok, contexts=CONTEXTS, candidates=CANDIDATES):
    own_ids = [[ids(tok, candidate) for candidate in own] for own in candidates]
    return oracle.scores(model, [ids(tok, context) for context in contexts], own_ids)


def wrap(model, tok, v3=False, heads=None, **settings):
    wrapper = Wrapper(model, tok, (ModelV3 if v3 else ModelV2)(**settings))
    wrapper._module_functions.update(heads or {})
    return wrapper.eval()


class Spy(BaseModuleFunction):
    """Keeps what it is shown."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, forward_outputs, *, minibatch, tokenized_contexts, **kwargs):
        self.seen.append((forward_outputs, minibatch, tokenized_contexts, kwargs))
        return torch.zeros(len(tokenized_contexts))


class Value(BaseModuleFunction):
    """Reads the state that predicts the first token, at the position that Lamorel documents."""

    def __init__(self, pre_encoded=False):
        super().__init__()
        self.pre_encoded = pre_encoded

    def initialize(self):
        self.layer = torch.nn.Linear(32, 1)

    def forward(self, forward_outputs, minibatch, tokenized_contexts, **kwargs):
        if "decoder_hidden_states" in forward_outputs:
            return self.layer(forward_outputs["decoder_hidden_states"][-1][:, 0])
        places = [0 if self.pre_encoded else len(context["input_ids"]) for context in tokenized_contexts]
        return self.layer(forward_outputs["hidden_states"][-1][range(len(places)), places])


def in_processes(function, count):
    """Runs `function()` in each of `count` ranks, and gives each one's result, error or exit status.

    They are forked from one server that has done the imports, which a launcher's processes would each repeat.
    """
    context = multiprocessing.get_context("forkserver")
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "t5")]
    context.set_forkserver_preload(["sayso.compat.lamorel.server", "peft", "pytest", *models])
    store = serve_store(LOOPBACK, 0)
    processes, pipes = [], []
    try:
        for rank in range(count):
            ours, theirs = context.Pipe(duplex=False)
            variables = RankInfo(rank, count, rank, count, LOOPBACK, store.port).variables()
            processes.append(context.Process(target=_run, args=(pack(function), variables, theirs)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        return [_outcome(pipe, process) for pipe, process in zip(pipes, processes, strict=True)]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _outcome(pipe, process):
    assert pipe.poll(240), "a process hangs"
    try:
        return pickle.loads(pipe.recv_bytes())
    except EOFError:
        process.join()
        return process.exitcode


def _run(job, variables, pipe):
    os.environ.update(variables)
    try:
        outcome = pickle.loads(job)()
    except Exception as error:
        traceback.print_exc()
        outcome = error
    sys.stdout.flush()
    pipe.send_bytes(pickle.dumps(outcome))


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")
