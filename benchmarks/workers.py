"""Two one-thread workers against one: training speed, and the memory that each holds.

    python benchmarks/workers.py [--model M] [--updates N] [--minibatch N] [--only speed|memory] [--sharded]

Both runs train the quickstart recipe in float32, so they play the same episodes. It needs two idle cores.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import psutil

import sayso
from sayso.distributed.launch import run_workers


def seconds_an_update(model: str, updates: int, settings: dict) -> float:
    """The median over all updates but the first, which warms up."""
    with tempfile.TemporaryDirectory() as folder:
        common = {"model.name": model, "model.precision": "float32", "checkpoint.on_interrupt": False}
        run = sayso.train("quickstart", common, settings, updates=updates + 1, output=Path(folder, "run"))
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(line["time_rollout"] + line["time_learn"] for line in lines[1:])


def held_after_an_update(model: str) -> list[tuple[int, int]]:
    """For each worker, the bytes behind its weights and Adam's state, and its resident memory."""
    from sayso.distributed.group import join
    from sayso.distributed.parallel import load_parallel
    from sayso.distributed.tensors import local_part

    with join() as group:
        lm, _ = load_parallel(group, model, shard=True, precision="float32", device="cpu")
        optimizer = lm.optimizer(lr=1e-5)
        contexts = [f"You see a red ball {steps} steps ahead." for steps in range(4)]
        lm.update(contexts, ["go forward"], lambda out, rows: (-sum(out.scores).sum(), len(rows)), optimizer)
        tensors = [*lm.parameters(), *(t for state in optimizer.state.values() for t in state.values())]
        storages = {s.data_ptr(): s.nbytes() for s in (local_part(t).untyped_storage() for t in tensors)}
        return group.gather((sum(storages.values()), psutil.Process().memory_info().rss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    parser.add_argument("--sharded", action="store_true", help="time two sharded workers too")
    parser.add_argument("--minibatch", type=int, default=64, help="steps in an optimiser step")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported, here and in the workers

    if options.only != "memory":
        setups = {"1 worker": {}, "2 workers": {"workers": 2}}
        if options.sharded:
            setups["2 workers, sharded"] = {"workers": 2, "distributed.shard": True}
        setups = {name: own | {"algorithm.minibatch": options.minibatch} for name, own in setups.items()}
        times = {name: seconds_an_update(options.model, options.updates, own) for name, own in setups.items()}
        for name, seconds in times.items():
            print(f"{name:<20} {seconds:6.2f} s an update  {times['1 worker'] / seconds:.2f}×")
    if options.only != "speed":
        alone, shards = (run_workers(held_after_an_update, options.model, workers=count) for count in (1, 2))
        for name, (held, resident) in zip(("1 worker", "shard 0", "shard 1"), alone + shards, strict=True):
            share = f"{held / 2**20:.0f} MiB of weights and optimiser state ({held / alone[0][0]:.1%})"
            print(f"{name:<20} {share}, {resident / 2**20:.0f} MiB resident")


if __name__ == "__main__":
    main()
