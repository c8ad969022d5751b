# GLAM's symbolic baseline: PPO on BabyAI's standard network, which reads the 7×7 grid and the mission.
updates: 157                # of 64 environments × 40 steps: 400,000 steps in all

env:
  id: BabyAI-MixedTrainLocal-v0
  count: 64
  reward_scale: 20.0

policy:
  kind: symbolic

algorithm:                  # as in the recipe glam, but for the minibatch
  name: ppo
  steps: 40
  epochs: 4
  minibatch: 1280
  gamma: 0.99
  lam: 0.99
  whiten: false
  time_limit: end
  value_clip: 0.2
  value_weight: 1.0
  entropy: 0.01

optimizer:
  lr: 1.0e-4
  eps: 1.0e-5
  max_grad_norm: 0.5
