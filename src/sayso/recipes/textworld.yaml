# flan-t5-small learns TextWorld's generated games. It needs: pip install "sayso[textworld]"
# A game is generated on first use, in about a second, and kept on disk. `sayso eval` plays other games.
updates: 10                 # of 16 environments × 4 steps: 640 steps in all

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
    games: 50               # to train on
    eval_games: 50
    max_steps: 10

policy:
  normalise: tokens         # commands differ much in length

algorithm:
  name: self_imitation
  clone_updates: 4          # 256 steps of TextWorld's own solutions come first
  steps: 4
  replay:
    draws: 16
  gamma: 0.8
  minibatch: 8
  epochs: 1
  entropy: 0.1

optimizer:
  lr: 2.0e-4
  decay: 12
