import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts its background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # the imported libraries would make each full collection take a second


@pytest.fixture(scope="session")
def shared_data():
    """Gives the path of a reference file, or skips the test where the file is absent."""

    def find(name):
        path = Path(__file__).parents[2] / "shared" / "data" / name
        if not path.exists():
            pytest.skip(f"the reference data ../shared/data/{name} is absent")
        return path

    return find


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    import tiny

    tok = tiny.tokenizer()
    return tiny.save(tmp_path_factory.mktemp("gpt2"), tiny.gpt2(tok), tok)


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    import tiny

    tok = tiny.tokenizer(appends_eos=True)
    return tiny.save(tmp_path_factory.mktemp("t5"), tiny.t5(tok), tok)


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the curves takes longer than a tiny run."""
    monkeypatch.setattr("sayso.report.write_report", lambda runs: None)


@pytest.fixture(scope="session")
def word_model(tmp_path_factory):
    import tiny
    from toy_envs import WORDS

    tok = tiny.word_tokenizer(WORDS)
    return tiny.save(tmp_path_factory.mktemp("words"), tiny.gpt2(tok), tok)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    import tiny

    tok = tiny.tokenizer(chat=True)
    return tiny.save(tmp_path_factory.mktemp("chat"), tiny.gpt2(tok), tok)


@pytest.fixture(scope="session")
def played(gpt2_folder, tmp_path_factory):
    """A run whose episodes, with chosen and written steps, serve as data."""
    import runs

    return runs.train(
        tmp_path_factory.mktemp("played"), gpt2_folder, {"env.id": "toy_envs:Mixed", "updates": 3}
    )
