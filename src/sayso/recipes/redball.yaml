# flan-t5-small learns to walk to the red ball among seven other objects, on a CPU.
# It clones 2,048 steps of BabyAI's bot, then learns from its own successes.
# Without a bot, set algorithm.clone_updates=0 updates=80 optimizer.decay=100. docs/glam.md has the results.
updates: 48                 # of 16 environments × 16 steps: 12,288 steps in all, the bot's included

model:
  name: google/flan-t5-small
  freeze_embeddings: true

env:
  id: BabyAI-GoToRedBall-v0
  count: 16

prompt:                     # "go to the red ball: red ball 1 left 4 forward, wall 2 right, grey key 3 forward"
  template: "{goal}: {observation}"
  omit: [You, see, a, step, steps, and]   # every object is still told, in half the tokens
  goal_first: true

policy:
  normalise: tokens
  calibrate: true

algorithm:
  name: self_imitation
  clone_updates: 8
  steps: 16
  replay:
    size: 1500              # old successes are clumsy ones
    draws: 64
  gamma: 0.8                # a step is drawn this much less often than the next of its success
  minibatch: 16
  epochs: 1
  entropy: 0.3              # an agent that sees one observation needs chance to get out of a loop

optimizer:
  lr: 3.0e-4
  decay: 60
