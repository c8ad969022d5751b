"""The recipe `mixed` without each of its parts, in small rooms: python benchmarks/ablations.py [NAME]..."""

import contextlib
import sys
import tempfile
from statistics import fmean

import sayso
from sayso.envs.babyai.levels import TASKS

SMALL = "env.kwargs.room_size=6 env.kwargs.num_dists=4 updates=24 optimizer.decay=27"
SEEDS = (0, 1)
ABLATIONS = {
    "whole": "",
    "goal_first": "prompt.goal_first=false",
    "omit": "prompt.omit=[]",
    "calibrate": "policy.calibrate=false",
    "repeat_penalty": "policy.repeat_penalty=0",
    "retries": "algorithm.kwargs.retries=0",
    "explore": "algorithm.kwargs.explore=false",
    "hindsight": "algorithm.kwargs.hindsight=false",
    "graph": "algorithm.name=self_imitation algorithm.replay.size=1500 algorithm.entropy=0.3",
}


def measure(settings: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(sys.stderr):
        return sayso.evaluate(sayso.train("mixed", SMALL.split(), settings.split(), seed=seed, output=run))


print(f"| left out | success on each seed | return | {' | '.join(TASKS)} |")
for name in sys.argv[1:] or ABLATIONS:
    found = [measure(ABLATIONS[name], seed) for seed in SEEDS]
    means = [fmean(each["return"] for each in found)]
    means += [fmean(each["tasks"][task]["success"] for each in found) for task in TASKS]
    successes = ", ".join(f"{each['success']:.2f}" for each in found)
    print(f"| {name} | {successes} | {' | '.join(f'{mean:.2f}' for mean in means)} |", flush=True)
