import pytest
import runs
import tiny
from toy_envs import WORDS


@pytest.fixture(autouse=True)
def no_report(no_report):
    """For every test in this folder."""


@pytest.fixture(scope="session")
def word_model(tmp_path_factory):
    tok = tiny.word_tokenizer(WORDS)
    return tiny.save(tmp_path_factory.mktemp("words"), tiny.gpt2(tok), tok)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    tok = tiny.tokenizer(chat=True)
    return tiny.save(tmp_path_factory.mktemp("chat"), tiny.gpt2(tok), tok)


@pytest.fixture(scope="session")
def played(gpt2_folder, tmp_path_factory):
    """A run whose episodes, with chosen and written steps, serve as data."""
    return runs.train(
        tmp_path_factory.mktemp("played"), gpt2_folder, {"env.id": "toy_envs:Mixed", "updates": 3}
    )
