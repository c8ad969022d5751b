# A chat model learns by GRPO to answer questions about a short note. It also serves your own prompts.
updates: 40

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
    alpha: 32

env:
  id: sayso/Prompts-v0
  count: 64                 # 8 prompts an update
  kwargs:
    prompts: sayso:lookup   # generated; or your file, with the columns prompt and answer
    reward: sayso.envs:final_answer

prompt:
  chat_kwargs:
    enable_thinking: false  # for templates that have it. Thinking needs longer replies

policy:
  max_new_tokens: 256

algorithm:
  name: grpo
  group_size: 8
  steps: 1                  # one round of groups an update
  epochs: 1
  minibatch: 32

optimizer:
  lr: 1.0e-4                # for LoRA; all weights (model.lora=null) want about a tenth of it
