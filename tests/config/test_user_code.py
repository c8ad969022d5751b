import os
import subprocess
import sys
import textwrap

import pytest

from sayso.config.user_code import UserCode


def define(source):
    namespace = {"__name__": "__main__"}
    exec(textwrap.dedent(source), namespace)
    return namespace["reward"]


def digests(source):
    return UserCode({"reward": define(source)}).digests


JUDGE = """
class Judge:
    def __init__(self):
        self.words = ["good", "A"]
    def __call__(self, text):
        return text in self.words
reward = Judge()
"""
# In each, the test changes A to B.
EDITS = [
    "reward = lambda x: x == 'A'",
    "reward = lambda x: [each in {'A', 'z'} for each in x]",
    "WORD = 'A'\ndef helper(x): return x == WORD\ndef reward(x): return helper(x)",
    "def make(table): return lambda x: table[x]\nreward = make({'good': 'A'})",
    "import functools\nreward = functools.partial(lambda x, words: x in words, words=['A'])",
    "import functools\n@functools.cache\ndef reward(x): return 'A'",
    "import torch\n@torch.no_grad()\ndef reward(x): return 'A'",
    "import re\nRULE = re.compile('A+')\ndef reward(x): return RULE.match(x)",
    "def reward(x, *, word='A'): return word",
    "class Parent:\n  @property\n  def word(self): return 'A'\nclass reward(Parent): pass",
    "class Tally:\n  def add(self, x): return 'A'\ntally = Tally()\ndef reward(x): return tally.add(x)",
    "import types\nargs = types.SimpleNamespace(word='A')\ndef reward(x): return args.word",
    "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass J:\n  w: list\n"
    "  def f(self): return self.w\nreward = J(['A']).f",
    "import numpy\nTABLE_ = numpy.array([ord('A')])\ndef reward(x): return TABLE_[x]",
    "pick = {'A': max}.get('\\x41', min)\ndef reward(x): return pick(x)",
    "import torch\nnet = torch.nn.PReLU(init=ord('A'))\ndef reward(x): return net(x)",
    "class Row:\n  def __init__(self, w): self.w = w\nrows = [Row(w) for w in 'A' + 'z' * 99]\n"
    "def reward(x): return rows[x].w",
    JUDGE,
    *(
        f"import {module}\nVALUE = {module}.{value}\ndef reward(x): return VALUE(x)"
        for module, value in [
            ("collections", "deque(['A'])"),
            ("collections", "ChainMap({'k': 'A'})"),
            ("collections", "UserDict({1: 'A'})"),
            ("types", "MappingProxyType({'k': 'A'})"),
            ("omegaconf", "OmegaConf.create({'k': {'words': ['A']}, 'later': '???'})"),
            ("string", "Template('A $word')"),
            ("numpy", "vectorize(lambda x: 'A')"),
            ("datetime", "timedelta(days=ord('A'))"),
            ("re", "compile('A').match"),
            ("pandas", "DataFrame({'word': ['A'], 'pay': [1]})"),
            ("pandas", "Series([1], index=['A'])"),
            ("datasets", "Dataset.from_dict({'word': ['z', 'A']}).select([1])"),
        ]
    ),
    "import functools\n@functools.singledispatch\ndef reward(x): pass\nreward.register(str, lambda x: 'A')",
    "state = {'calls': 0, 'word': 'A'}\ndef reward(x):\n  state['calls'] += 1\n  return state['word']",
    "import collections.abc as abc\nclass Endless(abc.Sequence):\n  def __len__(self): return 10**15\n"
    "  def __getitem__(self, at): return 'A'\ntasks = Endless()\ndef reward(x): return tasks[x]",
    "FOLDER = '/models/' + 'A' + '/final'\ndef reward(x): return FOLDER",
]


@pytest.mark.parametrize("source", EDITS)
def test_an_edit_changes_a_digest(source):
    before, after = digests(source), digests(source.replace("'A", "'B").replace('"A', '"B'))
    assert before == digests(source)
    assert any(before[path] != after[path] for path in before.keys() & after.keys())


def test_an_operator_counts():
    assert digests("reward = lambda x: x + 1") != digests("reward = lambda x: x - 1")
    assert digests("reward = lambda x: x < 1") != digests("reward = lambda x: x > 1")


@pytest.mark.parametrize(
    "source",
    [
        "UPDATES = {}\ndef reward(x): return 1",
        "# {}\n\n\ndef reward(x):\n  'Pays {}.'\n  return 1",
        "def other(): return {}\ndef reward(x): return 1",
        "import argparse\nargs = argparse.Namespace(updates={}, pay=1)\ndef reward(x): return args.pay",
        "settings = dict(updates={}, pay=1)\ndef reward(x): return settings['pay']",
        "import omegaconf\nc = omegaconf.DictConfig(dict(updates={}, pay=1))\ndef reward(x): return c.pay",
    ],
)
def test_an_unrelated_edit_changes_none(source):
    assert digests(source.format(3, 3)) == digests(source.format(40, 40))


@pytest.mark.parametrize(
    "source",
    [
        "calls = 0\ndef reward(x):\n  global calls\n  calls += 1",
        "seen = []\ndef reward(x): seen.append(x)",
        "cache = {}\ndef reward(x): cache[x] = 1",
        "def make(n=0):\n  def f(x):\n    nonlocal n\n    n += 1\n  return f\nreward = make()",
        "def make(n): return lambda x: n['a'].append(x)\nreward = make({'a': []})",
        "class J:\n  def __init__(self): self.n, self.memo = 0, {}\n"
        "  def __call__(self, x): self.n += 1; self.memo[x] = 1\nreward = J()",
        "class J:\n  n = 0\n  def __call__(self, x): J.n += 1\nreward = J()",
        "import collections\nn = collections.Counter()\ndef reward(x): n['calls'] += 1",
        "model = None\ndef reward(x):\n  global model\n  model = model or {'a': object()}",
        "import random\nrng = random.Random()\ndef reward(x): return rng.random()",
    ],
)
def test_counters_and_caches_do_not_count(source):
    reward = define(source)
    code = UserCode({"reward": reward})
    with code.running():
        reward("text")
    assert UserCode({"reward": reward}).digests == code.digests
    reward("a call of the user's own")
    assert UserCode({"reward": reward}).digests.items() >= code.digests.items()


def test_a_value_that_running_changes_counts_as_it_started():
    source = "state = dict(weight={}, n=0)\ndef reward(x):\n  state['weight'] /= 2\n  state['n'] += 1"
    reward = define(source.format(2.0))
    for _ in range(2):
        with UserCode({"reward": reward}).running():
            reward("text")
    assert UserCode({"reward": reward}).digests == digests(source.format(2.0)) != digests(source.format(0.5))
    reward.__globals__["state"]["weight"] = 3.0
    assert UserCode({"reward": reward}).digests == digests(source.format(3.0))


@pytest.mark.parametrize(
    "made",
    [
        "pathlib.Path(__file__).parent",
        "{'data': os.path.join(os.path.dirname(__file__), 'data')}",
        "os.environ['JUDGE_API_KEY']",
        "{'Authorization': 'Bearer ' + os.environ['JUDGE_API_KEY']}",
        "time.time()",
        "time.time_ns()",
        "time.perf_counter()",
        "datetime.datetime.now()",
        "tempfile.TemporaryDirectory()",
        "pathlib.Path((kept := tempfile.TemporaryDirectory(prefix='judge')).name, 'scratch.txt')",
    ],
)
def test_a_value_that_each_process_makes_anew_is_no_change(made, monkeypatch):
    def found(project):
        monkeypatch.setenv("JUDGE_API_KEY", f"made-up-{project}")
        imports = f"import datetime, os, pathlib, tempfile, time\n__file__ = '/{project}/code/rewards.py'"
        return digests(f"{imports}\nMADE = {made}\ndef reward(x): return MADE")

    assert found("here") == found("there")


def test_many_objects_and_long_chains_of_them_make_few_digests():
    source = """
    class Node:
        def __init__(self, next): self.next = next
    rows, chain = [Node(n) for n in range(1000)], None
    for _ in range(5000): chain = Node(chain)
    def reward(x): return rows[x].next, chain.next
    """
    assert len(digests(source)) < 50


def test_a_librarys_code_is_not_read():
    source = "import json, sayso.errors\nfrom textwrap import fill\ndef reward(x): return fill(json.dumps(x))"
    assert set(digests(source)) == {"reward", "reward > fill", "reward > json"}


@pytest.mark.slow
def test_digests_are_the_same_in_every_process():
    program = """
from sayso.config.user_code import UserCode
WORDS = {"a", "b", "c", "d", frozenset("xyz")}
PAY = {word: object() for word in WORDS}
def reward(x): return x in {"e", "f", "g"} or PAY[x] or WORDS
print(UserCode({"reward": reward}).digests)
"""
    found = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(found) == 1
