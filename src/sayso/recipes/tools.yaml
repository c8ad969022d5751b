# A chat model learns to use a calculator: first from demonstrations, and then from reward.
updates: 80

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora:
    rank: 16
    alpha: 32

env:
  id: sayso/Prompts-v0
  count: 64                 # 8 prompts an update
  kwargs:
    prompts: sayso:arithmetic
    reward: sayso.envs:final_answer
    tools: [sayso.envs:calculator]
    max_turns: 4

data:                       # left out with your own tools or environment, unless you give your own
  path: sayso:calculator_demos
  batch: 4

prompt:
  chat_kwargs:
    enable_thinking: false  # for templates that have it. Thinking needs longer replies

policy:
  max_new_tokens: 256

algorithm:
  name: dapo
  kwargs:
    max_batches: 1          # groups whose returns are all equal are dropped, and not replaced
  clone_updates: 60
  group_size: 8
  steps: 1                  # one round of groups an update
  epochs: 1
  minibatch: 32

optimizer:
  lr: 1.0e-4                # for LoRA; all weights (model.lora=null) want about a tenth of it
