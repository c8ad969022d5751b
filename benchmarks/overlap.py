"""What playing while learning, and steps that run at the same time, save in wall time.

python benchmarks/overlap.py lag
python benchmarks/overlap.py tools

The model is a small random GPT-2, and the environments sleep. Run it on an idle machine.
"""

import argparse
import asyncio
import contextlib
import io
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import gymnasium as gym
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import sayso

COLOURS = ["red", "green", "blue", "grey"]
SETTINGS = {
    "model.precision": "float32",
    "policy": {"calibrate": False, "max_new_tokens": 2},
    "prompt.history": 1,
    "optimizer": {"lr": 1e-4, "decay": None},
    "checkpoint.every": 0,
    "eval.curve": False,
}


class Slow(gym.Env):
    """Name the colour shown. A step waits `seconds`, and with the chance `stalls` 50 times as long."""

    def __init__(self, seconds, turns=1, stalls=0.0, writes=False):
        self.seconds, self.turns, self.stalls = seconds, turns, stalls
        self.info = {} if writes else {"actions": COLOURS}

    def reset(self, *, seed=None, options=None):
        self.chance, self.left, self.waited = random.Random(seed), self.turns, 0.0
        return self.show(), self.info

    def show(self):
        self.colour = self.chance.choice(COLOURS)
        return f"say {self.colour}"

    async def step(self, action):
        seconds = self.seconds * (50 if self.chance.random() < self.stalls else 1)
        await asyncio.sleep(seconds)
        self.left, self.waited, reward = self.left - 1, self.waited + seconds, float(action == self.colour)
        return self.show(), reward, not self.left, False, self.info

    def snapshot(self):
        return self.waited


def save_model(folder, width, layers):
    words = ["<unk>", "<eos>", "Observation", "Action", ":", "say", *COLOURS]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="<eos>").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"vocab_size": len(words), "n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 64}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).save_pretrained(folder)
    return str(folder)


def train(model, *settings):
    """The lines of both logs, and the seconds from the end of the first update to that of the last."""
    ends = []
    with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
        own = {"model.name": model, "env.id": Slow, "output": output}
        run = sayso.train(
            "quickstart", own, SETTINGS, *settings, callback=lambda _: ends.append(time.monotonic())
        )
        logs = [(run / name).read_text().splitlines() for name in ("metrics.jsonl", "episodes.jsonl")]
    return *([json.loads(line) for line in log] for log in logs), ends[-1] - ends[0]


def lag(folder, updates):
    model = save_model(folder, width=256, layers=4)
    task = {"env.count": 32, "algorithm": {"steps": 2, "epochs": 2, "minibatch": 16}}
    lines, _, _ = train(model, task, {"env.kwargs.seconds": 0, "updates": 4})
    learning, playing = (median(line[key] for line in lines) for key in ("time_learn", "time_rollout"))
    task["env.kwargs.seconds"] = max(learning - playing, 0) / 2  # so that both take equally long
    print("| Seed | Playing | Learning | Lag 0 | Lag 1 | Speed-up | First return | Last, lag 0 | Lag 1 |")
    for seed in range(3):
        (plain, _, slow), (lagged, _, fast) = (
            train(model, task, {"seed": seed, "rollout.lag": each, "updates": updates}) for each in (0, 1)
        )
        cells = [f"{median(line[key] for line in plain):.2f} s" for key in ("time_rollout", "time_learn")]
        cells += [f"{slow:.1f} s", f"{fast:.1f} s", f"{slow / fast:.2f}×", f"{plain[0]['return']:.2f}"]
        cells += [f"{fmean(line['return'] for line in each[-10:]):.2f}" for each in (plain, lagged)]
        print(f"| {seed} | {' | '.join(cells)} |", flush=True)


def tools(folder, updates):
    model, turns = save_model(folder, width=64, layers=2), 9
    task = {
        "env": {"count": 32, "kwargs": {"seconds": 0.02, "turns": turns, "stalls": 1 / 20, "writes": True}},
        "algorithm": {"steps": turns, "epochs": 1},
        "updates": updates,
    }
    lines, episodes, _ = train(model, task)
    print("| Update | Collecting | Slowest episode's waits | Ratio | Waits in lock-step |")
    for line in lines:
        waited = [
            [*(step["snapshot"] for step in each["steps"]), each["final_snapshot"]]
            for each in episodes
            if each["update"] == line["update"]
        ]
        slowest = max(each[-1] for each in waited)
        lockstep = sum(max(each[at + 1] - each[at] for each in waited) for at in range(turns))
        seconds = line["time_rollout"]
        cells = [f"{seconds:.2f} s", f"{slowest:.2f} s", f"{seconds / slowest:.2f}", f"{lockstep:.2f} s"]
        print(f"| {line['update']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["lag", "tools"])
    parser.add_argument("--updates", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if options.part == "lag":
            lag(Path(scratch), options.updates or 40)
        else:
            tools(Path(scratch), options.updates or 5)
