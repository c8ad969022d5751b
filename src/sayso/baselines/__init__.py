"""The networks of GLAM's baselines that are no language models."""

from sayso.baselines.networks import MEMORY, MOST_ACTIONS, DrrnNetwork, SymbolicNetwork

__all__ = ["MEMORY", "MOST_ACTIONS", "DrrnNetwork", "SymbolicNetwork"]
