"""Stands in for the parts of babyai that Lamorel's examples and GLAM import."""

from . import paral_env_simple, rl, utils

__all__ = ["paral_env_simple", "rl", "utils"]
