"""A program for classic TRL: distilgpt2 learns by PPO to continue reviews positively.

sayso launch --as trl examples/trl_ppo.py
"""

from dataclasses import dataclass

import torch
from transformers import AutoTokenizer, HfArgumentParser, pipeline
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

OPENINGS = ["The film was", "Our hotel room", "I tried the soup and", "This phone is"]


@dataclass
class Arguments:
    model: str = "distilbert/distilgpt2"
    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    steps: int = 12
    output: str = "runs/trl_ppo"


(args,) = HfArgumentParser(Arguments).parse_args_into_dataclasses()
config = PPOConfig(batch_size=16, mini_batch_size=8, ppo_epochs=2, learning_rate=5e-5, init_kl_coef=0.05)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLMWithValueHead.from_pretrained(args.model)
trainer = PPOTrainer(config, model, None, tokenizer)
judge = pipeline("text-classification", args.judge, device=trainer.accelerator.device)

openings = OPENINGS * (config.batch_size // len(OPENINGS))
queries = [torch.tensor(tokenizer.encode(opening)) for opening in openings]
for step in range(args.steps):
    responses = trainer.generate(queries, return_prompt=False, max_new_tokens=12, do_sample=True, top_k=0)
    replies = tokenizer.batch_decode(responses, skip_special_tokens=True)
    verdicts = judge([opening + reply for opening, reply in zip(openings, replies, strict=True)])
    scores = [torch.tensor(float(verdict["label"] == "POSITIVE")) for verdict in verdicts]
    stats = trainer.step(queries, responses, scores)
    trainer.accelerator.print(
        f"step {step}  positive {stats['ppo/mean_scores']:.2f}  KL {stats['objective/kl']:.2f}"
    )

trainer.save_pretrained(args.output)
