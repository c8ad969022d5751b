"""Sampling on a server, against one that these tests run on loopback."""

import socket
import threading
from pathlib import Path

import pytest
import runs
import tiny
import torch
from fake_vllm import error, serving
from toy_envs import WORDS

import sayso
from sayso.distributed.launch import run_workers

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]

LORA = {
    "env.id": "toy_envs:Echo",
    "model.lora.rank": 4,
    "algorithm": {"name": "grpo", "steps": 1, "group_size": 4, "epochs": 1, "minibatch": 64},
    "env.count": 8,
    "optimizer": {"lr": 3e-2, "decay": None},
    "policy.max_new_tokens": 2,
}


def train(folder, model, server, *settings):
    return runs.train(folder, model, LORA, {"rollout.server": server.url}, *settings)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_run_learns_from_replies_that_the_server_samples(lag, word_model, tmp_path):
    task = {"env.kwargs.words": ["red"], "env.count": 16, "policy.max_new_tokens": 1, "updates": 14}
    # The tiny model's frozen vocabulary head has logits too small for a sure reply at temperature 1.
    task |= {"policy.temperature": 0.1, "optimizer.lr": 3e-3, "algorithm.entropy": 0, "eval.curve": False}
    with serving(word_model) as server:
        lines = runs.metrics(train(tmp_path, word_model, server, task, {"rollout.lag": lag}))
    assert lines[0]["return"] < 0.3
    assert lines[-1]["return"] > 0.8
    assert max(line["server_gap_max"] for line in lines) < 1e-4
    assert sum("return_token_ids" in body for _, body, _ in server.requests) == 16 * (14 + lag) + 1
    assert (server.loads, server.adapters) == (14, {})
    assert not list(tmp_path.glob(".sayso*"))


def test_a_small_gap_is_corrected_and_the_critic_stays_with_the_trainer(word_model, tmp_path):
    settings = {"algorithm": {"name": "ppo", "kl": 0.1}, "env.id": "toy_envs:Mixed", "algorithm.steps": 4}
    with serving(word_model, noise=0.02) as server:
        run = train(tmp_path, word_model, server, settings, {"policy.temperature": 0.7, "eval.every": 2})
    first = runs.metrics(run)[0]
    assert first["first_ratio_error"] < 1e-5
    assert first["kl"] == 0
    assert 1e-3 < first["importance_error"] < 0.1
    assert 1e-3 < first["server_gap"] < first["server_gap_max"]
    assert all(step["value"] is not None for line in runs.episodes(run) for step in line["steps"])


def test_a_reply_ends_at_a_stop_string(word_model, tmp_path):
    with serving(word_model) as server:
        run = train(
            tmp_path, word_model, server, {"policy": {"stop": ["o"], "max_new_tokens": 12}, "updates": 1}
        )
    steps = [step for line in runs.episodes(run) for step in line["steps"]]
    assert not any("o" in step["action"] for step in steps)
    assert any(step["finished"] and len(step["tokens"]) == len(step["logprobs"]) < 12 for step in steps)


def train_quietly(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sayso.report.write_report", lambda runs: None)
        return runs.train(*job)


def test_two_sharded_workers_get_the_replies_of_one(word_model, tmp_path):
    with serving(word_model) as server:
        one = train(tmp_path / "one", word_model, server)
        job = (tmp_path / "two", word_model, LORA, {"rollout.server": server.url, "distributed.shard": True})
        two = run_workers(train_quietly, job, workers=2)
    replies = [[line["steps"][0]["tokens"] for line in runs.episodes(run)] for run in (one, two)]
    assert replies[0] == replies[1]
    assert runs.metrics(two)[1]["loss"] == pytest.approx(runs.metrics(one)[1]["loss"], abs=1e-4)


def hang_up():
    raise ConnectionError


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (hang_up, "cannot be reached"),
        (lambda: threading.Event().wait(7) or hang_up(), "did not answer /v1/completions within 5 s"),
        (lambda: error(500, "The engine is dead\x1b[2J"), r"with 500: .*The engine is dead\\"),
        (lambda: (200, "<html>"), "not vLLM's"),
        (lambda: (200, {"choices": [{"text": "red"}]}), "not vLLM's"),
    ],
    ids=["dead", "slow", "error", "no JSON", "no ids"],
)
def test_a_failing_server_is_one_message_and_the_run_resumes(fault, message, word_model, tmp_path):
    def third_batch(route, body):
        return fault() if "return_token_ids" in body and server.loads == 3 else None

    settings = {"updates": 3, "distributed.timeout": 5 if "within" in message else 600}
    with serving(word_model, fault=third_batch) as server:
        with pytest.raises(sayso.SaysoError, match=f"^The server at {server.url} .*{message}"):
            train(tmp_path / "broken", word_model, server, settings)
        assert runs.state(tmp_path / "broken")["update"] == 2
        resumed, whole = (
            train(tmp_path / name, word_model, server, "updates=3") for name in ("broken", "whole")
        )
    assert runs.outcome(resumed) == runs.outcome(whole)


def test_a_dropped_connection_changes_nothing(word_model, tmp_path):
    seen = set()

    def once_each(route, body):
        if "return_token_ids" in body and body["seed"] not in seen:
            seen.add(body["seed"])
            hang_up()

    with serving(word_model, fault=once_each) as server:
        dropped, whole = (train(tmp_path / name, word_model, server) for name in ("dropped", "whole"))
    assert runs.outcome(dropped) == runs.outcome(whole)


def test_a_reload_that_did_nothing_is_noticed(word_model, tmp_path):
    with (
        serving(word_model, reloads=False) as server,
        pytest.raises(sayso.SaysoError, match="reload did nothing"),
    ):
        train(tmp_path, word_model, server, {"updates": 9, "optimizer.lr": 1e-4})
    assert runs.state(tmp_path)["update"] == len(runs.metrics(tmp_path)) > 0


def test_another_model_is_noticed_before_the_first_update(word_model, tmp_path):
    tokenizer = tiny.word_tokenizer(WORDS)
    other = tiny.gpt2(tokenizer)
    with torch.no_grad():
        other.transformer.wte.weight.copy_(other.transformer.wte.weight.roll(1, 0))
    with (
        serving(tiny.save(tmp_path / "other", other, tokenizer)) as server,
        pytest.raises(sayso.SaysoError, match="serves another model"),
    ):
        train(tmp_path / "run", word_model, server)
    assert not runs.metrics(tmp_path / "run")


def test_log_probabilities_from_before_the_temperature_are_refused(word_model, tmp_path):
    with (
        serving(word_model, raw_logprobs=True) as server,
        pytest.raises(sayso.UsageError, match="processed_logprobs"),
    ):
        train(tmp_path, word_model, server, {"policy.temperature": 0.5})


def test_mistakes_are_refused_before_the_model_loads(word_model, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for settings, message in [
            ({}, "cannot be reached"),
            ({"rollout.server": "127.0.0.1"}, "must be a URL"),
            ({"rollout.server": "http://127.0.0.1:80000"}, "must be a URL"),
            ({"model.lora": None}, "cannot load full weights"),
            ({"algorithm.name": "ilql", "data.path": "rows.jsonl"}, "ilql .*rollout.server"),
            ({"policy.kind": "random"}, "random .*rollout.server"),
        ]:
            with pytest.raises(sayso.SaysoError, match=message):
                runs.train(tmp_path / "run", word_model, LORA, {"rollout.server": url}, settings)


def test_only_the_callers_url_is_contacted_and_none_of_it_is_stored(word_model, tmp_path, monkeypatch):
    with serving(word_model) as proxy, serving(word_model) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("VLLM_API_KEY", "a-secret-key\n")
        run = train(tmp_path, word_model, server, {"rollout.server": f"{server.url}/v1/"})
        assert {key for _, _, key in server.requests} == {"Bearer a-secret-key"}
        stored = b"".join(runs.contents(run).values())
        assert server.url.encode() not in stored
        assert b"a-secret-key" not in stored

        config = Path(run, "config.yaml")
        config.write_text(config.read_text().replace("rollout:\n", f"rollout:\n  server: {proxy.url}\n"))
        assert proxy.url in config.read_text()
        sayso.evaluate(run, episodes=2)
        sayso.train(run, updates=3)
    assert not proxy.requests
