# GLAM (Carta et al. 2023) with the paper's settings: PPO on BabyAI-Text's five mixed tasks.
# At this size it is work for GPUs. To try it on a CPU, take a smaller model and a smaller batch:
#
#   sayso train glam model.name=google/flan-t5-small updates=2 env.count=4 algorithm.steps=8 algorithm.minibatch=16
#
# An update plays env.count × algorithm.steps steps. docs/glam.md has the ablations and the baselines.
updates: 1172               # of 32 environments × 40 steps: 1.5 million steps in all
seed: 1                     # the paper has two runs, 1 and 2

model:
  name: google/flan-t5-large  # all its weights are trained; the ablation has small and xl
  special_tokens: false     # the prompt gets no end token

env:
  id: BabyAI-MixedTrainLocal-v0
  count: 32                 # environments stepped together
  reward_scale: 20.0        # for learning only: reported returns are the level's own

prompt:
  template: glam            # the paper's prompt, character for character
  history: 3                # observations shown, the current one included
  chat: false               # even for a model that has a chat template

policy:
  normalise: sum            # an action's score is the sum of its tokens' log-probabilities
  value_head: glam          # two sigmoid layers of 1,024

algorithm:
  name: ppo
  steps: 40                 # of each environment in an update
  epochs: 4                 # passes over the update's steps
  minibatch: 64             # steps in a gradient, over all workers
  gamma: 0.99               # the discount
  lam: 0.99                 # GAE's lambda
  whiten: false             # advantages are not normalised
  time_limit: end           # nothing is bootstrapped after the step limit
  clip: 0.2                 # of the policy's ratio
  value_clip: 0.2           # of the value's change
  value_weight: 1.0         # on half the squared error, so this is the paper's 0.5
  entropy: 0.01             # the weight of the entropy bonus
  kl: 0.0                   # no penalty for leaving the pretrained model

optimizer:                  # Adam, at a constant rate
  lr: 1.0e-6                # of the model
  head_lr: 1.0e-6           # of the value head, and of an action head
  betas: [0.9, 0.999]       # the decay of Adam's two moments
  eps: 1.0e-5               # added to Adam's denominator
  max_grad_norm: 0.5        # a longer gradient is scaled down to this

checkpoint:
  on_interrupt: false       # true would keep a second copy of the weights and moments in memory
