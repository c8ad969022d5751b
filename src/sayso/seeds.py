"""Random streams that are functions of what they serve.

No generator carries state, so a run depends neither on its workers nor on where it was resumed.
"""

import hashlib

from sayso.envs.contract import EVALUATION_SEEDS

# Choosing the best checkpoint must not look at the levels that `sayso eval` reports on.
VALIDATION_SEEDS = EVALUATION_SEEDS + 2**29


def derive_seed(*purpose: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())


def training_seed(run_seed: int, number: int) -> int:
    """Consecutive numbers give consecutive seeds, so a list of prompts is walked without repeats."""
    return (derive_seed(run_seed, "levels") + number) % EVALUATION_SEEDS
