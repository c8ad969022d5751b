# flan-t5-small learns TextWorld's generated games, from reward alone. It needs: pip install "sayso[textworld]"
# A game is generated on first use, in about a second, and kept on disk. `sayso eval` plays other games.
updates: 12                 # of 16 environments × 8 steps: 1,536 steps in all

model:
  name: google/flan-t5-small
  freeze_embeddings: true

env:
  id: sayso/TextWorld-v0
  count: 16
  kwargs:
    rooms: 2
    objects: 4
    quest_length: 2
    games: 60               # to train on
    eval_games: 50
    max_steps: 10

policy:
  normalise: tokens         # commands differ much in length

algorithm:
  name: ppo
  steps: 8
  epochs: 1
  minibatch: 16
  gamma: 0.7
  lam: 0.9
  entropy: 0.01

optimizer:
  lr: 1.0e-4
