"""Your own training loop, with the model served by two worker processes.

    python examples/pool.py [MODEL]

REINFORCE teaches the model to open the door that the prompt names.
"""

import sys

import torch

import sayso

COLOURS = ["red", "green", "blue"]
PROMPTS = [f"The key is {colour}. Which door do you open? The" for colour in COLOURS]
DOORS = [f" {colour} door" for colour in COLOURS]
TRIES = 16


def reinforce(choices, advantages):
    """The loss runs in the workers. `indices` says which prompts a microbatch holds."""

    def loss(out, indices):
        logprobs = torch.stack(out.scores).log_softmax(-1).gather(1, choices[indices])
        return sayso.Loss(-(advantages[indices] * logprobs).sum(), logprobs.numel())

    return loss


torch.manual_seed(0)
with sayso.pool(sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2", workers=2) as lm:
    optimizer = lm.optimizer(lr=1e-5)
    for update in range(8):
        policy = torch.stack(lm.score(PROMPTS, DOORS)).softmax(-1)
        print(f"update {update}: the right door has probability {policy.diagonal().mean():.2f}")
        choices = policy.multinomial(TRIES, replacement=True)
        rewards = (choices == torch.arange(len(COLOURS))[:, None]).float()
        advantages = rewards - rewards.mean(-1, keepdim=True)
        lm.update(PROMPTS, DOORS, reinforce(choices, advantages), optimizer, max_grad_norm=1.0)
