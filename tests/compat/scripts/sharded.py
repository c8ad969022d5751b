"""The run of trlx#461, with a reward model of the script's own. Then classic TRL, in the same launch."""

import json
import os
from pathlib import Path

import numpy as np
import tiny
import torch
import trl_steps
import trlx
from transformers import pipeline, top_k_top_p_filtering
from trlx.data.configs import TRLConfig

from sayso.compat import trl
from sayso.distributed.tensors import is_sharded

torch.distributed.init_process_group("gloo")
judge = pipeline("text-classification", "judge")


def reward_fn(samples, **_):
    assert os.environ["RANK"] == "0"
    return [labels[1]["score"] for labels in judge(samples, return_all_scores=True)]


config = TRLConfig.load_yaml("config.yaml")
arguments = {"reward_fn": reward_fn, "prompts": ["a b c", "d", "e f", "g", "h a"]}
trainer = trlx.train(**arguments, config=config)
rank = trainer.accelerator.process_index
if rank == 0:
    trainer.save_pretrained("trained")
trainer.accelerator.wait_for_everyone()
resumed = {"resume_from_checkpoint": "ckpts/checkpoint_5", "checkpoint_dir": "resumed"}
trlx.train(**arguments, config=config.evolve(train=resumed)).save_pretrained("trained_again")
models = {
    "policy": trainer.model.base_model,
    "reference": trainer.engine.reference.model,
    "judge": judge.model,
}
report = {"sharded": {name: all(map(is_sharded, model.parameters())) for name, model in models.items()}}
report["top_k"] = top_k_top_p_filtering(torch.tensor([[1.0, 2.0]]), top_k=1, filter_value=0).tolist()

os.environ["SAYSO_LAUNCH"] = '{"shard": true}'
report["steps"] = {
    case: [
        {key: value for key, value in step.items() if not np.ndim(value)}
        for step in trl_steps.statistics(trl, case)
    ]
    for case in ("abs", "lora", "full")
}

tok = tiny.word_tokenizer("abcdefgh")
os.environ["SAYSO_LAUNCH"], report["replicated"] = "{}", []
for kind in (trl.PPOTrainer, trl_steps.own_loss(trl), trl_steps.own_update(trl)):
    model = trl_steps.build(trl, "plain", tok)
    settings = trl.PPOConfig(batch_size=2, mini_batch_size=1, gradient_accumulation_steps=2, ppo_epochs=2)
    ppo = kind(settings, model, None, tok, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    queries, responses, _ = trl_steps.batch("plain", original=False)
    ppo.step(queries[rank::2], responses[rank::2], [torch.tensor(1.0), torch.tensor(-2.0 * rank)])
    report["replicated"].append(model.v_head.summary.weight[0].tolist())

os.environ["SAYSO_LAUNCH"] = '{"shard": true}'
model = trl.AutoModelForCausalLMWithValueHead.from_pretrained("model")
reference = trl.create_reference_model(model, num_shared_layers=1)
optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
ppo = trl.PPOTrainer(trl.PPOConfig(batch_size=2, ppo_epochs=1), model, reference, tok, optimizer=optimizer)
pairs = zip(model.body.parameters(), reference.body.parameters(), strict=True)
report["shared"] = [a.to_local().data_ptr() == b.to_local().data_ptr() for a, b in pairs]
queries = [torch.tensor([rank, 2]), torch.tensor([3])]
responses = ppo.generate(
    queries, return_prompt=False, max_new_tokens=1 + 4 * rank, min_new_tokens=9, repetition_penalty=1.1
)
report["lengths"] = [len(response) for response in responses]
ppo.step(queries, responses, [torch.tensor(1.0), torch.tensor(0.0)])
if rank == 0:
    ppo.save_pretrained("by_trl")
    ppo.model.pretrained_model.save_pretrained("by_body")
ppo.accelerator.wait_for_everyone()
stats = ppo.step([torch.tensor([1, 2])] * 2, [torch.tensor([3])] * 2, [torch.tensor(0.0)] * 2)
report["logprob"] = float(stats["objective/logprobs"][0, 1])

os.environ["SAYSO_LAUNCH"] = '{"shard": true, "reshard": false}'
adapted = trl.AutoModelForCausalLMWithValueHead.from_pretrained("model", peft_config={"peft_type": "LORA"})
trl.PPOTrainer(trl.PPOConfig(batch_size=2), adapted, tokenizer=tok)
report["adapter_sharded_at_stage_2"] = adapted.is_sharded
ppo.accelerator.end_training()
Path(f"report{rank}.json").write_text(json.dumps(report))
