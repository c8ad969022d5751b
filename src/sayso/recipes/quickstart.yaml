# flan-t5-small learns to walk to a red ball, by PPO, on a laptop's CPU.
# It also serves your own environment and model: override env.id and model.name.
updates: 24                 # of 32 environments × 8 steps: 6,144 steps in all

model:
  name: google/flan-t5-small
  freeze_embeddings: auto   # where they are large, as here: with the vocabulary head, 43% of the weights

env:
  id: BabyAI-GoToRedBallNoDists-v0
  count: 32

policy:
  normalise: tokens         # a long action starts as likely as a short one
  calibrate: true           # the untrained model would say "go forward" too seldom to find the ball

algorithm:
  name: ppo
  steps: 8
  epochs: 2
  minibatch: 64
  gamma: 0.9
  lam: 0.8
  entropy: 0.01

optimizer:
  lr: 1.0e-4
  head_lr: 1.0e-3
  decay: 40                 # updates over which the rates fall, so that a learned policy is not shaken loose
  floor: 0.25
