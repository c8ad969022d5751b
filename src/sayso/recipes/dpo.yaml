# A chat model learns by DPO to prefer right answers to wrong ones. It also serves your own pairs.
updates: 40

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
    alpha: 32

data:
  path: sayso:lookup_pairs  # generated; or your file, with the columns prompt, chosen and rejected
  batch: 8                  # pairs an update

env:                        # not played in training. `sayso eval RUN data.path=null` measures the model here
  id: sayso/Prompts-v0
  count: 64
  kwargs:
    prompts: sayso:lookup
    reward: sayso.envs:final_answer

prompt:
  chat_kwargs:
    enable_thinking: false  # for templates that have it. Thinking needs longer replies

policy:
  max_new_tokens: 256

algorithm:
  name: dpo
  epochs: 1
  minibatch: 128            # replies, so up to 64 pairs make one optimiser step

optimizer:
  lr: 5.0e-5                # for LoRA; all weights (model.lora=null) want about a tenth of it
