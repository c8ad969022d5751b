"""The examples of the README and of every page in docs/ run, made small, and their links resolve.

A page's `sh` and `python` blocks run in order, in a folder of its own. Its Python blocks share their names,
and a block with `title="x.py"` is saved as that file.
"""

import glob
import importlib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pages
import pytest
import tiny
from transformers import GPT2ForSequenceClassification

from sayso import UsageError, cli
from sayso.commands import train
from sayso.config.loading import lookup, replaced

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]

SKIPPED = (
    r"^(pip|make|pytest|\. \.venv/bin/activate)\b",  # they install or test the project
    r"^(torchrun|sbatch)\b",  # they need a cluster
    r"\bpython benchmarks/",  # they are only of use at full size
    r"^sayso launch .*\bexamples/",  # compat/launch/test_script.py runs these scripts
    r"^tensorboard\b|\bwandb\b",  # a server, and an account
    r"^CUDA_VISIBLE_DEVICES=",  # they need GPUs and vLLM; policies/test_server.py has a server of its own
)
# The most that a training gets, once its settings have been checked as they are written.
LIMITS = {
    "updates": 3,
    "workers": 1,
    "env.count": 4,
    "env.max_steps": 4,
    "policy.max_new_tokens": 16,
    "algorithm.steps": 2,
    "algorithm.group_size": 4,
    "algorithm.epochs": 1,
    "algorithm.clone_updates": 1,
    "data.batch": 4,
    "eval.episodes": 2,
}
EPISODES = 2  # of `sayso eval` and `sayso generalise`


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A tiny model's folder for each name on the hub that the docs and the recipes use."""
    tok, t5_tok = tiny.tokenizer(), tiny.tokenizer(appends_eos=True)
    chat_tok = tiny.tokenizer(chat=True)
    labelled = tiny.gpt2(tok, id2label={0: "NEGATIVE", 1: "POSITIVE"}, pad_token_id=tok.pad_token_id).config
    built = {
        "google/flan-t5-small": (tiny.t5(t5_tok), t5_tok),
        "distilbert/distilgpt2": (tiny.gpt2(tok), tok),
        "HuggingFaceTB/SmolLM2-135M-Instruct": (tiny.gpt2(chat_tok, n_positions=2048), chat_tok),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
            GPT2ForSequenceClassification(labelled),
            tok,
        ),
    }
    return {name: tiny.save(tmp_path_factory.mktemp("model"), *parts) for name, parts in built.items()}


@pytest.fixture
def folder(models, tmp_path, monkeypatch):
    """A working directory like a clone's, in which a hub name is the path of a tiny model."""
    for name, model in models.items():
        shutil.copytree(model, tmp_path / name)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for config in tmp_path.glob("examples/**/*.yaml"):  # Hydra runs their scripts in another directory
        config.write_text(re.sub("|".join(models), lambda name: models[name[0]], config.read_text()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    yield tmp_path
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.fixture
def small_training(monkeypatch):
    as_written = train.training_config

    def limited(recipe, overrides):
        config = as_written(recipe, overrides)
        for key, most in LIMITS.items():
            config = replaced(config, key, min(lookup(config, key), most))
        return config

    monkeypatch.setattr(train, "training_config", limited)
    # Drawing takes longer than a tiny run. `sayso report` still draws.
    monkeypatch.setattr(train, "report", SimpleNamespace(write_report=lambda runs: None))


def run_command(command):
    """Run a plain `sayso` command in this process, which saves its imports, and any other in a shell."""
    if any(re.search(rule, command) for rule in SKIPPED):
        return
    program, *words = shlex.split(command, comments=True)
    if program != "sayso" or any(re.match(r"\d?[<>|&;]|.*\$", word) for word in words):
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", command], check=True, stdin=subprocess.DEVNULL)
        return
    words = [path for word in words for path in ("*" in word and sorted(glob.glob(word))) or [word]]
    if words[0] in ("eval", "generalise"):
        words.append(f"--episodes={EPISODES}")
    assert not cli.app(words, prog_name="sayso", standalone_mode=False)  # it returns the exit status


def run_page(page):
    names = {"__name__": "__main__"}
    for example in pages.examples(page):
        try:
            if example.kind == "file":
                Path(example.file).write_text(example.text, encoding="utf-8")
                importlib.invalidate_caches()
                if example.file.endswith(".py"):  # even if no later command uses it
                    compile(example.text, example.file, "exec")
            elif example.kind == "python":
                exec(compile("\n" * (example.line - 1) + example.text, page, "exec"), names)
            else:
                run_command(example.text)
        except Exception as error:
            error.add_note(f"in the example at {page.name}:{example.line}")
            raise


@pytest.mark.slow
@pytest.mark.usefixtures("folder", "small_training")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    run_page(ROOT / page)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    assert pages.broken_links(ROOT / page) == []


@pytest.mark.slow
@pytest.mark.usefixtures("small_training")
@pytest.mark.parametrize(
    ("language", "example", "error"),
    [
        ("sh", "sayso train quickstart \\\n  algorithm.stepz=1", UsageError),
        ("sh", "sayso train quickstart updates=many", UsageError),
        ("", "sayso report runs/absent", UsageError),
        ("sh", "cat absent.txt | sort", subprocess.CalledProcessError),
        ("python", "import sayso; sayso.absent()", AttributeError),
        ('python title="unused.py"', "def broken(:", SyntaxError),
    ],
)
def test_a_broken_example_fails_with_its_line(folder, language, example, error):
    page = folder / "page.md"
    page.write_text(f"# Page\n\n```{language}\n{example}\n```\n")
    with pytest.raises(error, match=r"page\.md:4"):
        run_page(page)


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# RLHF: `lm.score`\n## Twice\n## Twice\n```sh\n# Comment\n```\n")
    whole = ["#top", "other.md", "other.md#rlhf-lmscore", "other.md#twice-1", "https://example.org/a#b"]
    broken = ["#bottom", "absent.md", "other.md#twice-2", "other.md#comment"]
    links = " ".join(f"[text]({link})" for link in [*whole, *broken])
    (tmp_path / "page.md").write_text(f"# Top\n{links} ![picture](absent.png) `[code](absent)`\n")
    assert pages.broken_links(tmp_path / "page.md") == [*broken, "absent.png"]
