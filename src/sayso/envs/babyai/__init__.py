"""BabyAI-Text: minigrid's BabyAI levels told in sentences, and the levels that GLAM adds."""

import os

# minigrid imports pygame, which greets on standard output.
os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

from sayso.envs.babyai.levels import HELD_OUT, TASKS, register_levels
from sayso.envs.babyai.sentences import describe
from sayso.envs.babyai.text import BabyAIText

__all__ = ["HELD_OUT", "TASKS", "BabyAIText", "describe"]

register_levels()
