"""A program for trlx: distilgpt2's top two blocks learn by PPO to continue reviews positively.

sayso launch --as trlx examples/trlx_ppo.py
"""

import argparse

import trlx
from transformers import pipeline
from trlx.data.default_configs import default_ppo_config

OPENINGS = ["The film was", "Our hotel room", "I tried the soup and", "This phone is"]

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--steps", type=int, default=48)
parser.add_argument("--output", default="runs/trlx_ppo")
args = parser.parse_args()
judge = pipeline("text-classification", args.judge)


def reward_fn(samples, **_):
    return [float(verdict["label"] == "POSITIVE") for verdict in judge(samples)]


config = default_ppo_config().evolve(
    train={"total_steps": args.steps, "batch_size": 16, "checkpoint_dir": args.output, "tracker": None},
    model={"model_path": args.model, "num_layers_unfrozen": 2},
    tokenizer={"tokenizer_path": args.model},
    optimizer={"kwargs": {"lr": 2e-4}},
    method={
        "num_rollouts": 32,
        "ppo_epochs": 2,
        "init_kl_coef": 0.05,
        "vf_coef": 0.02,
        "gen_kwargs": {"max_new_tokens": 12},
    },
)
trainer = trlx.train(reward_fn=reward_fn, prompts=OPENINGS * 8, eval_prompts=OPENINGS * 8, config=config)
trainer.save_pretrained()
