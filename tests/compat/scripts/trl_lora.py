"""All that the script of trl#949 does: tyro, its own Accelerator, a device map, LoRA and CPU rewards."""

import gc
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import psutil
import torch
import tyro
from accelerate import Accelerator
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, set_seed
from trl.core import LengthSampler


@dataclass
class Arguments:
    ppo_config: PPOConfig = field(
        default_factory=lambda: PPOConfig(
            model_name="meta-llama/Llama-2-7b-chat-hf",
            learning_rate=1.41e-5,
            log_with=None,
            batch_size=32,
            mini_batch_size=2,
            gradient_accumulation_steps=1,
            early_stopping=False,
            target_kl=6.0,
            kl_penalty="kl",
            seed=0,
            use_score_scaling=False,
            use_score_norm=False,
            score_clip=None,
        )
    )
    peft_config: LoraConfig | None = field(
        default_factory=lambda: LoraConfig(r=16, lora_alpha=16, bias="none", task_type="CAUSAL_LM")
    )


def tokenize(row):
    ids = tokenizer.encode(row["context"])[: lengths()]
    return {"input_ids": ids, "query": tokenizer.decode(ids)}


def memory():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    return {"tensors": len(tensors), "resident": psutil.Process().memory_info().rss}


args = tyro.cli(Arguments)
config, lengths = args.ppo_config, LengthSampler(2, 8)
tokenizer = AutoTokenizer.from_pretrained(config.model_name)
tokenizer.pad_token_id = tokenizer.eos_token_id
dataset = Dataset.from_pandas(pd.read_csv("questions.csv")).map(tokenize)
dataset.set_format(type="torch")
set_seed(config.seed)
device_map = {"": Accelerator().local_process_index}
model = AutoModelForCausalLMWithValueHead.from_pretrained(
    config.model_name, trust_remote_code=True, device_map=device_map, peft_config=args.peft_config
)
trainer = PPOTrainer(
    config,
    model,
    None,
    tokenizer,
    dataset=dataset,
    data_collator=lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
)
options = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "max_new_tokens": 2}
report = {"scores": [], "replies": [], "memory": []}
for step, batch in enumerate(trainer.dataloader, 1):
    responses = trainer.generate(
        batch["input_ids"], return_prompt=False, pad_token_id=tokenizer.eos_token_id, **options
    )
    batch["response"] = tokenizer.batch_decode(responses)
    rewards = [torch.tensor(1.0 if step > 5 and "a" in text else -1.0) for text in batch["response"]]
    stats = trainer.step(batch["input_ids"], responses, rewards)
    trainer.log_stats(stats, batch, rewards)
    report["scores"].append(stats["ppo/mean_scores"])
    report["replies"] += batch["response"]
    if step in (20, 100):
        report["memory"].append(memory())

report["columns"] = sorted(batch)
report["weights"] = [weight.sum().item() for weight in model.parameters()]
Path(f"report{trainer.accelerator.process_index}.json").write_text(json.dumps(report))
if trainer.accelerator.is_main_process:
    trainer.save_pretrained("trained")
sys.exit(0)
