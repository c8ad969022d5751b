# GLAM's DRRN baseline: Q-learning with two small recurrent networks, one for the prompt and one for an action.
updates: 11719              # of 32 environments × 4 steps: 1.5 million steps in all

env:
  id: BabyAI-MixedTrainLocal-v0
  count: 32
  reward_scale: 20.0        # it also sharpens the policy, which is the softmax of the Q-values

prompt:
  template: glam
  history: 3

policy:
  kind: drrn

algorithm:
  name: drrn
  steps: 4
  replay:
    size: 100000            # the newest steps; the paper keeps all, but each checkpoint holds them
    draws: 64               # steps learned from in an update
  minibatch: 64
  epochs: 1
  gamma: 0.9
  time_limit: end

optimizer:
  lr: 1.0e-4
  max_grad_norm: 5.0

checkpoint:                 # an update is quicker than a save
  every: 0
  minutes: 5.0
  on_interrupt: false
