"""ILQL's targets and heads."""

import json

import pytest
import runs
import torch

import sayso
from sayso.algorithms import ilql


def learned_q(folder, model, row, *more):
    """The Q-value of the row's first action, after training on that row alone."""
    (folder / "rows.jsonl").write_text(json.dumps(row) + "\n")
    data = {
        "data.path": folder / "rows.jsonl",
        "data.batch": 1,
        "prompt.template": "raw",
        "prompt.history": 1,
    }
    algorithm = {"name": "ilql", "gamma": 0.5, "epochs": 12, "ilql": {"cql_weight": 0, "target_rate": 1}}
    rates = {"lr": 0, "head_lr": 2e-3, "decay": 10, "floor": 0.05}
    run = runs.train(
        folder / "run", model, data, {"algorithm": algorithm, "optimizer": rates, "updates": 12}, *more
    )
    lm, step = sayso.load(run), row["steps"][0]
    _, (action,) = lm.encode(step["observation"], [step["action"]])
    hidden = lm.forward([step["observation"]], [[]]).heads["q"]
    return lm.heads["q"].target_q_values(hidden, torch.tensor(action)).item()


def step(observation, reward):
    return {"observation": observation, "action": "go", "candidates": ["go", "say"], "reward": reward}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "setting", "expected"),
    [
        ({"stop": "end", "steps": [step("red", 1)]}, "bootstrap", 1),
        ({"stop": "time_limit", "steps": [step("red", 1)]}, "end", 1),
        ({"stop": "time_limit", "steps": [step("red", 1)]}, "bootstrap", 2),
        # Red pays 1 and leads to blue, which leads back to red.
        (
            {"stop": "time_limit", "steps": [step("red", 1), step("blue", 0)], "final_observation": "red"},
            "bootstrap",
            4 / 3,
        ),
    ],
)
def test_a_time_limit_is_no_end(row, setting, expected, word_model, tmp_path):
    found = learned_q(tmp_path, word_model, row, f"algorithm.time_limit={setting}")
    assert found == pytest.approx(expected, abs=0.1)


def test_a_run_logs_the_observation_at_which_its_time_limit_cut(tmp_path):
    cut = {"policy.kind": "random", "env.id": "toy_envs:Corridor", "env.max_steps": 2}
    for line in runs.episodes(runs.train(tmp_path, "none", cut)):
        assert line["final_observation"] == f"at {sum(step['action'] == 'go' for step in line['steps'])}"


def test_the_heads_give_the_plain_q_values_and_keep_none_for_the_backward_pass(monkeypatch):
    tokens, vocabulary = 40, 1000
    monkeypatch.setattr(ilql, "CHUNK_Q_VALUES", 7 * vocabulary)
    torch.manual_seed(0)
    heads = ilql.QHeads(8, vocabulary)
    for weight in heads.parameters():
        weight.data.normal_(std=0.1)
    hidden, actions = torch.randn(tokens, 8, requires_grad=True), torch.randint(vocabulary, (tokens,))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        taken, logsumexps = heads.q_values(hidden, actions)
    assert sum(kept) < tokens * vocabulary / 10

    plain, targets = (torch.stack([head(hidden) for head in part]) for part in (heads.qs, heads.targets))
    expected = plain[:, range(tokens), actions], plain.logsumexp(-1)
    torch.testing.assert_close((taken, logsumexps), expected)
    torch.testing.assert_close(
        heads.target_q_values(hidden, actions), targets[:, range(tokens), actions].amin(0)
    )
    inputs = [hidden, *heads.qs.parameters()]
    gradients = [torch.autograd.grad((a * b).sum(), inputs) for a, b in ((taken, logsumexps), expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
