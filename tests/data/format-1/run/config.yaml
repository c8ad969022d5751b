format: 1
output: run
seed: 0
updates: 2
workers: 1
model:
  name: model
  precision: float32
  device: auto
  special_tokens: true
  truncate: null
  lora: null
  adapter: null
  quantize: null
  train_blocks: null
  freeze_embeddings: auto
  gradient_checkpointing: false
  pretrained: true
  token_budget: null
  trust_remote_code: false
env:
  id: toy_envs:Mixed
  kwargs: {}
  count: 4
  parallel: false
  reward_scale: 1.0
  max_steps: 10000
prompt:
  template: plain
  history: auto
  chat: auto
  system: null
  omit: []
  goal_first: false
policy:
  kind: language
  normalise: tokens
  calibrate: true
  temperature: 1.0
  max_new_tokens: 3
  stop: []
  value_head: small
algorithm:
  name: ppo
  steps: 3
  group_size: 2
  epochs: 2
  minibatch: 6
  entropy: 0.01
  kl: 0.1
  kl_target: 1.0
  kl_horizon: 10000
  clip: 0.2
  gamma: 0.9
  lam: 0.8
  token_lam: 0.95
  value_weight: 0.5
  value_clip: null
  whiten: true
  time_limit: bootstrap
  cut_reply: bootstrap
  step_weight: 1.0
  quantile: 0.75
  clone_updates: 0
  ilql:
    expectile: 0.7
    cql_weight: 0.1
    awac_weight: 1.0
    target_rate: 0.05
    guidance: 4.0
    top_k: 20
  replay:
    size: 100000
    draws: 64
data:
  path: null
  batch: 64
  min_return: null
optimizer:
  lr: 0.01
  head_lr: 0.001
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  warmup: 0
  decay: 40
  floor: 0.25
checkpoint:
  every: 10
  minutes: 10.0
  keep: 1
  on_interrupt: true
eval:
  every: 0
  episodes: 32
distributed:
  shard: false
  offload: false
  timeout: 600.0
  restarts: 0
log:
  trackers: []
