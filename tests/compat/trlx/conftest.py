import pytest
import tiny
from accelerate import Accelerator
from fake_wandb import fake_wandb  # noqa: F401

from sayso.compat.trlx.data import default_configs
from sayso.compat.trlx.data.method_configs import RFTConfig


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Ids 0 to 7 are the words a to h, and 9 both ends and pads."""
    tok = tiny.word_tokenizer("abcdefgh")
    models = {"causal": tiny.gpt2(tok, initializer_range=0.1), "seq2seq": tiny.t5(tok)}
    return {kind: tiny.save(tmp_path_factory.mktemp(kind), model, tok) for kind, model in models.items()}


@pytest.fixture
def configure(folders, tmp_path):
    """A tiny config. Keywords are dotted keys, with __ for the dot."""

    def config(method, kind="causal", **changes):
        base = getattr(default_configs, f"default_{method.replace('rft', 'sft')}_config")()
        if method == "rft":
            base.method, base.train.trainer = RFTConfig(n_generations_per_prompt=8), "AccelerateRFTTrainer"
        train = {"batch_size": 4, "total_steps": 2, "seq_length": 16, "tracker": None}
        return base.evolve(
            train={**train, "checkpoint_dir": str(tmp_path / "ckpts")},
            model={"model_path": folders[kind], "model_arch_type": kind, "num_layers_unfrozen": -1},
            tokenizer={"tokenizer_path": folders[kind]},
            optimizer={"kwargs": {"lr": 3e-3}},
            method={"gen_kwargs": {"max_new_tokens": 3}} | ({"num_rollouts": 4} if method == "ppo" else {}),
        ).evolve(**{key.replace("__", "."): value for key, value in changes.items()})

    return config


@pytest.fixture
def logged(monkeypatch):
    """The values that went to the tracker, by key."""
    values = {}

    def log(self, stats, step):
        for key, value in stats.items():
            values.setdefault(key, []).append(value)

    monkeypatch.setattr(Accelerator, "log", log)
    return values
