# distilgpt2 learns a game of several turns in which it writes: guessing a number from 1 to 7 in 3 tries.
updates: 40

model:
  name: distilbert/distilgpt2
  freeze_embeddings: auto

env:
  id: sayso/GuessNumber-v0
  count: 64

prompt:
  history: auto             # all of it, so an episode is one path of tokens, trained in one pass

policy:
  max_new_tokens: 2
  stop: ["\n"]

algorithm:
  name: gigpo
  group_size: 8
  steps: 1                  # one round of groups an update
  epochs: 1
  minibatch: 48
  gamma: 0.9

optimizer:
  lr: 5.0e-5
