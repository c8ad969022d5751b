"""A whole training step of sayso beside one of trl, on distilgpt2 in float32 with all weights training.

    python benchmarks/against_trl.py --ppo OLD/bin/python --grpo NEW/bin/python --dpo NEW/bin/python

OLD is an environment with trl 0.11.4, and NEW one with a current trl. Each side runs in a process of its
own, on one thread. A step is sampling, rewards, the reference and the update. DPO samples nothing, and its
step learns from four pairs. The first step is not counted.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "distilbert/distilgpt2"
STEPS, REPLIES, NEW_TOKENS, GROUP, KL = 3, 16, 16, 8, 0.05
PROMPT_TOKENS = {"ppo": 16, "grpo": 200, "dpo": 200}
PPO_EPOCHS, PAIRS = 2, 4
WORDS = "the a film was good very and we saw it on night with my friend who liked this story more".split()  # noqa: SIM905
TRL_SETTINGS = {
    "output_dir": "trl",
    "max_steps": STEPS + 2,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_dropout": True,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
}

stamps = []


def prompts(algorithm):
    """Each word is one token, and no two prompts share their start."""
    chance, length = random.Random(0), PROMPT_TOKENS[algorithm]
    return [f" {n} " + " ".join(chance.choices(WORDS, k=length - 1)) for n in range(REPLIES * (STEPS + 2))]


def pairs():
    """With its end token, a reply has NEW_TOKENS tokens."""
    chance = random.Random(1)

    def reply():
        return " " + " ".join(chance.choices(WORDS, k=NEW_TOKENS - 1))

    return [{"prompt": prompt, "chosen": reply(), "rejected": reply()} for prompt in prompts("dpo")]


def stamp_optimizer_steps():
    """DPO has no reward function, so its steps are timed from one step of the optimiser to the next."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(lambda *_: stamps.append(time.process_time()))


def reward(replies):
    """Every step calls it once, so the CPU time between two calls is that of a whole step."""
    stamps.append(time.process_time())
    return [len(set(reply)) / 20 for reply in replies]


def sayso_steps(algorithm):
    import sayso

    ppo = algorithm == "ppo"
    sayso.train(
        "sentiment",
        updates=STEPS + 2,
        output=tempfile.mkdtemp(dir="."),
        model={"name": MODEL, "precision": "float32", "freeze_embeddings": False},
        env={
            "count": REPLIES,
            "kwargs": {"prompts": prompts(algorithm), "reward": reward, "eval_share": 0},
        },
        policy={"max_new_tokens": NEW_TOKENS},
        algorithm={
            "name": algorithm,
            "epochs": PPO_EPOCHS if ppo else 1,
            "minibatch": REPLIES,
            "group_size": GROUP,
            "kl": KL,
        },
    )


def sayso_dpo_steps(algorithm):
    import sayso

    with open("pairs.jsonl", "w") as file:
        file.writelines(json.dumps(pair) + "\n" for pair in pairs())
    stamp_optimizer_steps()
    sayso.train(
        "sentiment",
        updates=STEPS + 2,
        output="sayso",
        model={"name": MODEL, "precision": "float32", "freeze_embeddings": False},
        env={"kwargs": {"reward": reward}},
        data={"path": "pairs.jsonl", "batch": PAIRS, "eval_share": 0},
        algorithm={"name": "dpo", "epochs": 1, "minibatch": REPLIES, "kl": 0},
    )


def trl_ppo_steps(algorithm):
    import torch
    import trl
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    config = trl.PPOConfig(
        batch_size=REPLIES, mini_batch_size=REPLIES, ppo_epochs=PPO_EPOCHS, init_kl_coef=KL
    )
    trainer = trl.PPOTrainer(
        config, trl.AutoModelForCausalLMWithValueHead.from_pretrained(MODEL), None, tokenizer
    )
    ids = iter(tokenizer(prompts(algorithm), return_tensors="pt").input_ids)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": NEW_TOKENS,
        "pad_token_id": tokenizer.eos_token_id,
    }
    for _ in range(STEPS + 2):
        queries = list(itertools.islice(ids, REPLIES))
        replies = trainer.generate(queries, batch_size=REPLIES, return_prompt=False, **sampling)
        trainer.step(queries, replies, list(torch.tensor(reward(tokenizer.batch_decode(replies)))))


def trl_grpo_steps(algorithm):
    import datasets
    import trl

    config = trl.GRPOConfig(
        per_device_train_batch_size=REPLIES,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        beta=KL,
        **TRL_SETTINGS,
    )
    table = datasets.Dataset.from_dict({"prompt": prompts(algorithm)})
    trl.GRPOTrainer(MODEL, lambda completions, **_: reward(completions), config, train_dataset=table).train()


def trl_dpo_steps(algorithm):
    import datasets
    import trl

    config = trl.DPOConfig(per_device_train_batch_size=PAIRS, **TRL_SETTINGS)
    stamp_optimizer_steps()
    trl.DPOTrainer(MODEL, args=config, train_dataset=datasets.Dataset.from_list(pairs())).train()


def seconds_a_step(python, side, algorithm):
    with tempfile.TemporaryDirectory() as scratch:
        command = [os.path.abspath(python), os.path.abspath(__file__), "--side", side, algorithm]
        variables = {**os.environ, "OMP_NUM_THREADS": "1"}
        return float(subprocess.check_output(command, cwd=scratch, env=variables))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ppo", help="the Python of an environment with trl 0.11.4")
    parser.add_argument("--grpo", help="the Python of an environment with a current trl")
    parser.add_argument("--dpo", help="the same")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        side, algorithm = arguments.side
        with contextlib.redirect_stdout(sys.stderr):
            globals()[f"{side}_steps"](algorithm)
        print(statistics.median(b - a for a, b in itertools.pairwise(stamps[1:])))
        return
    for algorithm in PROMPT_TOKENS:
        if python := getattr(arguments, algorithm):
            ours = seconds_a_step(sys.executable, "sayso_dpo" if algorithm == "dpo" else "sayso", algorithm)
            theirs = seconds_a_step(python, f"trl_{algorithm}", algorithm)
            print(
                f"{algorithm}: sayso {ours:.2f} s, trl {theirs:.2f} s a step: {theirs / ours:.2f}×",
                flush=True,
            )


if __name__ == "__main__":
    main()
