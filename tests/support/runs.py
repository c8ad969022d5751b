"""Small training runs, and what they leave in their folders."""

import json
from pathlib import Path

from safetensors.torch import load_file

import sayso

SMALL = {
    "model.precision": "float32",
    "env.id": "sayso/NamedDoor-v0",
    "env.count": 4,
    "algorithm.steps": 3,
    "algorithm.group_size": 2,
    "algorithm.minibatch": 6,
    "policy.max_new_tokens": 3,
    "optimizer.lr": 1e-3,
    "updates": 2,
}


def train(output, model, *settings):
    return sayso.train("quickstart", SMALL, {"model.name": model}, *settings, output=output)


def lines(run, name):
    return [json.loads(line) for line in Path(run, name).read_text().splitlines()]


def metrics(run):
    return [
        {k: v for k, v in line.items() if not k.startswith("time_")} for line in lines(run, "metrics.jsonl")
    ]


def episodes(run):
    return lines(run, "episodes.jsonl")


def last_checkpoint(run):
    return max(Path(run, "checkpoints").glob("update-*"))


def state(run):
    return json.loads((last_checkpoint(run) / "state.json").read_text())


def weights(run):
    return load_file(last_checkpoint(run) / "weights.safetensors")


def outcome(run):
    """All that two equal runs have in common, bit for bit."""
    return (
        metrics(run),
        episodes(run),
        [path.read_bytes() for path in sorted(last_checkpoint(run).glob("*.safet*"))],
    )


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
