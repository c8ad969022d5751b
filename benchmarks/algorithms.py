"""Success before and after training, for each algorithm: the results in docs/algorithms.md."""

import contextlib
import sys
import tempfile

import sayso

TASK = "model.name=distilbert/distilgpt2 model.train_blocks=2 env.id=sayso/NamedDoor-v0 algorithm.steps=1"
NAMES = "ppo grpo rloo dr_grpo dapo gspo cispo gigpo rft sft ilql"
UPDATES = 12
RANDOM = "policy.kind=random env.id=sayso/NamedDoor-v0 updates=2"

for name in sys.argv[1:] or NAMES.split():
    success = []
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(sys.stderr):
        settings = [*TASK.split(), f"algorithm.name={name}", "model.precision=float32", "eval.curve=false"]
        last = UPDATES
        if name == "ilql":
            last *= 2  # its Q heads start from nothing
            played = sayso.train("quickstart", RANDOM.split(), output=f"{run}/random")
            settings += [f"data.path={played}", "algorithm.minibatch=8"]
        for updates in (0, last):
            sayso.train("quickstart", settings, updates=updates, output=f"{run}/run")
            success.append(sayso.evaluate(f"{run}/run", episodes=200)["success"])
    print(f"{name}: {success[0]:.2f} to {success[1]:.2f} in {last} updates", flush=True)
