"""Rows that must not be trained on, or cannot be."""

import json

import pytest
import runs
import tiny

import sayso
from sayso.policies.language import LanguagePolicy

PROMPTS = {"prompts": ["say one", "say two"], "eval_prompts": ["say red"], "reward": "toy_envs:says_good"}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.path": path, "data.batch": 4, "updates": 1}


@pytest.mark.parametrize(
    "algorithm", ["algorithm.name=sft", "algorithm.name=ilql", "algorithm.clone_updates=1"]
)
def test_data_with_a_held_out_prompt_is_left_out(algorithm, gpt2_folder, tmp_path, monkeypatch, caplog):
    recorded, record = set(), LanguagePolicy.record
    monkeypatch.setattr(LanguagePolicy, "record", lambda *given: recorded.add(given[2]) or record(*given))
    rows = [
        {"prompt": "say one", "completion": "kept"},
        {"text": "say reddish things"},
        {"prompt": " Say  RED", "completion": "leaked"},
        {"messages": [{"role": "user", "content": "say red"}, {"role": "assistant", "content": "leaked"}]},
        {"text": "say red, leaked"},
    ]
    data = write(tmp_path / "rows.jsonl", [row | {"reward": 1} for row in rows])
    runs.train(
        tmp_path / "run", gpt2_folder, {"env.id": "sayso/Prompts-v0", "env.kwargs": PROMPTS}, data, algorithm
    )
    assert recorded == {"kept", "say reddish things"}
    assert "since evaluation uses their prompts: 3" in caplog.text


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("source", ["prompts", "eval_prompts", "data"])
def test_an_overlong_row_is_named_before_training(source, chat, tmp_path):
    tok = tiny.tokenizer(chat=chat)
    model = tiny.save(tmp_path / "model", tiny.gpt2(tok, n_positions=64), tok)
    texts = [f"say {number}" for number in range(50)]
    texts[41] = "zq" * 40
    if source == "data":
        rows = [{"prompt": text, "completion": "go"} for text in texts]
        settings = {"algorithm.name": "sft", **write(tmp_path / "rows.jsonl", rows)}
    else:
        settings = {"env.id": "sayso/Prompts-v0", "env.kwargs": PROMPTS | {source: texts}}
    with pytest.raises(sayso.UsageError, match=r"row 42: .*window of 64"):
        runs.train(tmp_path / "run", model, settings)
    assert not list(tmp_path.glob("run/checkpoints/update-*"))
    assert runs.metrics(runs.train(tmp_path / "run", model, settings, "model.truncate=left"))
