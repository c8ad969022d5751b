"""Seeds that are derived from their purpose.

No generator carries state, so a run depends neither on its workers nor on where it was resumed.
"""

import hashlib

from sayso.envs.contract import EVALUATION_SEEDS


def derive_seed(*purpose: object) -> int:
    """A seed that depends on the arguments alone. Stored runs hold its results, so it must never change."""
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())


def training_seed(run_seed: int, number: int) -> int:
    """The seed of a training level. They are consecutive, so a list of prompts is walked without repeats."""
    return (derive_seed(run_seed, "levels") + number) % EVALUATION_SEEDS
