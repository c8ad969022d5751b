# flan-t5-small learns BabyAI's five mixed tasks from reward alone, on a CPU. docs/glam.md has the results.
updates: 195                # of 16 environments × 16 steps: 49,920 steps in all

model:
  name: google/flan-t5-small
  freeze_embeddings: true

env:
  id: BabyAI-MixedTrainLocal-v0
  count: 16

prompt:                     # "go to the red ball: red ball 1 left 4 forward, wall 2 right, grey key 3 forward"
  template: "{goal}: {observation}"
  omit: [You, see, a, the, step, steps, and]
  goal_first: true

policy:
  normalise: tokens
  calibrate: true
  repeat_penalty: 3.0       # the way out of a loop, for an agent that sees one observation

algorithm:
  name: graph_imitation
  steps: 16
  replay:
    draws: 160
  gamma: 0.8                # a step is drawn this much less often than one that is nearer to the goal
  minibatch: 32
  epochs: 1

optimizer:
  lr: 3.0e-4
  decay: 220

eval:
  curve: false              # it would play as many steps again
